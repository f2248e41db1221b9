// The two passes over the logits: one read for the statistics, one read and one write for the
// gradient. Both are bound by memory traffic.
#include <algorithm>

#include "warps.cuh"

namespace trainops::cross_entropy {
namespace {

// 16-byte loads that each thread has in flight.
constexpr int kLoads = 4;
// Allows 64 registers for floats. Left to aim for more blocks, ptxas issues loads two at a time.
template <typename T>
constexpr int kBlocksPerSm = std::is_same_v<T, double> ? 4 : 8;
// The classes that a warp takes in each pass.
constexpr int kStatisticsClasses = 4096;
constexpr int kGradientClasses = 1024;
// The statistics pass takes more once this many warps have work, to leave less to merge.
constexpr int64_t kStatisticsWarps = 65536;

// A warp's part of a row.
struct Part {
  int64_t row;
  int64_t first;  // column
  int width;
  int target;  // counted from `first`; `width` if it lies elsewhere
};

// Rows may start anywhere. Parts break at multiples of kLine elements from the first row's start,
// so that only the two ends of a row are ragged.
constexpr int kLine = 64;

int64_t count_parts(const Shard& shard, int64_t stride, int span) {
  return divide_up(shard.width + (stride % kLine ? kLine - 1 : 0), span);
}

__device__ inline Part part_of(const Shard& shard, int64_t stride, int64_t index, unsigned parts,
                               int span) {
  const int64_t row = index / parts;
  const int64_t start = (index - row * parts) * span - (row * stride & (kLine - 1));
  const int64_t first = min(max(start, int64_t{0}), shard.width);
  const int width = min(start + span, shard.width) - first;
  const int64_t target = shard.target[row] - shard.class_start - first;
  return {row, first, width, target >= 0 && target < width ? int(target) : width};
}

// The logits that a thread holds at once: K runs of N adjacent ones.
template <typename W, int K, int N>
struct Batch {
  static constexpr int kRuns = K, kRunWidth = N;
  int first;
  W x[K][N];

  __device__ int column(int run) const { return first + run * kWarp * N; }
};

template <int K, int N, bool kAligned, typename T>
__device__ inline Batch<Wide<T>, K, N> read(const T* logits, int first) {
  Batch<Wide<T>, K, N> batch = {first};
#pragma unroll
  for (int k = 0; k < K; ++k) {
    const T* run = logits + first + k * kWarp * N;
    Vector<T, N> vector;
    if constexpr (kAligned) vector = load<N>(run);
#pragma unroll
    for (int i = 0; i < N; ++i) batch.x[k][i] = widen(kAligned ? vector.lane[i] : run[i]);
  }
  return batch;
}

// Calls visit(batch) over the columns from `begin` to `end`. Runs start where `aligned` allows
// 16-byte accesses; the few logits before the first and after the last come singly.
template <typename T, typename Visit>
__device__ inline void sweep(const T* logits, const T* aligned, int begin, int end, Visit visit) {
  constexpr int N = kVectorWidth<T>, kStep = kWarp * N;
  const int lane = lane_index();
  const int head = min(end - begin, int(-uintptr_t(aligned + begin) % 16 / sizeof(T)));
  const int tail = end - (end - begin - head) % N;
  int column = begin + head + lane * N;
  if (uintptr_t(logits) % 16 == uintptr_t(aligned) % 16) {
    for (; column + (kLoads - 1) * kStep < tail; column += kLoads * kStep) {
      visit(read<kLoads, N, true>(logits, column));
    }
    for (; column < tail; column += kStep) visit(read<1, N, true>(logits, column));
  } else {
    for (; column < tail; column += kStep) visit(read<1, N, false>(logits, column));
  }
  const int edge = lane < head ? begin + lane : tail + lane - head;
  if (edge < end) visit(read<1, 1, true>(logits, edge));
}

template <typename W>
__device__ inline Statistics<W> warp_merge(const Statistics<W>& own) {
  const W peak = warp_max(own.peak);
  return {peak,
          warp_sum(own.exp_sum * exp(own.peak - peak)),
          warp_sum(own.target_logit),
          warp_sum(own.owners),
          warp_sum(own.logit_sum),
          warp_sum(own.class_mass)};
}

template <typename T, bool kSmoothing, bool kWeighted>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<T>)
    statistics_kernel(Shard shard, int64_t ignore_index, unsigned parts, int span,
                      Statistics<Wide<T>>* out) {
  using W = Wide<T>;
  const int64_t index = warp_index();
  if (index >= shard.rows * parts) return;
  const Part part = part_of(shard, shard.row_stride, index, parts, span);
  const T* logits = static_cast<const T*>(shard.logits) + part.row * shard.row_stride + part.first;
  const W* weight = static_cast<const W*>(shard.class_weight) + shard.class_start + part.first;

  Statistics<W> own = no_classes<W>();
  const auto add = [&](const auto& batch) {
    W peak = own.peak, sum = 0;
    for (const auto& run : batch.x) {
      for (const W x : run) peak = max(peak, x);
    }
#pragma unroll
    for (int k = 0; k < batch.kRuns; ++k) {
#pragma unroll
      for (int i = 0; i < batch.kRunWidth; ++i) {
        sum += fast_exp(batch.x[k][i] - peak);
        if constexpr (kSmoothing) {
          const W mass = kWeighted ? weight[batch.column(k) + i] : W(1);
          own.logit_sum += mass * batch.x[k][i];
          own.class_mass += mass;
        }
      }
    }
    own.exp_sum = own.exp_sum * fast_exp(own.peak - peak) + sum;
    own.peak = peak;
  };
  if (shard.target[part.row] != ignore_index) {
    if (part.target < part.width && lane_index() == 0) {
      own.target_logit = widen(logits[part.target]);
      own.owners = 1;
      if constexpr (kSmoothing) own.class_mass = kWeighted ? weight[part.target] : W(1);
    }
    // The two sides of the target in turn: masking it would cost two instructions for each logit.
#pragma unroll 1
    for (int begin = 0, end = part.target; begin < part.width; begin = end + 1, end = part.width) {
      sweep(logits, logits, begin, end, add);
    }
  }
  own = warp_merge(own);
  if (lane_index() == 0) out[index] = own;
}

template <typename W>
__global__ void __launch_bounds__(kThreads)
    merge_kernel(const Statistics<W>* parts, int64_t rows, int count, const Statistics<W>* previous,
                 Statistics<W>* merged) {
  const int64_t row = warp_index();
  if (row >= rows) return;
  Statistics<W> own = previous && lane_index() == 0 ? previous[row] : no_classes<W>();
  for (int i = lane_index(); i < count; i += kWarp) own = merge(own, parts[row * count + i]);
  own = warp_merge(own);
  if (lane_index() == 0) merged[row] = own;
}

template <typename T, bool kWeighted>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<T>)
    gradient_kernel(Shard shard, Upstream upstream, unsigned parts, T* gradient, int64_t stride) {
  using W = Wide<T>;
  // Backwards, to start with what the statistics pass may have left in L2.
  const int64_t index = shard.rows * parts - 1 - warp_index();
  if (index < 0) return;
  const Part part = part_of(shard, stride, index, parts, kGradientClasses);
  const T* logits = static_cast<const T*>(shard.logits) + part.row * shard.row_stride + part.first;
  const W* weight = static_cast<const W*>(shard.class_weight) + shard.class_start + part.first;
  T* out = gradient + part.row * stride + part.first;

  const Terms<W> terms = static_cast<const Terms<W>*>(upstream.terms)[part.row];
  // A loss scale comes in here, before anything is rounded to T.
  const W factor = static_cast<const W*>(upstream.gradient)[part.row * upstream.stride] /
                   *static_cast<const W*>(upstream.divisor);
  const W softmax_factor = factor * terms.softmax_factor, smoothing = factor * terms.smoothing;
  const bool has_softmax = terms.softmax_factor != 0;  // an ignored row may hold anything

  sweep(logits, out, 0, part.width, [&](const auto& batch) {
    constexpr int N = std::decay_t<decltype(batch)>::kRunWidth;
#pragma unroll
    for (int k = 0; k < batch.kRuns; ++k) {
      Vector<T, N> result;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const W softmax = has_softmax ? fast_exp(batch.x[k][i] - terms.peak) : W(0);
        const W mass = kWeighted ? weight[batch.column(k) + i] : W(1);
        result.lane[i] = narrow<T>(softmax_factor * softmax - smoothing * mass);
      }
      store(out + batch.column(k), result);
    }
  });
  __syncwarp();  // another lane has just written the target's cell
  if (part.target < part.width && lane_index() == 0) {
    out[part.target] = narrow<T>(factor * terms.target_gradient);
  }
}

