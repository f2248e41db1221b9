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

// A max pool of stride 2, or none if `size` is 0.
struct Pool {
  int64_t size = 0, padding = 0;
  bool ceil_mode = false;
};

// For each window of a pool, the value of x that wins it and where that lies.
struct Winners {
  Tensor values, places;
};

// (sums or dx, dweight, dbias, dresidual). There is a dresidual only where there is a gate.
using GradientSums = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// Work on one input, on its device's current stream. An input with gaps or overlaps is copied, and
// so is any other tensor whose layout differs from the input's.
class Stages {
 public:
  // With a pool, y and dy are pooled, and there is no residual. Backward brings forward's winners.
  explicit Stages(const Tensor& x, const Pool& pool = {}, const Winners& winners = {});
  const Winners& winners() const { return winners_; }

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
  // The values of x that reach y.
  const Tensor& source() const { return pool_.size ? winners_.values : x_; }
  void find_winners(const Tensor& weight);
  Windows windows() const;
  Problem problem_of(const Tensor& dense, std::initializer_list<const void*> others = {}) const;
  Problem windowed(Problem problem) const;
  Workspace* workspace();
  int* blank_receipt(Exchange* exchange) const;

  const c10::cuda::CUDAGuard guard_;
  const cudaStream_t stream_;
  const bool capturing_;
  const Pool pool_;
  const at::MemoryFormat pool_format_;
  const Tensor x_;
  Winners winners_;
  int multiprocessors_;
  Tensor captured_workspace_;
};

}  // namespace trainops::batchnorm
