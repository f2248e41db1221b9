// The stages, and the two passes made of them, on torch tensors. Absent tensors are undefined.
#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

#include "exchange.h"
#include "stages.h"

namespace trainops::batchnorm {

using at::Tensor;

struct Settings {
  Tensor weight, bias;
  double eps;
  Activation activation;
};

struct Buffers {
  Tensor mean, var, batches;
  std::optional<double> momentum;  // none: a cumulative average
};

struct GradientSums {
  Tensor sums, dweight, dbias;
  Tensor dresidual;  // only with a gate
};

struct Gradients {
  Tensor dx, dweight, dbias, dresidual;
};

// x itself if it has no gaps or overlaps, else a copy in the same order of dimensions.
Tensor dense(const Tensor& x);

// With an exchange, the result has a row for each rank, of which this rank's is filled.
Tensor collect_moments(const Tensor& x, const Exchange* exchange);

// (y, moments). Without `rows`, normalises with the buffers and leaves them as they are.
std::tuple<Tensor, Tensor> transform(const Tensor& x, const Tensor& residual, const Tensor& rows,
                                     const Settings& settings, const Buffers& buffers);

GradientSums collect_gradient_sums(const Tensor& dy, const Tensor& x, const Tensor& gate,
                                   const Tensor& moments, const Settings& settings);

Tensor input_gradient(const Tensor& dy, const Tensor& x, const Tensor& moments, const Tensor& sums,
                      const Settings& settings);

std::tuple<Tensor, Tensor> forward_pass(const Tensor& x, const Tensor& residual,
                                        const Settings& settings, const Buffers& buffers,
                                        bool batch_statistics, Exchange* exchange);

Gradients backward_pass(const Tensor& dy, const Tensor& x, const Tensor& gate,
                        const Tensor& moments, const Settings& settings, bool batch_statistics,
                        bool needs_dx, Exchange* exchange);

}  // namespace trainops::batchnorm
