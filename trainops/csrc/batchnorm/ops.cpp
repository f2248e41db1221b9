// The ops that Python calls. An activation arrives as (curve, slope, ceiling, comes first, slopes).
#include <torch/library.h>

#include "nodes.h"
#include "squeeze_excite.h"

namespace trainops::batchnorm {
namespace {

using Optional = std::optional<Tensor>;
using Window = at::OptionalIntArrayRef;
using torch::autograd::collect_next_edges;
using torch::autograd::compute_requires_grad;
using torch::autograd::Edge;
using torch::autograd::impl::gradient_edge;

#define TRAINOPS_ACTIVATION                                                     \
  int64_t curve, double slope, std::optional<double> ceiling, bool comes_first, \
      const Optional &slopes
#define TRAINOPS_SETTINGS \
  const Optional &weight, const Optional &bias, double eps, TRAINOPS_ACTIVATION
#define TRAINOPS_SETTINGS_GIVEN                                                                   \
  Settings {                                                                                      \
    unwrap(weight), unwrap(bias), eps, {Curve(curve), slope, ceiling.value_or(NAN), comes_first}, \
        unwrap(slopes)                                                                            \
  }
#define TRAINOPS_SETTINGS_APPLIED with_applied(TRAINOPS_SETTINGS_GIVEN, unwrap(applied))
#define TRAINOPS_BUFFERS \
  const Optional &mean, const Optional &var, const Optional &batches, std::optional<double> momentum
#define TRAINOPS_BUFFERS_GIVEN \
  Buffers { unwrap(mean), unwrap(var), unwrap(batches), momentum }
#define TRAINOPS_ADDEND                                                                  \
  const Optional &residual, const Optional &other_moments, const Optional &other_weight, \
      const Optional &other_bias, double other_eps
#define TRAINOPS_ADDEND_GIVEN                                                                      \
  Addend {                                                                                         \
    unwrap(residual), unwrap(other_moments), {unwrap(other_weight), unwrap(other_bias), other_eps} \
  }

const Tensor& unwrap(const Optional& tensor) {
  static const Tensor absent;
  return tensor ? *tensor : absent;
}

Settings with_applied(Settings settings, const Tensor& applied) {
  settings.applied = applied.defined() ? applied.contiguous() : applied;
  return settings;
}

// With room for what forward applies. `Call.keeps_applied` in batchnorm/paths/_call.py says when.
Settings for_backward(Settings settings, int64_t channels, const Tensor& x) {
  const Activation& a = settings.activation;
  const bool is_affine = settings.weight.defined() || settings.bias.defined();
  if (is_affine && !a.is_identity() && !a.comes_first) {
    settings.applied = allocate({2, channels}, at::kDouble, x);
  }
  return settings;
}

Pool pool_of(Window window) {
  return window ? Pool{window->at(0), window->at(1), window->at(2) != 0} : Pool{};
}

std::vector<Tensor> present(std::initializer_list<Tensor> tensors) {
  std::vector<Tensor> found;
  std::copy_if(tensors.begin(), tensors.end(), std::back_inserter(found),
               [](const Tensor& tensor) { return tensor.defined(); });
  return found;
}

void refuse_forward_mode(std::initializer_list<const Tensor*> inputs) {
  for (const Tensor* input : inputs) {
    TORCH_CHECK_NOT_IMPLEMENTED(!input->defined() || !input->_fw_grad(0).defined(),
                                "SyncBN has no forward-mode derivative. Use torch's batch norm: "
                                "revert_sync_batchnorm restores it.");
  }
}

// Eager calls.

auto statistics_node(const Tensor& moments, const Tensor& x, const Settings& settings,
                     bool batch_statistics, int64_t handle) {
  const auto node = make_node<SyncBNStatisticsBackward>();
  node->x = SavedVariable(x, false);
  node->weight = SavedVariable(settings.weight, false);
  node->bias = SavedVariable(settings.bias, false);
  node->moments = moments;
  node->eps = settings.eps;
  if (settings.activation.comes_first) node->first = settings.activation;
  node->batch_statistics = batch_statistics;
  node->exchange = Exchange::from_handle(handle);
  return node;
}

auto attach_statistics(const Tensor& moments, const Tensor& x, const Settings& settings,
                       bool batch_statistics, int64_t handle, const Tensor& matrix = {},
                       const Tensor& offset = {}) {
  const auto node = statistics_node(moments.tensor_data(), x, settings, batch_statistics, handle);
  node->set_next_edges(collect_next_edges(x, settings.weight, settings.bias, matrix, offset));
  torch::autograd::set_history(moments, node);
  return node;
}

// `edges` are in the order of its outputs. The shortcut's is filled in here.
auto output_node(torch::autograd::edge_list edges, const Tensor& slopes) {
  const auto node = make_node<SyncBNBackward>();
  const Edge& residual = edges[SyncBNBackward::kResidual];
  if (auto* producer = SyncBNBackward::with_shortcut(residual)) {
    edges[SyncBNBackward::kShortcut] = {residual.function, SyncBNBackward::kShortcutDy};
    producer->is_shortcut_taken = true;
  }
  node->set_next_edges(std::move(edges));
  node->slopes = SavedVariable(slopes, false);
  return node;
}

Edge edge_of(const Tensor& tensor) { return tensor.defined() ? gradient_edge(tensor) : Edge(); }

// Another layer's output is never made, but has its node.
Edge edge_of(const Addend& addend) {
  if (!addend.moments.defined()) return edge_of(addend.values);
  if (!addend.moments.requires_grad()) return {};
  const auto node = output_node({edge_of(addend.moments), {}, {}, {}}, {});
  return {node, node->add_input_metadata(addend.values)};
}

// Given x, the node will hold the layer's other one.
auto attach_output(const Tensor& y, const Tensor& moments, const Addend& addend,
                   const Settings& settings, const Tensor& mask = {}, const Tensor& x = {}) {
  const Activation& activation = settings.activation;
  const auto node = output_node(
      {edge_of(moments), edge_of(addend), edge_of(settings.slopes), Edge(), edge_of(x),
       x.defined() ? edge_of(settings.weight) : Edge(),
       x.defined() ? edge_of(settings.bias) : Edge()},
      settings.slopes);
  torch::autograd::set_history(y, node);
  const bool is_gated =
      addend.values.defined() && !activation.is_identity() && !activation.comes_first;
  if (mask.defined() || is_gated) {
    node->gate = mask.defined()                       ? SavedVariable(mask, false)
                 : activation.curve == Curve::kLinear ? SavedVariable(y, true)
                                                      : SavedVariable(addend.values, false);
    node->add_input_metadata(y);  // kShortcutDy
  }
  node->activation = activation;
  node->applied = settings.applied;
  return node;
}

// A whole layer.
Tensor sync_bn(const Tensor& x, const Optional& mask, TRAINOPS_BUFFERS, TRAINOPS_SETTINGS,
               bool batch_statistics, int64_t handle, TRAINOPS_ADDEND, const Optional& own_moments,
               const Optional& affine) {
  Settings settings = TRAINOPS_SETTINGS_GIVEN;
  const Addend addend = TRAINOPS_ADDEND_GIVEN;
  const Tensor& added = addend.values;
  refuse_forward_mode({&x, &added, &settings.weight, &settings.bias, &settings.slopes});
  const bool needs_nodes = compute_requires_grad(x, added, addend.moments, settings.weight,
                                                 settings.bias, settings.slopes);
  if (needs_nodes) settings = for_backward(std::move(settings), x.size(1), x);
  const at::NoGradGuard no_grad;
  const auto [y, moments] = Stages(x, unwrap(mask))
                                .forward(addend, settings, TRAINOPS_BUFFERS_GIVEN, batch_statistics,
                                         Exchange::from_handle(handle),
                                         {unwrap(own_moments), unwrap(affine)});
  if (!needs_nodes) return y;
  // A leaf's gradient may fill a bucket of DDP's, which other ranks send before the exchange.
  const bool has_leaf =
      settings.slopes.defined() || (added.defined() && added.requires_grad() && added.is_leaf());
  const auto statistics = has_leaf
                              ? attach_statistics(moments, x, settings, batch_statistics, handle)
                              : statistics_node(moments, x, settings, batch_statistics, handle);
  statistics->mask = SavedVariable(unwrap(mask), false);
  if (has_leaf) {
    attach_output(y, moments, addend, settings);
  } else {
    attach_output(y, {}, addend, settings, {}, x)->inner = statistics;
  }
  return y;
}

// The first half of a layer, up to its exchange. Returns the moments, and what a folded layer
// keeps.
std::tuple<Tensor, Optional> begin(const Tensor& x, const Optional& convolution_weight,
                                   const Optional& convolution_bias, TRAINOPS_BUFFERS,
                                   TRAINOPS_SETTINGS, int64_t handle) {
  const Settings settings = TRAINOPS_SETTINGS_GIVEN;
  const Tensor &matrix = unwrap(convolution_weight), &offset = unwrap(convolution_bias);
  refuse_forward_mode({&x, &matrix, &offset, &settings.weight, &settings.bias});
  const bool needs_node = compute_requires_grad(x, weight, bias, matrix, offset);
  const at::NoGradGuard no_grad;
  const Buffers buffers = TRAINOPS_BUFFERS_GIVEN;
  Exchange* const exchange = Exchange::from_handle(handle);
  if (!convolution_weight) {
    Stages stages(x);
    const Tensor rows = stages.collect_moments(settings.activation, exchange);
    const Tensor moments = stages.share_moments(rows, buffers, exchange);
    if (needs_node) attach_statistics(moments, x, settings, true, handle);
    return {moments, std::nullopt};
  }
  Folded folded(x, matrix.size(0));
  const Tensor rows = folded.collect_moments(matrix, offset, exchange);
  const Tensor moments = folded.share_moments(rows, buffers, exchange);
  if (needs_node) {
    const auto node = attach_statistics(moments, x, settings, true, handle, matrix, offset);
    node->kept = folded.kept();
    node->convolution_weight = SavedVariable(matrix, false);
    node->convolution_bias = SavedVariable(offset, false);
  }
  return {moments, folded.kept()};
}

// The second half, once for each first. The residual and the slopes get a gradient only if the
// moments do.
Tensor finish(const Tensor& x, const Tensor& moments, const Optional& kept, TRAINOPS_SETTINGS,
              Window window, TRAINOPS_ADDEND) {
  const Settings settings = for_backward(TRAINOPS_SETTINGS_GIVEN, moments.numel() / 2, x);
  const Addend addend = TRAINOPS_ADDEND_GIVEN;
  refuse_forward_mode({&addend.values, &settings.slopes});
  const bool needs_node = compute_requires_grad(moments);
  const at::NoGradGuard no_grad;
  if (kept) {
    const auto [y, mask] =
        Folded(x, moments.numel() / 2, *kept).transform(addend, moments, settings, needs_node);
    if (needs_node) attach_output(y, moments, addend, settings, mask);
    return y;
  }
  Stages stages(x, pool_of(window));
  const Tensor y = std::get<0>(stages.transform(addend, moments, settings, {}));
  if (needs_node) {
    const auto node = attach_output(y, moments, addend, settings);
    node->pool = pool_of(window);
    node->winners = SavedVariable(stages.winners().values, false);
    node->places = SavedVariable(stages.winners().places, false);
  }
  return y;
}

// Whole passes, for the pair of ops. They return those of the tensors that exist.

std::vector<Tensor> forward(const Tensor& x, const Optional& residual,
                            const Optional& convolution_weight, const Optional& convolution_bias,
                            TRAINOPS_SETTINGS, Window window, int64_t handle) {
  const int64_t channels = convolution_weight ? convolution_weight->size(0) : x.size(1);
  const Settings settings = for_backward(TRAINOPS_SETTINGS_GIVEN, channels, x);
  Exchange* const exchange = Exchange::from_handle(handle);
  if (convolution_weight) {
    Folded folded(x, channels);
    const Tensor rows =
        folded.collect_moments(*convolution_weight, unwrap(convolution_bias), exchange);
    const Tensor moments = folded.share_moments(rows, {}, exchange);
    const auto [y, mask] = folded.transform({unwrap(residual)}, moments, settings, true);
    return present({y, moments, folded.kept(), mask, settings.applied});
  }
  Stages stages(x, pool_of(window));
  const auto [y, moments] = stages.forward({unwrap(residual)}, settings, {}, true, exchange);
  return present({y, moments, stages.winners().values, stages.winners().places, settings.applied});
}

std::vector<Tensor> backward(const Tensor& dy, const Tensor& x, const Optional& gate,
                             const Tensor& moments, const Optional& applied, at::TensorList kept,
                             const Optional& convolution_weight, const Optional& convolution_bias,
                             TRAINOPS_SETTINGS, Window window, int64_t handle,
                             bool batch_statistics) {
  const Settings settings = TRAINOPS_SETTINGS_APPLIED;
  Exchange* const exchange = batch_statistics ? Exchange::from_handle(handle) : nullptr;
  ConvolutionGradients gradients;
  Collected c;
  if (convolution_weight) {
    Folded folded(x, convolution_weight->size(0), kept[0]);
    c = folded.collect_gradient_sums(dy, {}, kept.size() > 1 ? kept[1] : Tensor(), moments,
                                     settings);
    folded.share_sums(c, exchange, [&](int* receipt) {
      gradients = folded.gradients(c, moments, settings, *convolution_weight,
                                   unwrap(convolution_bias), true, receipt);
    });
    if (kept.size() == 1) c.g.reset();
  } else {
    Stages stages(x, pool_of(window), window ? Winners{kept[0], kept[1]} : Winners{});
    c = stages.collect_gradient_sums(dy, {}, unwrap(gate), moments, settings,
                                     {batch_statistics, true, exchange});
    stages.share_sums(c, exchange, [&](int* receipt) {
      const Tensor sums = batch_statistics ? c.sums : Tensor();
      gradients.dx = stages.input_gradient(c, moments, sums, settings, receipt);
    });
  }
  return present(
      {gradients.dx, gradients.dweight, gradients.dbias, c.dweight, c.dbias, c.dslopes, c.g});
}

// Single stages, for Python to compose.

Tensor collect_moments_op(const Tensor& x, const Optional& mask) {
  return Stages(x, unwrap(mask)).collect_moments({}, nullptr).squeeze(0);
}

std::tuple<Tensor, Tensor> transform_op(const Tensor& x, const Optional& mask,
                                        const Optional& residual, const Tensor& rows,
                                        TRAINOPS_SETTINGS) {
  return Stages(x, unwrap(mask)).transform({unwrap(residual)}, rows, TRAINOPS_SETTINGS_GIVEN, {});
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> collect_gradient_sums_op(
    const Tensor& dy, const Tensor& x, const Optional& mask, const Optional& gate,
    const Tensor& moments, const Optional& applied, TRAINOPS_SETTINGS) {
  const Collected c =
      Stages(x, unwrap(mask))
          .collect_gradient_sums(dy, {}, unwrap(gate), moments, TRAINOPS_SETTINGS_APPLIED);
  return {c.sums, c.dweight, c.dbias, c.dslopes, c.g};
}

Tensor input_gradient_op(const Tensor& dy, const Tensor& x, const Optional& mask,
                         const Tensor& moments, const Tensor& sums, const Optional& applied,
                         TRAINOPS_SETTINGS) {
  return Stages(x, unwrap(mask)).input_gradient(dy, moments, sums, TRAINOPS_SETTINGS_APPLIED);
}

}  // namespace

TORCH_LIBRARY(_trainops_batchnorm, m) {
  m.def("skip_unused", [](int64_t pass) { pass_with_unused = int(pass); });
  m.def("sync_bn", &sync_bn);
  m.def("begin", &begin);
  m.def("finish", &finish);
  m.def("forward", &forward);
  m.def("backward", &backward);
  m.def("squeeze", &squeeze_excite::squeeze);
  m.def("excite", &squeeze_excite::excite);
  m.def("collect_moments", &collect_moments_op);
  m.def("transform", &transform_op);
  m.def("collect_gradient_sums", &collect_gradient_sums_op);
  m.def("input_gradient", &input_gradient_op);
}

}  // namespace trainops::batchnorm
