// The autograd node that keeps Python out of backward.
#pragma once

#include <torch/csrc/autograd/graph_task.h>

#include "../node.h"
#include "tensors.h"

namespace trainops::batchnorm {

// A plain node, like those of torch's own ops: torch::autograd::Function costs more host time.
//
// In a chain of residual blocks, y has two gradients: from the next block's first layer and from
// its shortcut. Autograd would add them in a pass of its own. So a node with a gate has a second
// input, to which the next block's node sends the shortcut's gradient, and the kernel adds them.
struct SyncBNBackward : torch::autograd::Node {
  using variable_list = torch::autograd::variable_list;
  enum Input { kDy, kShortcutDy };
  enum Output { kX, kResidual, kWeight, kBias, kShortcut };

  torch::autograd::SavedVariable x, gate, weight, bias, winners, places;
  Tensor moments;
  double eps;
  Activation activation;
  Pool pool;
  bool batch_statistics;
  Exchange* exchange;

  std::string name() const override { return "SyncBNBackward"; }

  // Call once the other edges are set.
  void link_shortcut() {
    const auto producer = next_edge(kResidual).function;
    if (dynamic_cast<SyncBNBackward*>(producer.get()) && producer->num_inputs() > kShortcutDy) {
      add_next_edge({producer, kShortcutDy});
    }
  }

  variable_list apply(variable_list&& grads) override {
    TORCH_CHECK_NOT_IMPLEMENTED(
        !at::GradMode::is_enabled(),
        "SyncBN has no double backward (create_graph=True). Use torch's batch norm in that part "
        "of the model: revert_sync_batchnorm restores it.");
    const std::lock_guard<std::mutex> lock(mutex_);
    const Tensor input = x.unpack();
    const Winners won{winners.unpack(), places.unpack()};
    Tensor dy = std::move(grads[kDy]), shortcut_dy;
    if (grads.size() > kShortcutDy) (dy.defined() ? shortcut_dy : dy) = grads[kShortcutDy];
    // Without a gradient, the other ranks still expect this one.
    if (!dy.defined()) dy = input.new_zeros((pool.size ? won.values : input).sizes());

    auto [dx, dweight, dbias, dresidual] = Stages(input, pool, won).backward(
        dy, shortcut_dy, gate.unpack(getptr()), moments,
        {weight.unpack(), bias.unpack(), eps, activation}, batch_statistics,
        task_should_compute_output(kX), exchange);
    if (!dresidual.defined() && should_compute_output(kResidual)) dresidual = dy;

    variable_list outputs(num_outputs());
    outputs[kX] = std::move(dx);
    outputs[kWeight] = std::move(dweight);
    outputs[kBias] = std::move(dbias);
    outputs[may_take_shortcut() ? kShortcut : kResidual] = std::move(dresidual);
    return outputs;
  }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto* saved : {&x, &gate, &weight, &bias, &winners, &places}) saved->reset_data();
    moments.reset();
  }

 private:
  // Hooks, retain_grad and autograd.grad look at the first input alone, and must find the sum there.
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
