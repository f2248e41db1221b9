// The four stages of batch norm as kernel launches on raw pointers.
//
// Statistics travel as a row of 1 + 2 * channels doubles:
//   moments: count, mean per channel, M2 (sum of squared deviations) per channel
//   sums:    count, sum of g per channel, sum of g * (x - mean) per channel
// where g is the gradient at the input of the activation.
#pragma once

#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdint>

#include "../dtype.h"
#include "peers.h"

namespace trainops::batchnorm {

// Every dense tensor is (outer, channels, inner) in memory, whatever its order of dimensions.
struct Problem {
  int64_t outer, channels, inner;
  Dtype dtype;
  bool aligned;  // every tensor starts on a multiple of 16 bytes
  int multiprocessors;
  cudaStream_t stream;
  // (outer, inner), and false at padding; may be null. It needs a linear activation, and no
  // residual or pool.
  const bool* mask = nullptr;
};

// One value a channel, in any floating type. May be absent.
struct PerChannel {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat;
};

// In the order of `CURVES` in batchnorm/stages/_activations.py, which describes them.
enum class Curve { kLinear, kPrelu, kSilu, kHardswish, kGelu, kGeluTanh, kElu, kMish };

struct Activation {
  Curve curve = Curve::kLinear;
  double slope = 1;          // of kLinear below zero, and ELU's alpha
  double ceiling = NAN;      // of kLinear. NaN is none: not even inf compares as above it.
  bool comes_first = false;  // applies to x, before the layer

  bool is_identity() const { return curve == Curve::kLinear && slope == 1 && std::isnan(ceiling); }
};

struct Layer {
  PerChannel weight, bias;
  double eps;
  Activation activation;
  PerChannel slopes;  // of kPrelu
  // The weights and then the biases that forward used; may be null. Backward computes the
  // activation's input again from these, since a write through `.data` may have come between.
  double* applied;
};

struct Running {
  PerChannel mean, var;
  double momentum;
  int64_t* batches;               // incremented; may be null
  const int64_t* batches_before;  // a copy of it; if given, the average is cumulative
};

// Where the blocks of a reduction meet. Tickets must be zero, and are left zero.
constexpr int kTickets = 4096, kPartials = 32768, kPartialBytes = 32;
struct Workspace {
  unsigned* tickets;
  void* partials;
};

// A reduction that is given peers leaves the row of all ranks, and otherwise this rank's.
bool reduction_can_exchange(const Problem& problem);
void collect_moments(const Problem& problem, const Activation& activation, const void* x,
                     Workspace workspace, const Peers& peers, double tag, double* moments);
// For a row that its reduction has not exchanged. Moments also go into `running`.
void exchange_row(const Peers& peers, Statistic statistic, const double* own, int64_t channels,
                  const Running& running, double* total, cudaStream_t stream);

// Beyond this many ranks, merging in a kernel of its own beats merging in every block of transform.
constexpr int kMostRanksMergedInline = 16;
// Also updates `running`, and signs the receipt if there is one. `tag` is added to the count.
void merge_moments(const double* rows, int ranks, int64_t channels, const Running& running,
                   const Label& label, double* moments, int* receipt, cudaStream_t stream,
                   double tag = 0);

// What is added to the normalised x. With `moments`, it is another layer's input, to be normalised
// on the way; that needs a linear activation.
struct Residual {
  const void* values;  // may be null
  const double* moments;
  Layer layer;
};

struct TransformData {
  const void* x;
  Residual residual;
  const double* rows;  // every rank's moments; if null, `running` is used and not updated
  int ranks;
  Running running;
  void* y;
  double* moments;  // receives the moments that were used
  int* receipt;     // if given, set to 1, to tell the host that the exchange is over
  Label label;
  float* affine;  // if given, receives a row each of `Affine`'s centres, scales and shifts
};
void transform(const Problem& problem, const Layer& layer, const TransformData& data);

// A max pool of stride 2 after the activation. x has fewer than 2^31 elements, and is laid out as
// (images, height, width, pixel): `pixel` is the channels if they come last, and else 1.
struct Windows {
  int size, padding;
  int height, width, pixel;
  int rows, columns;  // of windows
};

// The layer is monotonic in x, so each window's winner is known before the statistics are. The
// other stages then run on the winners alone, but for the input gradient.
struct WinnersData {
  const void* x;
  PerChannel weight;
  void* values;
  uint8_t* places;
};
void find_winners(const Problem& problem, const Windows& windows, const WinnersData& data);

// A gradient that is a slice of a concatenation's has `length` other elements after each outer row.
// It has fewer than 2^31 of its own, so an offset's row is found without a division.
struct Gaps {
  unsigned length = 0, multiplier = 0, shift = 0;

  Gaps() = default;
  Gaps(uint64_t row, unsigned gap) : length(gap) {
    while (uint64_t(1) << shift < row) ++shift;
    multiplier = (((uint64_t(1) << shift) - row) << 32) / row + 1;
  }
};

struct GradientSumsData {
  const void* dy;
  Gaps gaps;
  const void* x;
  const double* moments;
  // With a residual, x does not determine the activation's derivative. `gate` is then y for a
  // linear one and else the residual, and g is written to `dresidual`. Both are null otherwise.
  const void* gate;
  void* dresidual;
  const void* shortcut_dy;  // added to dy; may be given only with a gate
  int64_t count;            // values in a channel of the layer's input
  double* sums;
  PerChannel dweight, dbias, dslopes;
};
void collect_gradient_sums(const Problem& problem, const Layer& layer, const GradientSumsData& data,
                           Workspace workspace, const Peers& peers);

struct InputGradientData {
  const void* dy;
  Gaps gaps;
  const void* x;
  const double* moments;
  const double* sums;  // over all ranks; null if the moments did not come from x
  void* dx;
  int* receipt;
};
void input_gradient(const Problem& problem, const Layer& layer, const InputGradientData& data);
// dy and `places` have one value for each of the windows, and no gaps.
void pooled_input_gradient(const Problem& problem, const Layer& layer,
                           const InputGradientData& data, const Windows& windows,
                           const uint8_t* places);

// Both stages of a pass in one kernel: see cluster.cuh. Without y or dx it runs only the first. That
// serves every tensor that fits, so that no result depends on the way of the exchange.
inline bool runs_in_cluster(const Activation& activation) {
  return !activation.comes_first && activation.curve != Curve::kPrelu;
}
bool forward_fits_cluster(const Problem& problem, const Activation& activation);
void forward_in_cluster(const Problem& problem, const Layer& layer, const TransformData& data,
                        const Peers& peers, double tag);
bool backward_fits_cluster(const Problem& problem, const Activation& activation);
void backward_in_cluster(const Problem& problem, const Layer& layer, const GradientSumsData& data,
                         const Peers& peers, void* dx);

}  // namespace trainops::batchnorm
