// The autograd nodes that keep Python out of backward. Plain nodes, like those of torch's own ops:
// torch::autograd::Function costs more host time.
//
// A layer has two, as its forward has two halves. SyncBNStatisticsBackward is made when the layer
// is called, and holds the exchange. So that takes the same turn in backward, among all ranks'
// exchanges and DDP's buckets, however late a rank made the output and whatever it fused into it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/graph_task.h>

#include "../node.h"
#include "folded.h"
#include "tensors.h"

namespace trainops::batchnorm {

using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

// What one output leaves for the exchange. A layer has several only if its placeholder is used
// again.
struct Share {
  Collected collected;
  Tensor dy;
  Settings settings;
  Pool pool;
  Winners winners;
};

struct SyncBNStatisticsBackward : torch::autograd::Node {
  enum Output { kX, kWeight, kBias, kConvolutionWeight, kConvolutionBias };

  // A checkpoint lets each backward unpack a tensor only once.
  struct Pass {
    int task;
    Tensor x, weight, bias, convolution_weight, convolution_bias;
    std::vector<Share> shares;
    std::vector<variable_list> plain_shares;  // gradients, in the order of `Output`
  };

  SavedVariable x, weight, bias;
  Tensor moments;
  double eps;
  Activation first;
  bool batch_statistics;
  // From the first backward under `create_graph` on, the moments get a gradient of their own, and
  // batchnorm/paths/_differentiable.py does the arithmetic.
  bool is_plain = false;
  Exchange* exchange;
  // Of a folded convolution.
  Tensor kept;
  SavedVariable convolution_weight, convolution_bias;

  std::string name() const override { return "SyncBNStatisticsBackward"; }
  int64_t channels() const { return moments.numel() / 2; }

  Pass& pass() {
    const int task = torch::autograd::get_current_graph_task_id();
    if (!pass_ || pass_->task != task)
      pass_ = Pass{task,
                   x.unpack(),
                   weight.unpack(),
                   bias.unpack(),
                   convolution_weight.unpack(),
                   convolution_bias.unpack()};
    return *pass_;
  }

  variable_list in_python(const char* name, const Pass& own, const Tensor& upstream,
                          const Tensor& linked_moments, const Tensor& residual, const Activation& a,
                          const Tensor& slopes, const Pool& pool) const {
    using c10::IValue;
    const auto given = [](const Tensor& tensor) { return tensor.defined() ? tensor : IValue(); };
    torch::jit::Stack stack{
        upstream,
        linked_moments,
        own.x,
        given(residual),
        given(own.convolution_weight),
        given(own.convolution_bias),
        given(own.weight),
        given(own.bias),
        eps,
        int64_t(a.curve),
        a.slope,
        std::isnan(a.ceiling) ? IValue() : a.ceiling,
        a.comes_first,
        given(slopes),
        pool.size ? std::vector<int64_t>{pool.size, pool.padding, pool.ceil_mode} : IValue(),
        exchange ? exchange->handle : 0};
    c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
    variable_list results;
    for (const IValue& value : stack[0].toListRef()) {
      results.push_back(value.isNone() ? Tensor() : value.toTensor());
    }
    return results;
  }

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    const Pass own = std::move(pass());
    pass_.reset();
    if (is_plain) {
      return apply_plainly(own, grads[0].defined() ? grads[0] : moments.new_zeros(moments.sizes()));
    }
    TORCH_CHECK(!own.shares.empty(), name(), " runs only after SyncBNBackward.");
    Collected total = own.shares[0].collected;
    for (size_t i = 1; i < own.shares.size(); ++i) add(total, own.shares[i].collected);

    variable_list outputs(num_outputs());
    outputs[kWeight] = total.dweight, outputs[kBias] = total.dbias;
    // Every rank exchanges, since another may need dx.
    const bool needs_dx = task_should_compute_output(kX);
    if (kept.defined()) {
      Folded folded(own.x, channels(), kept);
      folded.share_sums(total.sums, exchange, [&](int* receipt) {
        const auto gradients =
            folded.gradients(total, moments, own.shares[0].settings, own.convolution_weight,
                             own.convolution_bias, needs_dx, receipt);
        // DDP wants the gradient to share the strides of the weight's sides of 1.
        const int64_t side = own.convolution_weight.stride(3), inputs = own.x.size(1);
        gradients.dweight.unsafeGetTensorImpl()->set_sizes_and_strides(
            at::IntArrayRef{channels(), inputs, 1, 1}, at::IntArrayRef{inputs, 1, side, side});
        outputs[kX] = gradients.dx;
        outputs[kConvolutionWeight] = gradients.dweight,
        outputs[kConvolutionBias] = gradients.dbias;
      });
      return outputs;
    }
    for (const Share& share : own.shares) {
      Stages stages(own.x, share.pool, share.winners);
      const bool is_first = &share == &own.shares[0];  // it carries the terms of the statistics
      stages.share_sums(total.sums, is_first ? exchange : nullptr, [&](int* receipt) {
        if (!needs_dx) return stages.sign(receipt);
        const Tensor dx = stages.input_gradient(
            share.collected, moments,
            is_first && batch_statistics ? total.sums : Tensor(), share.settings, receipt);
        outputs[kX] = is_first ? dx : outputs[kX].add_(dx);
      });
    }
    return outputs;
  }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto* saved : {&x, &weight, &bias, &convolution_weight, &convolution_bias})
      saved->reset_data();
    moments.reset(), kept.reset();
  }

 private:
  variable_list apply_plainly(const Pass& own, const Tensor& dmoments) const {
    variable_list total(num_outputs());
    if (batch_statistics) {
      total = in_python("_trainops_passes::statistics_gradients", own, dmoments, moments, {}, first,
                        {}, {});
    }
    for (const variable_list& share : own.plain_shares) {
      for (size_t i = 0; i < total.size(); ++i) {
        total[i] = total[i].defined() ? total[i].add(share[i]) : share[i];
      }
    }
    return total;
  }

  void add(Collected& total, const Collected& other) const {
    for (auto part : {&Collected::dweight, &Collected::dbias, &Collected::products}) {
      if ((total.*part).defined()) (total.*part).add_(other.*part);
    }
    total.sums.slice(0, 1).add_(other.sums.slice(0, 1));  // but for the count
    if (kept.defined()) total.g = total.g.add(other.g);
  }

  std::optional<Pass> pass_;
};

