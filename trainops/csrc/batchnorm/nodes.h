// The autograd nodes that keep Python out of backward. Plain nodes, like those of torch's own ops:
// torch::autograd::Function costs more host time.
//
// A layer has two, as its forward has two halves. SyncBNStatisticsBackward is made when the layer
// is called, and holds the exchange. So that takes the same turn in backward, among all ranks'
// exchanges and DDP's buckets, however late a rank made the output and whatever it fused into it.
// Where nothing can come between the two, the other node runs it, which spares the engine a turn.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <atomic>

#include "../node.h"
#include "folded.h"
#include "tensors.h"

namespace trainops::batchnorm {

using torch::autograd::Node;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

// The backward pass in which a replayed graph has sent no gradient to an input. Autograd would not
// have come to the layers before that input, so they make no exchange.
inline std::atomic<int> pass_with_unused{-2};

inline bool skips_unused() {
  return pass_with_unused == torch::autograd::get_current_graph_task_id();
}

// What the output's node leaves for the exchange.
struct Share {
  Collected collected;
  Tensor dy;
  Settings settings;
  Pool pool;
  Winners winners;
};

inline void reroute_to_shortcut(Node* before);

struct SyncBNStatisticsBackward : Node {
  enum Output { kX, kWeight, kBias, kConvolutionWeight, kConvolutionBias, kOutputs };
  // Of `Inputs` in batchnorm/paths/_call.py, and then the moments.
  enum InPython { kSlopes = kOutputs, kResidual, kMoments };

  // A checkpoint lets each backward unpack a tensor only once.
  struct Pass {
    int task;
    Tensor x, mask, weight, bias, convolution_weight, convolution_bias;
    std::optional<Share> share;
    variable_list plain_share;  // gradients, in the order of `Output`
  };

