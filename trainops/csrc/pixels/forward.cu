// A warp takes a run of up to 32 pixels in one row. It resizes the logits under them along z and y
// into shared memory, some classes at a time, and each lane finishes its own pixel along x.
#undef NDEBUG  // the assertion checks the user's labels
#include <algorithm>
#include <cassert>
#include <cstdio>

#include "resize.cuh"
#include "terms.cuh"

namespace trainops::pixels {
namespace {

constexpr int kColumns = kWarp + 1;  // the most coarse logits under a run
constexpr int kSharedCounts = 2048;  // a confusion matrix up to this size is counted in each block

template <typename W>
struct Tile {
  static constexpr int kWidth = kVectorWidth<W>, kClasses = 8 * kWidth;
  alignas(16) W logits[kColumns][kClasses + kWidth];  // padded against bank conflicts
  alignas(16) W weights[kClasses];
};

struct Runs {
  int length;
  Divisor in_a_row, rows, planes;
  int64_t count;
};

// `origin` is the first class of the first column. The classes are padded to whole vectors.
// kRows coarse rows surround the run: 1, 2 along y, or 4 along z and y.
template <int kRows, typename T, typename W>
__device__ void fill(Tile<W>& tile, const T* origin, const Strides& strides, Place<W> z, Place<W> y,
                     int columns, int classes) {
  const int padded = divide_up(classes, Tile<W>::kWidth) * Tile<W>::kWidth;
  const bool classes_first = strides.channel < strides.x;  // lanes follow the memory
  const int inner = classes_first ? padded : columns, reciprocal = 65536u / inner + 1;
  const T* top = origin + z.left * strides.z + y.left * strides.y;
  const int64_t down = (y.right - y.left) * strides.y, back = (z.right - z.left) * strides.z;
  const auto along_z = [&](const T* from) {
    if constexpr (kRows == 4) return between(read_logit(from), read_logit(from + back), z.fraction);
    return read_logit(from);
  };
  constexpr int kAtOnce = kRows == 1 ? 8 : 2;  // loads in flight
  const int entries = columns * padded;
#pragma unroll 1
  for (int first = threadIdx.x % kWarp; first < entries; first += kAtOnce * kWarp) {
    W values[kAtOnce], *slots[kAtOnce];
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      const int entry = min(first + k * kWarp, entries - 1);
      const int slow = entry * reciprocal >> 16, fast = entry - slow * inner;
      const int column = classes_first ? slow : fast, c = classes_first ? fast : slow;
      const T* from = top + min(c, classes - 1) * strides.channel + column * strides.x;
      W value = along_z(from);
      if constexpr (kRows > 1) value = between(value, along_z(from + down), y.fraction);
      values[k] = c < classes ? value : kRuledOut<W>;
      slots[k] = &tile.logits[column][c];
    }
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      if (first + k * kWarp < entries) *slots[k] = values[k];
    }
  }
}

template <typename W>
struct Softmax {
  W peak = cuda::std::numeric_limits<W>::lowest(), exp_sum = 0, weighted_sum = 0;
  int best = 0;

  __device__ void add(const Tile<W>& tile, Place<W> x, int first, int classes, bool smooths,
                      bool predicts) {
    constexpr int kWidth = Tile<W>::kWidth;
#pragma unroll 1
    for (int c = 0; c < classes; c += kWidth) {
      const auto left = load<kWidth>(&tile.logits[x.left][c]);
      const auto right = load<kWidth>(&tile.logits[x.right][c]);
      W logits[kWidth], next = peak;
#pragma unroll
      for (int k = 0; k < kWidth; ++k) {
        logits[k] = between(left.lane[k], right.lane[k], x.fraction);
        next = max(next, logits[k]);
      }
      W sum = 0;
#pragma unroll
      for (int k = 0; k < kWidth; ++k) sum += quick_exp(logits[k] - next);
      exp_sum = fma(exp_sum, quick_exp(peak - next), sum);
      if (predicts && next > peak) {
#pragma unroll
        for (int k = kWidth - 1; k >= 0; --k) best = logits[k] == next ? first + c + k : best;
      }
      peak = next;
      if (smooths) {
        const auto weights = load<kWidth>(&tile.weights[c]);
#pragma unroll
        for (int k = 0; k < kWidth; ++k) weighted_sum += weights.lane[k] * logits[k];
      }
    }
  }
};

