#include "folded.h"

namespace trainops::batchnorm {
namespace {

constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;

// Several arrays in one allocation. Their lengths are multiples of 8, so each stays aligned.
class Carving {
 public:
  explicit Carving(const Tensor& memory) : next_(static_cast<char*>(memory.data_ptr())) {}

  template <typename T>
  T* take(int64_t count) {
    return reinterpret_cast<T*>(std::exchange(next_, next_ + count * sizeof(T)));
  }

 private:
  char* next_;
};

PerChannel values_of(const Tensor& tensor) {
  return tensor.defined() ? PerChannel{tensor.data_ptr(), dtype_of(tensor)} : PerChannel{};
}

}  // namespace

Folded::Folded(const Tensor& x, int64_t outputs, const Tensor& kept)
    : Launcher(x, outputs), x_(x), kept_(kept) {
  const int64_t inputs = x.size(1);
  TORCH_CHECK_VALUE(
      x.dim() == 4 && x.numel() > 0 && x.itemsize() == 2 && inputs % 8 == 0 && outputs % 8 == 0 &&
          inputs <= kMostFoldedInputs && outputs <= kMostFoldedOutputs,
      "trainops cannot fold a convolution to ", outputs, " channels from ", x.sizes());
  x_ = as_rows(x, "input");
  fold_ = {x.numel() / inputs, int(inputs), int(outputs), dtype_of(x), multiprocessors_, stream_};
  // The fake op in batchnorm/paths/_ops.py says the same.
  if (!kept.defined()) kept_ = allocate({6 * (inputs + 2) * outputs + 6 * inputs}, at::kByte, x);
  Carving memory(kept_);
  parts_of_kept_ = {memory.take<int16_t>(outputs * inputs),
                    memory.take<float>(outputs * inputs),
                    memory.take<double>(outputs),
                    memory.take<float>(outputs),
                    memory.take<float>(inputs),
                    memory.take<int16_t>(inputs)};
}

Tensor Folded::allocate_image(int64_t channels) const {
  return at::detail::empty_cuda({x_.size(0), channels, x_.size(2), x_.size(3)}, x_.scalar_type(),
                                x_.device(), kChannelsLast);
}

Tensor Folded::as_rows(const Tensor& image, const char* name) const {
  if (!image.defined()) return image;
  check_device(image, x_, name);
  const bool fits = image.scalar_type() == x_.scalar_type() && image.is_contiguous(kChannelsLast) &&
                    uintptr_t(image.data_ptr()) % 16 == 0;
  return fits ? image : allocate_image(image.size(1)).copy_(image);
}

Tensor Folded::collect_moments(const Tensor& any_weight, const Tensor& bias,
                               const Exchange* exchange) {
  const int64_t inputs = fold_.inputs, count = count_input_parts(fold_);
  const Tensor weight = any_weight.contiguous();
  const Tensor scratch = allocate({(count * (inputs + 1) + inputs) * inputs}, at::kFloat, x_);
  Tensor rows = allocate_rows(exchange, x_);
  Carving memory(scratch);
  const Parts parts{int(count), memory.take<float>(count * inputs * inputs),
                    memory.take<float>(count * inputs)};
  multiply_inputs(fold_, x_.data_ptr(), parts_of_kept_.shift, parts);
  fold_moments(fold_, parts, memory.take<float>(inputs * inputs),
               per_channel(weight, x_, channels_ * inputs, "convolution"),
               per_channel(bias, x_, channels_, "convolution's bias"), parts_of_kept_, label_.tag,
               own_row(rows, exchange));
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return rows;
}

std::tuple<Tensor, Tensor> Folded::transform(const Addend& addend, const Tensor& moments,
                                             const Settings& settings, bool for_backward) {
  const Activation& activation = settings.activation;
  const Tensor residual = as_rows(addend.values, "residual");
  Tensor y = allocate_image(channels_), mask;
  if (for_backward && activation.curve == Curve::kLinear && !activation.is_identity()) {
    mask = allocate({fold_.rows, mask_pitch(fold_.outputs)}, at::kByte, x_);
  }
  fold_transform(fold_, layer_of(settings, x_, channels_), parts_of_kept_,
                 {x_.data_ptr(), doubles(moments), residual_of(addend, residual), y.data_ptr(),
                  static_cast<uint8_t*>(pointer(mask))});
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return {std::move(y), std::move(mask)};
}

Collected Folded::collect_gradient_sums(const Tensor& any_dy, const Tensor& any_shortcut_dy,
                                        const Tensor& mask, const Tensor& moments,
                                        const Settings& settings) {
  const Tensor shortcut_dy = as_rows(any_shortcut_dy, "gradient");
  const Layer layer = layer_of(settings, x_, channels_);
  const int64_t inputs = fold_.inputs, count = count_gradient_parts(fold_);
  Tensor dy = as_rows(any_dy, "gradient");
  Collected c{allocate({row_length()}, at::kDouble, x_),
              allocate_like(settings.weight),
              allocate_like(settings.bias),
              {},
              settings.activation.is_identity() ? dy : allocate_image(channels_),
              {},
              allocate({channels_ * (inputs + 1)}, at::kFloat, x_)};
  if (settings.activation.curve != Curve::kLinear) {
    fold_through_curve(fold_, layer, parts_of_kept_,
                       {x_.data_ptr(), doubles(moments), {dy.data_ptr()}, c.g.data_ptr()});
    dy = c.g;
  }
  const Tensor scratch = allocate({count * channels_ * (inputs + 1)}, at::kFloat, x_);
  Carving memory(scratch);
  const Parts parts{int(count), memory.take<float>(count * channels_ * inputs),
                    memory.take<float>(count * channels_)};
  multiply_gradient(fold_,
                    {dy.data_ptr(), pointer(shortcut_dy), static_cast<uint8_t*>(pointer(mask)),
                     float(settings.activation.slope), c.g.data_ptr()},
                    x_.data_ptr(), parts_of_kept_.shift, parts);
  fold_gradient_sums(fold_, layer, parts_of_kept_, parts, doubles(moments),
                     c.products.data_ptr<float>(), doubles(c.sums), values_of(c.dweight),
                     values_of(c.dbias));
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return c;
}

ConvolutionGradients Folded::gradients(const Collected& collected, const Tensor& moments,
                                       const Settings& settings, const Tensor& weight,
                                       const Tensor& bias, bool needs_dx, int* receipt) {
  const int64_t inputs = fold_.inputs;
  ConvolutionGradients result{needs_dx ? allocate_image(inputs) : Tensor(),
                              allocate({channels_, inputs, 1, 1}, weight.scalar_type(), x_),
                              allocate_like(bias)};
  const Tensor scratch = allocate({inputs * (channels_ + inputs + 6)}, at::kShort, x_);
  Carving memory(scratch);
  const GradientOperands operands{memory.take<int16_t>(inputs * channels_),
                                  memory.take<int16_t>(inputs * inputs), memory.take<float>(inputs),
                                  memory.take<float>(inputs), memory.take<float>(inputs)};
  // torch's backward reads autocast's copy, or else the weights as a write to .data has left them.
  Tensor current = weight.scalar_type() == x_.scalar_type() ? weight.contiguous() : Tensor();
  if (uintptr_t(pointer(current)) % sizeof(uint64_t)) current = current.clone();
  fold_weight_gradient(fold_, layer_of(settings, x_, channels_), parts_of_kept_,
                       current.defined() ? current.data_ptr() : parts_of_kept_.weights,
                       doubles(moments), doubles(collected.sums),
                       collected.products.data_ptr<float>(), values_of(result.dweight),
                       values_of(result.dbias), operands, receipt);
  if (needs_dx) {
    fold_input_gradient(fold_, operands, x_.data_ptr(), collected.g.data_ptr(),
                        result.dx.data_ptr());
  }
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return result;
}

}  // namespace trainops::batchnorm
