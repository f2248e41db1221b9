// The four stages on torch tensors.
#pragma once

#include <tuple>

#include "launcher.h"

namespace trainops::batchnorm {

// A max pool of stride 2, or none if `size` is 0.
struct Pool {
  int64_t size = 0, padding = 0;
  bool ceil_mode = false;
};

// For each window of a pool, the value of x that wins it and where that lies.
struct Winners {
  Tensor values, places;
};

// What follows at once on a gradient's sums, so that their kernel may do it too.
struct Onward {
  bool exchanges = false, needs_dx = false;
  Exchange* exchange = nullptr;
};

// What the kernels before and after a layer do for it: see batchnorm/spatial. Both may be absent.
struct Neighbours {
  Tensor moments;  // rows that cover this rank's x, in place of a pass over it
  Tensor affine;   // is filled in place of y, which then holds x
};

// An input with gaps or overlaps is copied, and so is any other tensor whose layout differs from
// the input's, but for a gradient that is a slice of channels.
class Stages : public Launcher {
 public:
  // With a pool, y and dy are pooled, and there is no residual. Backward brings forward's winners.
  explicit Stages(const Tensor& x, const Pool& pool = {}, const Winners& winners = {});
  // The mask has the shape of x without its channels, or is undefined.
  Stages(const Tensor& x, const Tensor& mask);
  const Winners& winners() const { return winners_; }

  // Rows for `share_moments`.
  Tensor collect_moments(const Activation& activation, const Exchange* exchange);
  // (y, moments). Without `rows`, normalises with the buffers and leaves them as they are.
  std::tuple<Tensor, Tensor> transform(const Addend& addend, Tensor rows, const Settings& settings,
                                       const Buffers& buffers, int* receipt = nullptr,
                                       const Tensor& affine = {});
  // Both, with the exchange between. Without `batch_statistics` there must be no `exchange`.
  std::tuple<Tensor, Tensor> forward(const Addend& addend, const Settings& settings,
                                     const Buffers& buffers, bool batch_statistics,
                                     Exchange* exchange, const Neighbours& neighbours = {});

  // Stores g if there is a gate. `shortcut_dy` is added to dy, and needs a gate.
  Collected collect_gradient_sums(const Tensor& dy, const Tensor& shortcut_dy, const Tensor& gate,
                                  const Tensor& moments, const Settings& settings,
                                  const Onward& onward = {});
  Tensor input_gradient(const Tensor& dy, const Tensor& moments, const Tensor& sums,
                        const Settings& settings, int* receipt = nullptr);
  // From g where that was stored.
  Tensor input_gradient(const Collected& collected, const Tensor& moments, const Tensor& sums, const Settings& settings, int* receipt);

 private:
  Tensor merge_parts(const Tensor& parts, const Exchange* exchange);
  void reduce_moments(const Activation& activation, const Peers& peers, double* row);
  std::tuple<Tensor, Tensor> forward_at_once(const Addend& addend, const Settings& settings,
                                             const Buffers& buffers, Exchange* exchange);
  // The values of x that reach y.
  const Tensor& source() const { return pool_.size ? winners_.values : x_; }
  std::pair<Tensor, Gaps> readable(const Tensor& dy) const;
  void find_winners(const Tensor& weight);
  Windows windows() const;
  Problem problem_of(const Tensor& dense, std::initializer_list<const void*> others = {}) const;
  Problem windowed(Problem problem) const;
  Workspace workspace();

  const Pool pool_;
  const at::MemoryFormat pool_format_;
  const Tensor x_;
  Winners winners_;
  Tensor mask_, captured_partials_;
};

}  // namespace trainops::batchnorm