// In a chain of residual blocks, y has two gradients: from the next block's first layer and from
// its shortcut. Autograd would add them in a pass of its own. So a node with a gate has a second
// input, to which the next block's node sends the shortcut's gradient, and the kernel adds them.
struct SyncBNBackward : torch::autograd::Node {
  enum Input { kDy, kShortcutDy };
  enum Output { kStatistics, kResidual, kSlopes, kShortcut };

  SavedVariable gate, slopes, winners, places;  // a folded layer's gate is its mask
  Activation activation;
  Pool pool;

  std::string name() const override { return "SyncBNBackward"; }

  // Call once the other edges are set.
  void link_shortcut() {
    const auto producer = next_edge(kResidual).function;
    if (dynamic_cast<SyncBNBackward*>(producer.get()) && producer->num_inputs() > kShortcutDy) {
      add_next_edge({producer, kShortcutDy});
    }
  }

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    auto& layer = static_cast<SyncBNStatisticsBackward&>(*next_edge(kStatistics).function);
    auto& pass = layer.pass();
    Share share{{},
                std::move(grads[kDy]),
                {pass.weight, pass.bias, layer.eps, activation, slopes.unpack()},
                pool,
                {winners.unpack(), places.unpack()}};
    Tensor &dy = share.dy, shortcut_dy;
    if (grads.size() > kShortcutDy) (dy.defined() ? shortcut_dy : dy) = grads[kShortcutDy];
    // Without a gradient, the other ranks still expect this one.
    if (!dy.defined()) dy = input_metadata(kDy).zeros_like();

    const Tensor own_gate = gate.unpack(getptr());
    if (at::GradMode::is_enabled()) layer.is_plain = true;
    if (layer.is_plain) {
      if (shortcut_dy.defined()) dy = dy.add(shortcut_dy);
      return apply_plainly(layer, share, own_gate);
    }
    share.collected = collect(layer, share, dy, shortcut_dy, own_gate);
    const Tensor g = share.collected.g.defined() ? share.collected.g : dy;
    dy.reset();

    variable_list outputs(num_outputs());
    outputs[kSlopes] = std::move(share.collected.dslopes);
    if (should_compute_output(kResidual)) outputs[may_take_shortcut() ? kShortcut : kResidual] = g;
    pass.shares.push_back(std::move(share));
    return outputs;
  }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto* saved : {&gate, &slopes, &winners, &places}) saved->reset_data();
  }

 private:
  Collected collect(SyncBNStatisticsBackward& layer, const Share& share, const Tensor& dy,
                    const Tensor& shortcut_dy, const Tensor& own_gate) const {
    const Tensor& x = layer.pass().x;
    return layer.kept.defined() ? Folded(x, layer.channels(), layer.kept)
                                      .collect_gradient_sums(dy, shortcut_dy, own_gate,
                                                             layer.moments, share.settings)
                                : Stages(x, pool, share.winners)
                                      .collect_gradient_sums(dy, shortcut_dy, own_gate,
                                                             layer.moments, share.settings);
  }

  variable_list apply_plainly(SyncBNStatisticsBackward& layer, const Share& share,
                              Tensor residual) {
    Tensor dy = share.dy;
    Activation ahead = activation;
    // Such a gate is y or a bit mask. Given ones, the kernels read the derivative from it.
    if (residual.defined() && activation.curve == Curve::kLinear) {
      const Tensor derivative = [&] {
        const at::NoGradGuard no_grad;
        return collect(layer, share, dy.new_ones(dy.sizes()), {}, residual).g;
      }();
      dy = dy.mul(derivative), ahead = {}, residual.reset();
    }
    const Tensor moments = layer.moments.tensor_data();
    torch::autograd::impl::set_gradient_edge(moments, next_edge(kStatistics));
    variable_list found = layer.in_python("_trainops_passes::output_gradients", layer.pass(), dy,
                                          moments, residual, ahead, share.settings.slopes, pool);
    // The layer's gradients come first.
    variable_list outputs(found.begin() + layer.num_outputs(), found.end());
    outputs.resize(num_outputs());
    layer.pass().plain_shares.push_back(std::move(found));
    return outputs;
  }

  // Hooks, retain_grad and autograd.grad look at the first input alone, and must find the sum
  // there.
  bool may_take_shortcut() {
    if (num_outputs() <= kShortcut || !post_hooks().empty()) return false;
    Node& producer = *next_edge(kShortcut).function;
    if (!producer.tensor_pre_hooks().empty() || !producer.retains_grad_hooks().empty() ||
        !producer.pre_hooks().empty() || !producer.post_hooks().empty()) {
      return false;
    }
    const auto* tasks = torch::autograd::get_current_graph_task_exec_info();
    if (!tasks) return false;  // the node was called by hand
    const auto task = tasks->find(&producer);
    return task == tasks->end() || !task->second.captures_;
  }
};

}  // namespace trainops::batchnorm