  SavedVariable x, mask, weight, bias;
  Tensor moments;
  double eps;
  Activation first;
  bool batch_statistics;
  // From the first backward under `create_graph` on, the moments get a gradient of their own, and
  // batchnorm/paths/_plain.py does the arithmetic.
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
                   mask.unpack(),
                   weight.unpack(),
                   bias.unpack(),
                   convolution_weight.unpack(),
                   convolution_bias.unpack()};
    return *pass_;
  }

  static Stages stages(const Pass& own, const Share& share) {
    return own.mask.defined() ? Stages(own.x, own.mask) : Stages(own.x, share.pool, share.winners);
  }

  variable_list in_python(const char* name, const Pass& own, const Tensor& upstream,
                          c10::IValue second, const Tensor& residual, const Activation& a,
                          const Tensor& slopes, const Pool& pool,
                          const Tensor& applied = {}) const {
    using c10::IValue;
    const auto given = [](const Tensor& tensor) { return tensor.defined() ? tensor : IValue(); };
    torch::jit::Stack stack{
        upstream,
        std::move(second),
        given(applied),
        given(kept),
        own.x,
        given(own.mask),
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
        pool.size ? std::vector<int64_t>{pool.size, pool.padding, pool.ceil_mode} : IValue()};
    c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
    variable_list results;
    for (const IValue& value : stack[0].toListRef()) {
      results.push_back(value.isNone() ? Tensor() : value.toTensor());
    }
    // There the convolution's come before the layer's.
    const auto learned = results.begin() + kWeight;
    std::rotate(learned, learned + 2, results.begin() + kOutputs);
    return results;
  }

  variable_list apply(variable_list&& grads) override {
    reroute_to_shortcut(next_edge(kX).function.get());
    return gradients(grads[0], task_should_compute_output(kX));
  }

  variable_list gradients(const Tensor& dmoments, bool needs_dx) {
    const std::lock_guard<std::mutex> lock(mutex_);
    Pass own = std::move(pass());
    pass_.reset();
    if (is_plain) {
      if (!dmoments.defined() && own.plain_share.empty() && skips_unused())
        return variable_list(kOutputs);
      return apply_plainly(own, dmoments.defined() ? dmoments : moments.new_zeros(moments.sizes()));
    }
    if (!own.share && skips_unused()) return variable_list(kOutputs);
    TORCH_CHECK(own.share, name(), " runs only after SyncBNBackward.");
    Share& share = *own.share;
    Collected& total = share.collected;

    variable_list outputs(kOutputs);
    outputs[kWeight] = total.dweight, outputs[kBias] = total.dbias;
    // Every rank exchanges, since another may need dx.
    if (kept.defined()) {
      Folded folded(own.x, channels(), kept);
      folded.share_sums(total, exchange, [&](int* receipt) {
        const auto gradients =
            folded.gradients(total, moments, share.settings, own.convolution_weight,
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
    Stages kernels = stages(own, share);
    kernels.share_sums(total, exchange, [&](int* receipt) {
      if (!needs_dx) return kernels.sign(receipt);
      const Tensor sums = batch_statistics ? total.sums : Tensor();
      outputs[kX] = kernels.input_gradient(total, moments, sums, share.settings, receipt);
    });
    return outputs;
  }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto* saved : {&x, &mask, &weight, &bias, &convolution_weight, &convolution_bias})
      saved->reset_data();
    moments.reset(), kept.reset();
  }

 private:
  variable_list apply_plainly(const Pass& own, const Tensor& dmoments) const {
    variable_list total(kOutputs);
    if (batch_statistics) {
      total = in_python("_trainops_passes::statistics_gradients", own, dmoments,
                        exchange ? exchange->handle : 0, {}, first, {}, {});
      total.resize(kOutputs);
    }
    for (size_t i = 0; i < total.size() && !own.plain_share.empty(); ++i) {
      total[i] = total[i].defined() ? total[i].add(own.plain_share[i]) : own.plain_share[i];
    }
    return total;
  }

  std::optional<Pass> pass_;
};

// In a chain of residual blocks, y has two gradients: from the next block's first layer and from
// its shortcut. Autograd would add them in a pass of its own. So a node with a gate has a second
// input, to which the next block's node sends the shortcut's gradient, and the kernel adds them.
struct SyncBNBackward : Node {
  enum Input { kDy, kShortcutDy };
  enum Output { kStatistics, kResidual, kSlopes, kShortcut, kX, kWeight, kBias };
  using Statistics = SyncBNStatisticsBackward;

  // If given, it is no part of the graph, and this node has its edges from kX on.
  decltype(make_node<Statistics>()) inner;
  bool is_shortcut_taken = false;

  SavedVariable gate, slopes, winners, places;  // a folded layer's gate is its mask
  Tensor applied;
  Activation activation;
  Pool pool;

  std::string name() const override { return "SyncBNBackward"; }

  // The node that made a tensor, if its second input can take a gradient of that tensor.
  static SyncBNBackward* with_shortcut(const torch::autograd::Edge& edge) {
    auto* node = dynamic_cast<SyncBNBackward*>(edge.function.get());
    return node && node->num_inputs() > kShortcutDy ? node : nullptr;
  }

  // Hooks, retain_grad and autograd.grad look at the first input alone, and must find the sum
  // there.
  bool runs_unobserved() {
    if (!tensor_pre_hooks().empty() || !retains_grad_hooks().empty() || !pre_hooks().empty() ||
        !post_hooks().empty()) {
      return false;
    }
    const auto* tasks = torch::autograd::get_current_graph_task_exec_info();
    if (!tasks) return false;  // a node was called by hand
    const auto task = tasks->find(this);
    return task == tasks->end() ? tasks->empty() : task->second.needed_ && !task->second.captures_;
  }

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto is_given = [](const Tensor& gradient) { return gradient.defined(); };
    if (skips_unused() && std::none_of(grads.begin(), grads.end(), is_given)) {
      return variable_list(num_outputs());
    }
    if (!inner) {
      return apply_to(static_cast<Statistics&>(*next_edge(kStatistics).function), grads, {});
    }
    if (at::GradMode::is_enabled()) release_inner_after_this_pass();
    const auto* tasks = torch::autograd::get_current_graph_task_exec_info();
    const bool runs_inner = !tasks || tasks->empty() || task_should_compute_output({{kX, kBias + 1}});
    const Onward onward{runs_inner && inner->batch_statistics, task_should_compute_output(kX),
                        inner->exchange};
    variable_list outputs = apply_to(*inner, grads, onward);
    const Tensor dmoments = std::move(outputs[kStatistics]);
    if (runs_inner) {
      reroute_to_shortcut(next_edge(kX).function.get());
      variable_list found = inner->gradients(dmoments, onward.needs_dx);
      std::move(found.begin(), found.begin() + Statistics::kBias + 1, outputs.begin() + kX);
    }
    return outputs;
  }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto* saved : {&gate, &slopes, &winners, &places}) saved->reset_data();
    applied.reset();
    if (inner) inner->release_variables();
  }

 private:
  // Second derivatives reach the moments by several ways, and must meet there for one exchange.
  void release_inner_after_this_pass() {
    if (!inner->num_inputs()) {  // or an earlier pass has failed
      inner->set_next_edges({next_edge(kX), next_edge(kWeight), next_edge(kBias), {}, {}});
      inner->add_input_metadata(inner->moments);
    }
    if (torch::autograd::get_current_graph_task_id() == -1) return;
    torch::autograd::Engine::get_default_engine().queue_callback([this, alive = getptr()] {
      if (!inner) return;
      next_edges()[kStatistics] = {std::move(inner), 0};
      std::fill(next_edges().begin() + kX, next_edges().end(), torch::autograd::Edge());
    });
  }

  variable_list apply_to(Statistics& layer, variable_list& grads, const Onward& onward) {
    auto& pass = layer.pass();
    for (Tensor& gradient : grads) {
      if (gradient.defined() && gradient._is_zerotensor()) gradient.reset();  // it has no memory
    }
    Share share{{},
                std::move(grads[kDy]),
                {pass.weight, pass.bias, layer.eps, activation, slopes.unpack(), applied},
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
    share.collected = collect(layer, share, dy, shortcut_dy, own_gate, onward);
    const Tensor g = share.collected.g.defined() ? share.collected.g : dy;
    dy.reset();

    variable_list outputs(num_outputs());
    outputs[kSlopes] = std::move(share.collected.dslopes);
    if (should_compute_output(kResidual)) outputs[may_take_shortcut() ? kShortcut : kResidual] = g;
    pass.share = std::move(share);
    return outputs;
  }

  Collected collect(Statistics& layer, const Share& share, const Tensor& dy,
                    const Tensor& shortcut_dy, const Tensor& own_gate,
                    const Onward& onward = {}) const {
    const Tensor& x = layer.pass().x;
    return layer.kept.defined() ? Folded(x, layer.channels(), layer.kept)
                                      .collect_gradient_sums(dy, shortcut_dy, own_gate,
                                                             layer.moments, share.settings)
                                : layer.stages(layer.pass(), share)
                                      .collect_gradient_sums(dy, shortcut_dy, own_gate,
                                                             layer.moments, share.settings, onward);
  }

  variable_list apply_plainly(Statistics& layer, const Share& share, Tensor residual) {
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
    torch::autograd::impl::set_gradient_edge(moments, {layer.getptr(), 0});
    variable_list found =
        layer.in_python("_trainops_passes::output_gradients", layer.pass(), dy, moments, residual,
                        ahead, share.settings.slopes, pool, applied);
    variable_list outputs(num_outputs());
    outputs[kStatistics] = found[Statistics::kMoments];
    outputs[kResidual] = found[Statistics::kResidual];
    outputs[kSlopes] = found[Statistics::kSlopes];
    layer.pass().plain_share = std::move(found);
    return outputs;
  }

  bool may_take_shortcut() {
    auto* producer = static_cast<SyncBNBackward*>(next_edge(kShortcut).function.get());
    return producer && post_hooks().empty() && producer->runs_unobserved();
  }
};

// Where a shortcut has a convolution, that sends the second gradient. Its node runs after that of
// the layer behind it, which can still turn it to the second input if the graph is not kept.
inline void reroute_to_shortcut(Node* before) {
  if (!before || !before->num_outputs()) return;
  torch::autograd::Edge& edge = before->next_edges()[0];
  SyncBNBackward* producer = SyncBNBackward::with_shortcut(edge);
  if (producer && !producer->is_shortcut_taken && producer->runs_unobserved() &&
      !torch::autograd::get_current_graph_task_keep_graph()) {
    producer->is_shortcut_taken = true;
    edge.input_nr = SyncBNBackward::kShortcutDy;
  }
}

}  // namespace trainops::batchnorm
