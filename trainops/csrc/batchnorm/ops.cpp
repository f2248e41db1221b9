// The ops that Python calls, and the autograd node that keeps Python out of a training step.
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "tensors.h"

namespace trainops::batchnorm {
namespace {

using Optional = std::optional<Tensor>;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

Tensor unwrap(const Optional& tensor) { return tensor.value_or(Tensor()); }

Settings settings_of(const Optional& weight, const Optional& bias, double eps, bool silu,
                     double slope) {
  return {unwrap(weight), unwrap(bias), eps, {silu, slope}};
}

// What a call needs besides its differentiable inputs.
struct Call {
  Buffers buffers;
  double eps;
  Activation activation;
  bool batch_statistics;
  int64_t exchange;
};

struct SyncBN : torch::autograd::Function<SyncBN> {
  static Tensor forward(AutogradContext* ctx, const Tensor& x, const Optional& residual,
                        const Optional& weight, const Optional& bias, const Call& call) {
    const Settings settings{unwrap(weight), unwrap(bias), call.eps, call.activation};
    auto [y, moments] = forward_pass(x, unwrap(residual), settings, call.buffers,
                                     call.batch_statistics, Exchange::from_handle(call.exchange));
    const auto [silu, slope] = call.activation;
    const Tensor gate = !residual ? Tensor() : silu ? *residual : slope != 1 ? y : Tensor();
    ctx->save_for_backward({x, gate, moments, settings.weight, settings.bias});
    // One entry, since each costs a string and a hash.
    ctx->saved_data["call"] = c10::ivalue::Tuple::create(call.eps, silu, slope, call.batch_statistics,
                                                         call.exchange, residual.has_value());
    return y;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        !at::GradMode::is_enabled(),
        "SyncBN has no double backward (create_graph=True). Use torch's batch norm in that part "
        "of the model: revert_sync_batchnorm restores it.");
    const variable_list saved = ctx->get_saved_variables();
    const auto& call = ctx->saved_data["call"].toTupleRef().elements();
    const Settings settings{saved[3], saved[4], call[0].toDouble(),
                            {call[1].toBool(), call[2].toDouble()}};
    Gradients result =
        backward_pass(grads[0], saved[0], saved[1], saved[2], settings, call[3].toBool(),
                      ctx->needs_input_grad(0), Exchange::from_handle(call[4].toInt()));
    if (call[5].toBool() && !result.dresidual.defined()) result.dresidual = grads[0];
    return {result.dx, result.dresidual, result.dweight, result.dbias, Tensor()};
  }
};

Tensor sync_bn_op(const Tensor& x, const Optional& residual, const Optional& mean,
                  const Optional& var, const Optional& batches, std::optional<double> momentum,
                  const Optional& weight, const Optional& bias, double eps, bool silu,
                  double slope, bool batch_statistics, int64_t exchange) {
  const Call call{{unwrap(mean), unwrap(var), unwrap(batches), momentum},
                  eps, {silu, slope}, batch_statistics, exchange};
  return SyncBN::apply(x, residual, weight, bias, call);
}

std::tuple<Tensor, Tensor> forward_op(const Tensor& x, const Optional& residual,
                                      const Optional& weight, const Optional& bias, double eps,
                                      bool silu, double slope, int64_t exchange) {
  return forward_pass(x, unwrap(residual), settings_of(weight, bias, eps, silu, slope), {}, true,
                      Exchange::from_handle(exchange));
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward_op(
    const Tensor& dy, const Tensor& x, const Optional& gate, const Tensor& moments,
    const Optional& weight, const Optional& bias, double eps, bool silu, double slope,
    int64_t exchange) {
  const auto [dx, dweight, dbias, dresidual] =
      backward_pass(dy, x, unwrap(gate), moments, settings_of(weight, bias, eps, silu, slope), true,
                    true, Exchange::from_handle(exchange));
  return {dx, dweight, dbias, dresidual};
}

Tensor collect_moments_op(const Tensor& x) { return collect_moments(x, nullptr).squeeze(0); }

std::tuple<Tensor, Tensor> transform_op(const Tensor& x, const Optional& residual,
                                        const Tensor& rows, const Optional& weight,
                                        const Optional& bias, double eps, bool silu, double slope) {
  return transform(x, unwrap(residual), rows, settings_of(weight, bias, eps, silu, slope), {});
}

std::tuple<Tensor, Tensor, Tensor, Tensor> collect_gradient_sums_op(
    const Tensor& dy, const Tensor& x, const Optional& gate, const Tensor& moments,
    const Optional& weight, const Optional& bias, double eps, bool silu, double slope) {
  const auto [sums, dweight, dbias, dresidual] = collect_gradient_sums(
      dy, x, unwrap(gate), moments, settings_of(weight, bias, eps, silu, slope));
  return {sums, dweight, dbias, dresidual};
}

Tensor input_gradient_op(const Tensor& dy, const Tensor& x, const Tensor& moments,
                         const Tensor& sums, const Optional& weight, const Optional& bias,
                         double eps, bool silu, double slope) {
  return input_gradient(dy, x, moments, sums, settings_of(weight, bias, eps, silu, slope));
}

}  // namespace

TORCH_LIBRARY(_trainops_batchnorm, m) {
  m.def("open_exchange", &Exchange::open);
  m.def("sync_bn", &sync_bn_op);
  m.def("forward", &forward_op);
  m.def("backward", &backward_op);
  m.def("collect_moments", &collect_moments_op);
  m.def("transform", &transform_op);
  m.def("collect_gradient_sums", &collect_gradient_sums_op);
  m.def("input_gradient", &input_gradient_op);
}

}  // namespace trainops::batchnorm
