// Squeeze-and-excitation, x * f(mean(x)), in seven passes over x where torch makes thirteen.
//
// x has two gradients, dy * scale and the mean's. The product's node hands dy and the scale on to
// the mean's node, which makes the sum in one pass. Each op declines what the kernels do not take.
#pragma once

#include "../node.h"
#include "launcher.h"
#include "planes.h"

namespace trainops::batchnorm::squeeze_excite {

using torch::autograd::Node;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

// With fewer, the sums would leave most of the GPU idle.
constexpr int64_t kFewestPlanes = 1024;

inline bool has_plain_values(const Tensor& t) {
  return t.has_storage() && !t._is_zerotensor() && !t.is_neg() &&
         !t.unsafeGetTensorImpl()->is_python_dispatch() && !t._fw_grad(0).defined();
}

inline bool is_packed(const Tensor& t) {
  return t.is_contiguous(at::MemoryFormat::ChannelsLast) && uintptr_t(t.data_ptr()) % 16 == 0;
}

inline Tensor packed(const Tensor& t) {
  return !t.defined() || is_packed(t) ? t : t.clone(at::MemoryFormat::ChannelsLast);
}

inline bool fits(const Tensor& x) {
  const auto dtype = x.scalar_type();
  if (!x.is_cuda() || x.is_nested() || x.dim() != 4 || !has_plain_values(x) || !is_packed(x)) {
    return false;
  }
  const int64_t batch = x.size(0), channels = x.size(1), pixels = x.size(2) * x.size(3);
  return (dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat ||
          dtype == at::kDouble) &&
         channels * x.itemsize() % 16 == 0 && batch * channels >= kFewestPlanes && pixels > 1 &&
         x.numel() <= INT32_MAX;
}

inline Planes planes_of(const Tensor& x) {
  return {int(x.size(0)), int(x.size(2) * x.size(3)), int(x.size(1)), dtype_of(x),
          c10::cuda::getCurrentCUDAStream(x.get_device())};
}

inline Tensor reduced(const Tensor& image, const Tensor& other) {
  const c10::cuda::CUDAGuard guard(image.device());
  const int64_t channels = image.size(1);
  const Tensor result = at::detail::empty_strided_cuda({image.size(0), channels, 1, 1},
                                                       {channels, 1, channels, channels},
                                                       image.scalar_type(), image.device());
  reduce_planes(planes_of(image), image.data_ptr(), pointer(other), result.data_ptr());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return result;
}

inline Tensor scaled(const Tensor& image, const Tensor& factors, const Tensor& totals) {
  const c10::cuda::CUDAGuard guard(image.device());
  const Tensor result = allocate_like(image);
  scale_planes(planes_of(image), image.data_ptr(), factors.data_ptr(), pointer(totals),
               result.data_ptr());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return result;
}

// Otherwise torch's ops do the arithmetic, since autograd or vmap must see it.
inline bool may_launch(const variable_list& grads) {
  return !at::GradMode::is_enabled() && std::all_of(grads.begin(), grads.end(), [](const auto& g) {
    return !g.defined() || has_plain_values(g);
  });
}

struct SqueezeBackward : Node {
  enum Input { kDmean, kDy, kScale };

  std::vector<int64_t> sizes;  // of x

  std::string name() const override { return "SqueezeBackward"; }

  variable_list apply(variable_list&& grads) override {
    grads.resize(kScale + 1);
    const Tensor &dmean = grads[kDmean], &dy = grads[kDy], &scale = grads[kScale];
    if (dy.defined() && may_launch(grads)) {
      return {scaled(packed(dy), packed(scale), packed(dmean))};
    }
    const Tensor spread = dmean.defined() ? dmean.div(sizes[2] * sizes[3]).expand(sizes) : Tensor();
    if (!dy.defined()) return {spread};
    return {spread.defined() ? dy.mul(scale).add(spread) : dy.mul(scale)};
  }
};

struct ExciteBackward : Node {
  enum Output { kDscale, kDy, kScale };

  SavedVariable x, scale;

  std::string name() const override { return "ExciteBackward"; }

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!grads[0].defined()) return variable_list(num_outputs());
    const bool launches = may_launch(grads);
    const Tensor dy = launches ? packed(grads[0]) : grads[0];
    Tensor dscale;
    if (task_should_compute_output(kDscale)) {
      const Tensor input = x.unpack();
      dscale = launches ? reduced(dy, packed(input)) : dy.mul(input).sum({2, 3}, true);
    }
    return {dscale, dy, scale.unpack()};
  }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    x.reset_data(), scale.reset_data();
  }
};

inline std::optional<Tensor> squeeze(const Tensor& x) {
  if (!fits(x)) return std::nullopt;
  const Tensor mean = reduced(x, {});
  if (torch::autograd::compute_requires_grad(x)) {
    const auto node = make_node<SqueezeBackward>();
    node->sizes = x.sizes().vec();
    node->set_next_edges(torch::autograd::collect_next_edges(x));
    torch::autograd::set_history(mean, node);
  }
  return mean;
}

// The node that made `mean`, if x has not changed since and no other product has it.
inline SqueezeBackward* free_squeeze(const Tensor& mean, const Tensor& x) {
  auto* node = dynamic_cast<SqueezeBackward*>(mean.grad_fn().get());
  const bool is_free = node && node->num_inputs() == 1 && x.requires_grad() &&
                       node->next_edge(0) == torch::autograd::impl::gradient_edge(x);
  return is_free ? node : nullptr;
}

inline std::optional<Tensor> excite(const Tensor& x, const Tensor& scale, const Tensor& mean) {
  if (!fits(x) || scale.is_nested() || scale.device() != x.device() ||
      scale.scalar_type() != x.scalar_type() || !has_plain_values(scale) ||
      scale.sizes() != at::IntArrayRef{x.size(0), x.size(1), 1, 1} || !is_packed(scale)) {
    return std::nullopt;
  }
  if (!torch::autograd::compute_requires_grad(x, scale)) return scaled(x, scale, {});
  SqueezeBackward* const first = free_squeeze(mean, x);
  // An optimiser that steps during backward could change a parameter before its last use here.
  if (!first || scale.is_leaf() || scale.is_view()) return std::nullopt;

  const Tensor y = scaled(x, scale, {});
  const auto node = make_node<ExciteBackward>();
  node->x = SavedVariable(x, false);
  node->scale = SavedVariable(scale, false);
  node->set_next_edges({torch::autograd::impl::gradient_edge(scale),
                        {mean.grad_fn(), first->add_input_metadata(x)},
                        {mean.grad_fn(), first->add_input_metadata(scale)}});
  torch::autograd::set_history(y, node);
  return y;
}

}  // namespace trainops::batchnorm::squeeze_excite
