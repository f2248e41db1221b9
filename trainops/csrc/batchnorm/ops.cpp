// The ops that Python calls.
#include <torch/library.h>

#include "backward_node.h"

namespace trainops::batchnorm {
namespace {

using Optional = std::optional<Tensor>;
using torch::autograd::SavedVariable;

const Tensor& unwrap(const Optional& tensor) {
  static const Tensor absent;
  return tensor ? *tensor : absent;
}

Settings settings_of(const Optional& weight, const Optional& bias, double eps, bool silu,
                     double slope) {
  return {unwrap(weight), unwrap(bias), eps, {silu, slope}};
}

Tensor sync_bn_op(const Tensor& x, const Optional& residual, const Optional& mean,
                  const Optional& var, const Optional& batches, std::optional<double> momentum,
                  const Optional& weight, const Optional& bias, double eps, bool silu, double slope,
                  bool batch_statistics, int64_t handle, at::OptionalIntArrayRef window) {
  const Settings settings = settings_of(weight, bias, eps, silu, slope);
  const Pool pool = window ? Pool{window->at(0), window->at(1), window->at(2) != 0} : Pool{};
  for (const Tensor* input : {&x, &unwrap(residual), &settings.weight, &settings.bias}) {
    TORCH_CHECK_NOT_IMPLEMENTED(!input->defined() || !input->_fw_grad(0).defined(),
                                "SyncBN has no forward-mode derivative. Use torch's batch norm: "
                                "revert_sync_batchnorm restores it.");
  }
  Tensor y, moments;
  Winners winners;
  {
    const at::NoGradGuard no_grad;
    Stages stages(x, pool);
    std::tie(y, moments) = stages.forward(
        unwrap(residual), settings, {unwrap(mean), unwrap(var), unwrap(batches), momentum},
        batch_statistics, Exchange::from_handle(handle));
    winners = stages.winners();
  }
  if (!torch::autograd::compute_requires_grad(x, residual, weight, bias)) return y;

  const auto node = make_node<SyncBNBackward>();
  node->set_next_edges(torch::autograd::collect_next_edges(x, residual, weight, bias));
  node->link_shortcut();
  torch::autograd::set_history(y, node);
  node->x = SavedVariable(x, false);
  node->weight = SavedVariable(settings.weight, false);
  node->bias = SavedVariable(settings.bias, false);
  if (residual && (silu || slope != 1)) {
    node->gate = silu ? SavedVariable(*residual, false) : SavedVariable(y, true);
    node->add_input_metadata(y);  // kShortcutDy
  }
  node->winners = SavedVariable(winners.values, false);
  node->places = SavedVariable(winners.places, false);
  node->pool = pool;
  node->moments = std::move(moments);
  node->eps = eps;
  node->activation = settings.activation;
  node->batch_statistics = batch_statistics;
  node->exchange = Exchange::from_handle(handle);
  return y;
}

std::tuple<Tensor, Tensor> forward_op(const Tensor& x, const Optional& residual,
                                      const Optional& weight, const Optional& bias, double eps,
                                      bool silu, double slope, int64_t handle) {
  return Stages(x).forward(unwrap(residual), settings_of(weight, bias, eps, silu, slope), {}, true,
                           Exchange::from_handle(handle));
}

std::vector<Tensor> backward_op(const Tensor& dy, const Tensor& x, const Optional& gate,
                                const Tensor& moments, const Optional& weight, const Optional& bias,
                                double eps, bool silu, double slope, int64_t handle,
                                bool batch_statistics) {
  const auto [dx, dweight, dbias, dresidual] = Stages(x).backward(
      dy, {}, unwrap(gate), moments, settings_of(weight, bias, eps, silu, slope), batch_statistics,
      true, batch_statistics ? Exchange::from_handle(handle) : nullptr);
  std::vector<Tensor> present;
  for (const Tensor& gradient : {dx, dweight, dbias, dresidual}) {
    if (gradient.defined()) present.push_back(gradient);
  }
  return present;
}

Tensor collect_moments_op(const Tensor& x) { return Stages(x).collect_moments().squeeze(0); }

std::tuple<Tensor, Tensor> transform_op(const Tensor& x, const Optional& residual,
                                        const Tensor& rows, const Optional& weight,
                                        const Optional& bias, double eps, bool silu, double slope) {
  return Stages(x).transform(unwrap(residual), rows, settings_of(weight, bias, eps, silu, slope),
                             {});
}

GradientSums collect_gradient_sums_op(const Tensor& dy, const Tensor& x, const Optional& gate,
                                      const Tensor& moments, const Optional& weight,
                                      const Optional& bias, double eps, bool silu, double slope) {
  return Stages(x).collect_gradient_sums(dy, {}, unwrap(gate), moments,
                                         settings_of(weight, bias, eps, silu, slope));
}

Tensor input_gradient_op(const Tensor& dy, const Tensor& x, const Tensor& moments,
                         const Tensor& sums, const Optional& weight, const Optional& bias,
                         double eps, bool silu, double slope) {
  return Stages(x).input_gradient(dy, moments, sums, settings_of(weight, bias, eps, silu, slope));
}

}  // namespace

// Python defines these two, since tracing needs them before this library is loaded.
TORCH_LIBRARY_IMPL(_trainops_passes, CUDA, m) {
  m.impl("forward", &forward_op);
  m.impl("backward", &backward_op);
}

TORCH_LIBRARY(_trainops_batchnorm, m) {
  m.def("open_exchange", &Exchange::open);
  m.def("sync_bn", &sync_bn_op);
  m.def("collect_moments", &collect_moments_op);
  m.def("transform", &transform_op);
  m.def("collect_gradient_sums", &collect_gradient_sums_op);
  m.def("input_gradient", &input_gradient_op);
}

}  // namespace trainops::batchnorm