template <typename T, typename W = Wide<T>>
__global__ void __launch_bounds__(kThreads, sizeof(W) == 4 ? 4 : 1)
    losses_kernel(Problem p, Axes<W> axes, Runs runs, W* log_sums, W* losses,
                  unsigned long long* confusion, Totals* totals) {
  __shared__ Tile<W> tiles[kWarps];
  __shared__ unsigned counts[kSharedCounts];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  Tile<W>& tile = tiles[warp];
  const bool counts_here = confusion && int64_t{p.classes} * p.classes <= kSharedCounts;
  const int cells = counts_here ? p.classes * p.classes : 0;
#pragma unroll 1
  for (int i = threadIdx.x; i < cells; i += kThreads) counts[i] = 0;
  __syncthreads();

  const W* class_weight = static_cast<const W*>(p.class_weight);
  const bool smooths = p.label_smoothing != 0;
  const W mass = class_mass<W>(p);
  const W hard = 1 - p.label_smoothing, soft = W(p.label_smoothing) / p.classes;
  Totals sum{};
  for (int64_t run = blockIdx.x * kWarps + warp; run < runs.count; run += gridDim.x * kWarps) {
    int64_t rest = run;
    const int start = runs.in_a_row.split(rest) * runs.length;
    const int last = min(start + runs.length, p.fine.x) - 1, column = min(start + lane, last);
    const int64_t pixel = rest * p.fine.x + column, label = read_label(p.labels, pixel);
    const bool is_own = start + lane <= last, counted = is_own && is_counted(p, label);
    if (is_own && !counted && label != p.ignore_index) add(sum, {0, 0, double(label)});

    Softmax<W> softmax;
    W own_logit = 0;
    const unsigned counted_lanes = __ballot_sync(kAllLanes, counted);
    if (counted_lanes) {
      const Place<W> y = axes.y.place(runs.rows.split(rest));
      const Place<W> z = axes.z.place(runs.planes.split(rest));
      Place<W> x = axes.x.place(column);
      const int leftmost = __shfl_sync(kAllLanes, x.left, 0);
      x.left -= leftmost;
      x.right -= leftmost;
      const int columns = __shfl_sync(kAllLanes, x.right, kWarp - 1) + 1;
      const T* origin =
          static_cast<const T*>(p.logits) + rest * p.strides.picture + leftmost * p.strides.x;
      for (int first = 0; first < p.classes; first += Tile<W>::kClasses) {
        const int classes = min(p.classes - first, Tile<W>::kClasses);
        const T* from = origin + first * p.strides.channel;
        if (z.left != z.right) {
          fill<4>(tile, from, p.strides, z, y, columns, classes);
        } else if (y.left != y.right) {
          fill<2>(tile, from, p.strides, z, y, columns, classes);
        } else {
          fill<1>(tile, from, p.strides, z, y, columns, classes);
        }
        if (smooths && lane < Tile<W>::kClasses) {
          tile.weights[lane] = lane >= classes ? 0 : class_weight ? class_weight[first + lane] : 1;
        }
        __syncwarp();
        softmax.add(tile, x, first, classes, smooths, confusion != nullptr);
        if (const int c = int(label) - first; counted && c >= 0 && c < classes) {
          own_logit = between(tile.logits[x.left][c], tile.logits[x.right][c], x.fraction);
        }
        __syncwarp();
      }
    }

    W log_sum = cuda::std::numeric_limits<W>::infinity(), loss = -log_sum;
    if (counted) {
      const W weight = class_weight ? class_weight[label] : W(1), above = log(softmax.exp_sum);
      log_sum = softmax.peak + above;
      loss = hard * weight * (softmax.peak - own_logit + above);
      if (smooths) loss += soft * (mass * log_sum - softmax.weighted_sum);
      sum.loss += loss;
      sum.weight += weight;
      if (confusion) {
        const long long cell = label * p.classes + softmax.best;
        const unsigned alike = __match_any_sync(counted_lanes, cell);
        if (lane == __ffs(alike) - 1) {
          if (counts_here) {
            atomicAdd(&counts[cell], __popc(alike));
          } else {
            atomicAdd(&confusion[cell], __popc(alike));
          }
        }
      }
    }
    if (is_own && log_sums) log_sums[pixel] = log_sum;
    if (is_own && losses) losses[pixel] = loss;
  }
  sum = block_sum(sum);  // whose barrier also ends the counting
  if (threadIdx.x == 0) totals[blockIdx.x] = sum;
#pragma unroll 1
  for (int i = threadIdx.x; i < cells; i += kThreads) {
    if (counts[i]) atomicAdd(&confusion[i], counts[i]);
  }
}

