// The whole loss as one call and one autograd node. From Python, the host can take longer over a
// step than the GPU does over 500 MB of logits. `_ShardedLoss` in _sharded.py is the same node.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "../node.h"
#include "ops.h"

namespace trainops::cross_entropy {
namespace {

using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

// Through the dispatcher, the stages also serve CPU tensors: the node is tested without a GPU.
template <auto& kKernel, typename... Arguments>
auto stage(const char* name, const Arguments&... arguments) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow(name, "")
                             .typed<std::remove_reference_t<decltype(kKernel)>>();
  const at::AutoDispatchBelowAutograd no_history;
  return op.call(arguments...);
}

Tensor stack_ranks(Tensor statistics, const std::optional<std::string>& group_name) {
  if (!group_name) return statistics.unsqueeze(0);
  const auto group = c10d::resolve_process_group(*group_name);
  const int64_t size = group->getSize(), rows = statistics.size(0), columns = statistics.size(1);
  Tensor joined = statistics.new_empty({size * rows, columns});
  c10d::AllgatherOptions options;
  options.asyncOp = false;  // NCCL then runs on the current stream, and leaves nothing to await
  if (const auto work = group->_allgather_base(joined, statistics, options)) work->wait();
  return joined.view({size, rows, columns});
}

struct ShardedLossBackward : torch::autograd::Node {
  SavedVariable logits, target, class_weight;
  Tensor terms, divisor;
  int64_t class_start;
  bool inplace;

  std::string name() const override { return "ShardedLossBackward"; }

  variable_list apply(variable_list&& upstream) override {
    TORCH_CHECK_NOT_IMPLEMENTED(!at::GradMode::is_enabled(),
                                "sharded_cross_entropy has no double backward (create_graph).");
    const std::lock_guard<std::mutex> lock(mutex_);
    const Tensor input = logits.unpack(), weight = class_weight.unpack();
    if (!upstream[0].defined()) return {Tensor()};
    // Whatever else saved the logits now fails, and does not read gradients for them.
    if (inplace) torch::autograd::impl::bump_version(input);
    Tensor gradient = inplace ? input.detach() : input.new_empty(input.sizes());
    stage<logit_gradient_op>("_trainops_cross_entropy::logit_gradient", gradient, input,
                             target.unpack(), class_start,
                             weight.defined() ? OptionalTensor(weight) : std::nullopt, terms,
                             upstream[0], divisor);
    return {std::move(gradient)};
  }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (SavedVariable* saved : {&logits, &target, &class_weight}) saved->reset_data();
    terms.reset();
    divisor.reset();
  }
};

Tensor sharded_loss(const Tensor& logits, const Tensor& target, const OptionalTensor& class_weight,
                    std::optional<std::string> group_name, int64_t class_start, int64_t num_classes,
                    int64_t ignore_index, double label_smoothing, double z_loss,
                    std::string_view reduction, bool inplace) {
  TORCH_CHECK_NOT_IMPLEMENTED(!logits._fw_grad(0).defined(),
                              "sharded_cross_entropy has no forward-mode derivative.");
  const bool smoothing = label_smoothing > 0;
  const Tensor statistics =
      stage<row_statistics_op>("_trainops_cross_entropy::row_statistics", logits, target,
                               class_start, ignore_index, class_weight, smoothing, std::nullopt);
  auto [loss, terms, divisor] = stage<row_losses_op>(
      "_trainops_cross_entropy::row_losses", stack_ranks(statistics, group_name), target,
      num_classes, ignore_index, class_weight, label_smoothing, z_loss, reduction);
  if (!torch::autograd::compute_requires_grad(logits)) return loss;

  const auto node = make_node<ShardedLossBackward>();
  node->set_next_edges(torch::autograd::collect_next_edges(logits));
  torch::autograd::set_history(loss, node);
  node->logits = SavedVariable(logits, false);
  node->target = SavedVariable(target, false);
  if (smoothing) node->class_weight = SavedVariable(class_weight, false);
  node->terms = terms;
  node->divisor = divisor;
  node->class_start = class_start;
  node->inplace = inplace;
  return loss;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(_trainops_cross_entropy, library) {
  library.def("sharded_loss", &sharded_loss);
}

}  // namespace trainops::cross_entropy
