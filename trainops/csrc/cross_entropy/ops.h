// The CUDA implementations of the three stages. trainops/loss/_stages.py describes them.
#pragma once

#include <ATen/core/Tensor.h>

namespace trainops::cross_entropy {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

Tensor row_statistics_op(const Tensor& logits, const Tensor& target, int64_t class_start,
                         std::optional<int64_t> ignore_index, const OptionalTensor& class_weight,
                         bool smoothing, const OptionalTensor& previous);

std::tuple<Tensor, Tensor, Tensor> row_losses_op(const Tensor& statistics, const Tensor& target,
                                                 int64_t num_classes, int64_t ignore_index,
                                                 const OptionalTensor& class_weight,
                                                 double label_smoothing, double z_loss,
                                                 std::string_view reduction);

void logit_gradient_op(const Tensor& gradient, const Tensor& logits, const Tensor& target,
                       int64_t class_start, const OptionalTensor& class_weight, const Tensor& terms,
                       const Tensor& upstream, const Tensor& divisor);

}  // namespace trainops::cross_entropy
