// The CUDA implementations of the pixel loss's ops. The Python side checks what users pass; the
// checks here keep the kernels inside their buffers.
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "kernels.h"

namespace trainops::pixels {
namespace {

using at::Tensor;
using c10::cuda::CUDAGuard;
using c10::cuda::getCurrentCUDAStream;
using OptionalTensor = std::optional<Tensor>;

constexpr int64_t kTotalsColumns = sizeof(Totals) / sizeof(double);
constexpr int64_t kCutColumns = sizeof(Cut) / sizeof(int64_t);

at::ScalarType wide(const Tensor& like) {
  return like.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

Tensor empty(at::IntArrayRef shape, const Tensor& like, at::ScalarType type) {
  return at::empty(shape, like.options().dtype(type));
}

// The data of `size` contiguous values of `type` on the device of `like`, or null.
template <typename T = void>
T* data_of(const OptionalTensor& tensor, const Tensor& like, at::ScalarType type, int64_t size) {
  if (!tensor) return nullptr;
  TORCH_CHECK(tensor->device() == like.device() && tensor->scalar_type() == type &&
                  tensor->is_contiguous() && tensor->numel() == size,
              "trainops: a stage of the pixel loss needs ", size, " contiguous values of ", type);
  return static_cast<T*>(tensor->data_ptr());
}

Labels labels_of(const Tensor& target, const Tensor& like, int64_t pixels) {
  const bool are_bytes = target.scalar_type() == at::kByte;
  return {data_of(target, like, are_bytes ? at::kByte : at::kLong, pixels), are_bytes};
}

// The last three of `values`, of which the first `skipped` are no axes of the picture.
std::array<int64_t, 3> spatial(at::IntArrayRef values, size_t skipped, int64_t missing) {
  std::array<int64_t, 3> result{missing, missing, missing};
  std::copy_backward(values.begin() + skipped, values.end(), result.end());
  return result;
}

Sides sides_of(const Tensor& tensor, size_t skipped) {
  const auto [z, y, x] = spatial(tensor.sizes(), skipped, 1);
  TORCH_CHECK(std::min({z, y, x}) > 0 && std::max({z, y, x}) <= kLongestSide);
  return {int(z), int(y), int(x)};
}

Strides strides_of(const Tensor& logits) {
  const auto [z, y, x] = spatial(logits.strides(), 2, 0);
  return {logits.stride(0), logits.stride(1), z, y, x};
}

Dtype dtype_of(const Tensor& logits) {
  const at::ScalarType type = logits.scalar_type();
  if (type == at::kHalf) return Dtype::kHalf;
  if (type == at::kBFloat16) return Dtype::kBFloat16;
  TORCH_CHECK(type == wide(logits), "trainops has no kernel for ", type);
  return type == at::kFloat ? Dtype::kFloat : Dtype::kDouble;
}

Problem problem_of(const Tensor& logits, const Tensor& target, const OptionalTensor& class_weight,
                   int64_t ignore_index, double label_smoothing, bool align_corners) {
  TORCH_CHECK(logits.dim() >= 3 && logits.dim() <= 5 && target.dim() == logits.dim() - 1 &&
              target.size(0) == logits.size(0));
  const int64_t classes = logits.size(1);
  TORCH_CHECK(classes > 0 && classes <= kLongestSide);
  return {dtype_of(logits),
          logits.const_data_ptr(),
          strides_of(logits),
          logits.size(0),
          int(classes),
          sides_of(logits, 2),
          sides_of(target, 1),
          align_corners,
          labels_of(target, logits, target.numel()),
          ignore_index,
          data_of(class_weight, logits, wide(logits), classes),
          label_smoothing};
}

Losses losses_of(const Tensor& losses) {
  const int64_t count = losses.numel();
  return {data_of(losses, losses, wide(losses), count), count, wide(losses) == at::kDouble};
}

Totals* totals_of(const Tensor& totals) {
  return data_of<Totals>(totals, totals, at::kDouble, totals.size(0) * kTotalsColumns);
}

Cut* cut_of(const OptionalTensor& cut, const Tensor& like) {
  return data_of<Cut>(cut, like, at::kLong, kCutColumns);
}

std::tuple<Tensor, Tensor, Tensor> pixel_losses_op(
    const Tensor& logits, const Tensor& target, const OptionalTensor& class_weight,
    int64_t ignore_index, double label_smoothing, bool align_corners, bool keeps_log_sums,
    bool keeps_losses, const OptionalTensor& confusion) {
  const CUDAGuard guard(logits.device());
  const Problem problem =
      problem_of(logits, target, class_weight, ignore_index, label_smoothing, align_corners);
  const Tensor totals = empty({kMostBlocks, kTotalsColumns}, logits, at::kDouble);
  const Tensor log_sums = empty({keeps_log_sums ? target.numel() : 0}, logits, wide(logits));
  const Tensor losses = empty({keeps_losses ? target.numel() : 0}, logits, wide(logits));
  const int64_t cells = logits.size(1) * logits.size(1);
  const int rows = pixel_losses(problem, keeps_log_sums ? log_sums.data_ptr() : nullptr,
                                keeps_losses ? losses.data_ptr() : nullptr,
                                data_of<int64_t>(confusion, logits, at::kLong, cells),
                                totals_of(totals), getCurrentCUDAStream());
  const Tensor sum = empty({1, kTotalsColumns}, logits, at::kDouble);
  pixel_totals(totals_of(totals), rows, totals_of(sum), getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return {sum, log_sums, losses};
}

std::tuple<Tensor, Tensor> pixel_mean_op(const Tensor& totals, int64_t classes, bool is_double) {
  const CUDAGuard guard(totals.device());
  const at::ScalarType type = is_double ? at::kDouble : at::kFloat;
  const Tensor mean = empty({}, totals, type), divisor = empty({}, totals, type);
  pixel_mean(totals_of(totals), totals.size(0), classes, is_double, mean.data_ptr(),
             divisor.data_ptr(), getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return {mean, divisor};
}

Tensor pixel_gradient_op(const Tensor& logits, const Tensor& target,
                         const OptionalTensor& class_weight, int64_t ignore_index,
                         double label_smoothing, bool align_corners, const Tensor& log_sums,
                         const OptionalTensor& shares, const Tensor& upstream,
                         const Tensor& divisor, int64_t ranks) {
  const CUDAGuard guard(logits.device());
  const auto values = [&](const OptionalTensor& tensor, int64_t size) {
    return data_of(tensor, logits, wide(logits), size);
  };
  const Tensor gradient = at::empty_like(logits);
  pixel_gradient(
      problem_of(logits, target, class_weight, ignore_index, label_smoothing, align_corners),
      {values(log_sums, target.numel()), values(shares, target.numel()), values(upstream, 1),
       values(divisor, 1), int(ranks)},
      gradient.data_ptr(), strides_of(gradient), getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return gradient;
}

Tensor count_digits_op(const Tensor& losses, const OptionalTensor& cut, int64_t shift) {
  const CUDAGuard guard(losses.device());
  const Tensor counts = empty({kDigits}, losses, at::kLong);
  count_digits(losses_of(losses), cut_of(cut, losses), shift, counts.data_ptr<int64_t>(),
               getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return counts;
}

Tensor narrow_cut_op(const Tensor& counts, const OptionalTensor& cut, int64_t shift, int64_t bits,
                     int64_t most, double fraction) {
  const CUDAGuard guard(counts.device());
  const Tensor next = empty({kCutColumns}, counts, at::kLong);
  narrow_cut(data_of<int64_t>(counts, counts, at::kLong, kDigits), cut_of(cut, counts), shift, bits,
             most, fraction, cut_of(next, counts), getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return next;
}

std::tuple<Tensor, Tensor> keep_hardest_op(const Tensor& losses, const Tensor& target,
                                           const OptionalTensor& class_weight, const Tensor& cut,
                                           const Tensor& of_all) {
  const CUDAGuard guard(losses.device());
  const Tensor totals = empty({kMostBlocks, kTotalsColumns}, losses, at::kDouble);
  const Tensor shares = at::empty_like(losses);
  const int64_t classes = class_weight ? class_weight->numel() : 0;
  const int rows = keep_hardest(losses_of(losses), labels_of(target, losses, losses.numel()),
                                data_of(class_weight, losses, wide(losses), classes), classes,
                                cut_of(cut, losses),
                                data_of<Totals>(of_all, losses, at::kDouble, kTotalsColumns),
                                shares.data_ptr(), totals_of(totals), getCurrentCUDAStream());
  const Tensor sum = empty({1, kTotalsColumns}, losses, at::kDouble);
  pixel_totals(totals_of(totals), rows, totals_of(sum), getCurrentCUDAStream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return {sum, shares};
}

}  // namespace

TORCH_LIBRARY_IMPL(_trainops_cross_entropy, CUDA, library) {
  library.impl("pixel_losses", pixel_losses_op);
  library.impl("pixel_mean", pixel_mean_op);
  library.impl("pixel_gradient", pixel_gradient_op);
  library.impl("count_digits", count_digits_op);
  library.impl("narrow_cut", narrow_cut_op);
  library.impl("keep_hardest", keep_hardest_op);
}

}  // namespace trainops::pixels
