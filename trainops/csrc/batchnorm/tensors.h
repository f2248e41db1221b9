// The stages, and the two passes made of them, on torch tensors. Absent tensors are undefined.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAGuard.h>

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

// (sums or dx, dweight, dbias, dresidual). There is a dresidual only where there is a gate.
using GradientSums = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// Work on one input, on its device's current stream. An input with gaps or overlaps is copied, and
// so is any other tensor whose layout differs from the input's.
class Stages {
 public:
  explicit Stages(const Tensor& x);

  // A row for each rank, of which this rank's is filled.
  Tensor collect_moments(int rank = 0, int ranks = 1);
  // (y, moments). Without `rows`, normalises with the buffers and leaves them as they are.
  std::tuple<Tensor, Tensor> transform(const Tensor& residual, Tensor rows,
                                       const Settings& settings, const Buffers& buffers,
                                       int* receipt = nullptr);
  // `shortcut_dy` is added to dy. It needs a gate.
  GradientSums collect_gradient_sums(const Tensor& dy, const Tensor& shortcut_dy,
                                     const Tensor& gate, const Tensor& moments,
                                     const Settings& settings);
  Tensor input_gradient(const Tensor& dy, const Tensor& moments, const Tensor& sums,
                        const Settings& settings, int* receipt = nullptr);

  // Without `batch_statistics` there must be no `exchange`.
  std::tuple<Tensor, Tensor> forward(const Tensor& residual, const Settings& settings,
                                     const Buffers& buffers, bool batch_statistics,
                                     Exchange* exchange);
  Gradients backward(const Tensor& dy, const Tensor& shortcut_dy, const Tensor& gate,
                     const Tensor& moments, const Settings& settings, bool batch_statistics,
                     bool needs_dx, Exchange* exchange);

 private:
  Problem problem_with(std::initializer_list<const void*> others = {}) const;
  Workspace* workspace();
  int* blank_receipt(Exchange* exchange) const;

  const c10::cuda::CUDAGuard guard_;
  const cudaStream_t stream_;
  const bool capturing_;
  const Tensor x_;
  Problem problem_;
  Tensor captured_workspace_;
};

}  // namespace trainops::batchnorm