__device__ Totals sum_of(const Totals* parts, int64_t count) {
  Totals sum{};
  for (int64_t i = threadIdx.x; i < count; i += kThreads) add(sum, parts[i]);
  return block_sum(sum);
}

__global__ void totals_kernel(const Totals* parts, int64_t count, Totals* result) {
  const Totals sum = sum_of(parts, count);
  if (threadIdx.x == 0) *result = sum;
}

__global__ void mean_kernel(const Totals* parts, int64_t count, long long classes, bool is_double,
                            void* mean, void* divisor) {
  const Totals sum = sum_of(parts, count);
  if (threadIdx.x != 0) return;
  if (sum.bad_label != 0) {
    printf("trainops: label %.0f is outside [0, %lld). Pass ignore_index=%.0f if it marks pixels "
           "without a class.\n", sum.bad_label, classes, sum.bad_label);
  }
  assert(sum.bad_label == 0 && "trainops: a pixel's label is out of range; stdout names it");
  const double weight = sum.weight == 0 ? 1 : sum.weight;
  const auto write = [&](void* to, double value) {
    if (is_double) {
      *static_cast<double*>(to) = value;
    } else {
      *static_cast<float*>(to) = value;
    }
  };
  write(mean, sum.loss / weight);
  write(divisor, weight);
}

}  // namespace

int pixel_losses(const Problem& p, void* log_sums, void* losses, int64_t* confusion, Totals* totals,
                 cudaStream_t stream) {
  int blocks = 0;
  with_type(p.dtype, [&](auto type) {
    using T = decltype(type);
    using W = Wide<T>;
    const Axes<W> axes(p);
    // Where the logits are finer than the labels, fewer pixels fill the tile's columns.
    const int length = std::min(kWarp, (kColumns - 2) * axes.x.unit.value / axes.x.step.value + 1);
    const int in_a_row = divide_up(p.fine.x, length);
    const Runs runs{length, Divisor(in_a_row), Divisor(p.fine.y), Divisor(p.fine.z),
                    p.pictures * p.fine.z * p.fine.y * in_a_row};
    blocks = blocks_for(runs.count, kWarps);
    losses_kernel<T><<<blocks, kThreads, 0, stream>>>(
        p, axes, runs, static_cast<W*>(log_sums), static_cast<W*>(losses),
        reinterpret_cast<unsigned long long*>(confusion), totals);
  });
  return blocks;
}

void pixel_totals(const Totals* parts, int64_t count, Totals* sum, cudaStream_t stream) {
  totals_kernel<<<1, kThreads, 0, stream>>>(parts, count, sum);
}

void pixel_mean(const Totals* parts, int64_t count, int64_t classes, bool is_double, void* mean,
                void* divisor, cudaStream_t stream) {
  mean_kernel<<<1, kThreads, 0, stream>>>(parts, count, classes, is_double, mean, divisor);
}

}  // namespace trainops::pixels