// Classes in each part of a row, in the statistics pass.
int statistics_span(const Shard& shard) {
  const int64_t even = divide_up(shard.width, divide_up(kStatisticsWarps, shard.rows));
  return std::clamp<int64_t>(divide_up(even, kStatisticsClasses), 1, 64) * kStatisticsClasses;
}

}  // namespace

int64_t statistics_parts(const Shard& shard) {
  return count_parts(shard, shard.row_stride, statistics_span(shard));
}

void row_statistics(const Shard& shard, int64_t ignore_index, bool smoothing, const void* previous,
                    void* parts, void* merged, cudaStream_t stream) {
  const int64_t count = statistics_parts(shard);
  with_type(shard.dtype, [&](auto type) {
    using T = decltype(type);
    using Row = Statistics<Wide<T>>;
    const auto kernel = !smoothing           ? statistics_kernel<T, false, false>
                        : shard.class_weight ? statistics_kernel<T, true, true>
                                             : statistics_kernel<T, true, false>;
    if (count > 0) {
      kernel<<<blocks_for(shard.rows * count), kThreads, 0, stream>>>(
          shard, ignore_index, count, statistics_span(shard), static_cast<Row*>(parts));
    }
    merge_kernel<<<blocks_for(shard.rows), kThreads, 0, stream>>>(
        static_cast<const Row*>(parts), shard.rows, count, static_cast<const Row*>(previous),
        static_cast<Row*>(merged));
  });
}

void logit_gradient(const Shard& shard, const Upstream& upstream, void* gradient,
                    int64_t gradient_stride, cudaStream_t stream) {
  const int64_t parts = count_parts(shard, gradient_stride, kGradientClasses);
  with_type(shard.dtype, [&](auto type) {
    using T = decltype(type);
    const auto kernel = shard.class_weight ? gradient_kernel<T, true> : gradient_kernel<T, false>;
    kernel<<<blocks_for(shard.rows * parts), kThreads, 0, stream>>>(
        shard, upstream, parts, static_cast<T*>(gradient), gradient_stride);
  });
}

}  // namespace trainops::cross_entropy
