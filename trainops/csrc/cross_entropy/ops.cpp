// The CUDA implementations of the ops of the loss and the head. The Python side checks
// what users pass; the checks here keep the kernels inside their buffers.
#include "ops.h"

#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <cmath>
#include <limits>

#include "kernels.h"

namespace trainops::cross_entropy {
namespace {

constexpr int64_t kStatisticsColumns = sizeof(Statistics<float>) / sizeof(float);
constexpr int64_t kTermsColumns = sizeof(Terms<float>) / sizeof(float);

Dtype dtype_of(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kHalf: return Dtype::kHalf;
    case at::kBFloat16: return Dtype::kBFloat16;
    case at::kFloat: return Dtype::kFloat;
    case at::kDouble: return Dtype::kDouble;
    default: TORCH_CHECK(false, "trainops has no kernel for ", tensor.scalar_type());
  }
}

at::TensorOptions wide(const Tensor& like) {
  return like.options().dtype(like.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
}

// The data of a contiguous tensor that is like `options` and has at least `size` elements.
const void* checked(const char* name, const OptionalTensor& tensor, at::TensorOptions options,
                    int64_t size) {
  if (!tensor) return nullptr;
  TORCH_CHECK(tensor->device() == options.device() && tensor->dtype() == options.dtype() &&
                  tensor->is_contiguous() && tensor->numel() >= size,
              name, " must be ", size, " contiguous values of ", options.dtype(), " on ",
              options.device());
  return tensor->const_data_ptr();
}

const int64_t* labels(const Tensor& target, const Tensor& like, int64_t rows) {
  const auto options = like.options().dtype(at::kLong);
  return static_cast<const int64_t*>(checked("target", target, options, rows));
}

bool has_adjacent_columns(const Tensor& tensor) {
  return tensor.dim() == 2 && (tensor.stride(1) == 1 || tensor.is_contiguous());
}

Shard shard_of(const Tensor& logits, const Tensor& target, int64_t class_start,
               const OptionalTensor& class_weight) {
  TORCH_CHECK(has_adjacent_columns(logits), "logits must be a matrix with adjacent columns");
  const int64_t rows = logits.size(0), width = logits.size(1);
  return {dtype_of(logits),
          logits.const_data_ptr(),
          rows,
          width,
          logits.stride(0),
          labels(target, logits, rows),
          class_start,
          checked("class_weight", class_weight, wide(logits), class_start + width)};
}

Matrix matrix_of(const Tensor& tensor) {
  TORCH_CHECK(tensor.dim() == 2 && tensor.is_contiguous(), "expected a contiguous matrix");
  return {dtype_of(tensor), tensor.data_ptr(), tensor.size(0), tensor.size(1)};
}

// `factors` is the loss's gradient, contiguous.
Upstream upstream_of(const Tensor& terms, const Tensor& factors, const Tensor& divisor,
                     at::TensorOptions options, int64_t rows) {
  const bool per_row = factors.dim() > 0;
  return {checked("terms", terms, options, rows * kTermsColumns),
          checked("upstream", factors, options, per_row ? rows : 1), per_row,
          checked("divisor", divisor, options, 1)};
}

}  // namespace

Tensor row_statistics_op(const Tensor& logits, const Tensor& target, int64_t class_start,
                         std::optional<int64_t> ignore_index, const OptionalTensor& class_weight,
                         bool smoothing, const OptionalTensor& previous) {
  const c10::cuda::CUDAGuard guard(logits.device());
  const Shard shard = shard_of(logits, target, class_start, class_weight);
  Tensor merged = at::empty({shard.rows, kStatisticsColumns}, wide(logits));
  if (shard.rows == 0) return merged;
  Tensor parts = at::empty({shard.rows, statistics_parts(shard), kStatisticsColumns}, wide(logits));
  row_statistics(shard,
                 ignore_index.value_or(std::numeric_limits<int64_t>::min()),
                 smoothing, checked("previous", previous, wide(logits), merged.numel()),
                 parts.data_ptr(), merged.data_ptr(), c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return merged;
}

std::tuple<Tensor, Tensor, Tensor> row_losses_op(const Tensor& statistics, const Tensor& target,
                                                 int64_t num_classes, int64_t ignore_index,
                                                 const OptionalTensor& class_weight,
                                                 double label_smoothing, double z_loss,
                                                 std::string_view reduction) {
  const c10::cuda::CUDAGuard guard(statistics.device());
  const auto options = wide(statistics);
  const int64_t shards = statistics.size(0), rows = statistics.size(1);
  const Objective objective = {
      statistics.scalar_type() == at::kDouble,
      rows,
      shards,
      checked("statistics", statistics, options, shards * rows * kStatisticsColumns),
      labels(target, statistics, rows),
      num_classes,
      ignore_index,
      checked("class_weight", class_weight, options, num_classes),
      label_smoothing,
      z_loss,
      reduction == "mean"};
  Tensor losses = at::empty({rows}, options), weights = at::empty({rows}, options);
  Tensor terms = at::empty({rows, kTermsColumns}, options);
  Tensor total = at::empty({}, options), divisor = at::empty({}, options);
  row_losses(objective, losses.data_ptr(), weights.data_ptr(), terms.data_ptr(), total.data_ptr(),
             divisor.data_ptr(), c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return {reduction == "none" ? losses : total, terms, divisor};
}

void logit_gradient_op(const Tensor& gradient, const Tensor& logits, const Tensor& target,
                       int64_t class_start, const OptionalTensor& class_weight,
                       const Tensor& terms, const Tensor& upstream, const Tensor& divisor) {
  const c10::cuda::CUDAGuard guard(logits.device());
  const Shard shard = shard_of(logits, target, class_start, class_weight);
  TORCH_CHECK(gradient.sizes() == logits.sizes() && gradient.dtype() == logits.dtype() &&
                  gradient.device() == logits.device() && has_adjacent_columns(gradient),
              "gradient must be like the logits");
  if (logits.numel() == 0) return;
  const Tensor factors = upstream.contiguous();
  logit_gradient(shard, upstream_of(terms, factors, divisor, wide(logits), shard.rows),
                 gradient.data_ptr(), gradient.stride(0), c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

void write_cells_op(const Tensor& gradient, const Tensor& any_target, int64_t class_start,
                    const Tensor& any_cells) {
  if (gradient.numel() == 0) return;
  const c10::cuda::CUDAGuard guard(gradient.device());
  const Tensor target = any_target.contiguous(), cells = any_cells.contiguous();
  write_cells(shard_of(gradient, target, class_start, {}), target.numel(),
              checked("cells", cells, wide(gradient), target.numel()), gradient.data_ptr(),
              c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

Tensor gradient_form_op(const Tensor& terms, const OptionalTensor& guesses, const Tensor& upstream,
                        const Tensor& divisor, double window) {
  const c10::cuda::CUDAGuard guard(terms.device());
  const int64_t rows = terms.size(0);
  const Tensor factors = upstream.contiguous(), form = at::empty({5, rows}, wide(terms));
  if (rows == 0) return form;
  gradient_form(terms.scalar_type() == at::kDouble,
                upstream_of(terms, factors, divisor, wide(terms), rows),
                checked("guesses", guesses, wide(terms), rows), rows, window, form.data_ptr(),
                c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return form;
}

Tensor unit_rows_op(const Tensor& weight, at::ScalarType dtype) {
  const c10::cuda::CUDAGuard guard(weight.device());
  Tensor unit = at::empty(weight.sizes(), weight.options().dtype(dtype));
  if (weight.numel() == 0) return unit;
  unit_rows(matrix_of(weight.contiguous()), matrix_of(unit), c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return unit;
}

void unit_rows_backward_op(const Tensor& gradient, const Tensor& weight) {
  const c10::cuda::CUDAGuard guard(weight.device());
  checked("gradient", gradient, weight.options(), weight.numel());
  if (weight.numel() == 0) return;
  unit_rows_backward(matrix_of(weight.contiguous()), matrix_of(gradient),
                     c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

Tensor apply_margin_op(const Tensor& statistics, const Tensor& features, const Tensor& weight,
                       const Tensor& columns, double scale, double angle, double offset,
                       double smallest_sine) {
  const c10::cuda::CUDAGuard guard(features.device());
  const int64_t rows = features.size(0);
  checked("statistics", statistics, wide(features), rows * kStatisticsColumns);
  TORCH_CHECK(weight.size(1) == features.size(1), "weight must be as wide as the features");
  Tensor slopes = at::empty({rows}, wide(features));
  if (rows == 0) return slopes;
  apply_margin(matrix_of(features), matrix_of(weight), labels(columns, features, rows),
               {scale, angle, std::cos(angle), std::sin(angle), offset, smallest_sine},
               statistics.data_ptr(), slopes.data_ptr(), c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return slopes;
}

void update_rows_op(const Tensor& weight, const OptionalTensor& velocity, const Tensor& rows,
                    const Tensor& gradient, double rate, double momentum, double decay) {
  const c10::cuda::CUDAGuard guard(weight.device());
  const int64_t entries = gradient.size(0);
  checked("gradient", gradient, wide(weight), entries * weight.size(1));
  checked("weight", weight, wide(weight), 0);
  if (gradient.numel() == 0) return;
  const Tensor elected = at::empty({weight.size(0)}, rows.options());
  update_rows({matrix_of(weight), matrix_of(gradient),
               const_cast<void*>(checked("velocity", velocity, wide(weight), weight.numel())),
               labels(rows, weight, entries), elected.data_ptr<int64_t>(), rate, momentum, decay},
              c10::cuda::getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

// Short cuts for eager steps. What traces a step sees their plain torch.
TORCH_LIBRARY_FRAGMENT(_trainops_cross_entropy, library) {
  library.def(
      "apply_margin(Tensor(a!) statistics, Tensor features, Tensor weight, Tensor columns, "
      "float scale, float angle, float offset, float smallest_sine) -> Tensor");
  library.def(
      "update_rows(Tensor(a!) weight, Tensor(b!)? velocity, Tensor rows, Tensor gradient, "
      "float rate, float momentum, float decay) -> ()");
}

TORCH_LIBRARY_IMPL(_trainops_cross_entropy, CUDA, library) {
  library.impl("row_statistics", row_statistics_op);
  library.impl("row_losses", row_losses_op);
  library.impl("logit_gradient", logit_gradient_op);
  library.impl("write_cells", write_cells_op);
  library.impl("gradient_form", gradient_form_op);
  library.impl("apply_margin", apply_margin_op);
  library.impl("update_rows", update_rows_op);
  library.impl("unit_rows", unit_rows_op);
  library.impl("unit_rows_backward", unit_rows_backward_op);
}

}  // namespace trainops::cross_entropy
