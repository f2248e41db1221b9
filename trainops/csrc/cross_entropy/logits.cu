// The two passes over the logits: one read for the statistics, one read and one write for the
// gradient. Both are bound by memory traffic.
#include <algorithm>

#include "warps.cuh"

namespace trainops::cross_entropy {
namespace {

// 16-byte loads that each thread has in flight.
constexpr int kLoads = 4;
// The statistics pass splits rows until about this many warps have work.
constexpr int64_t kStatisticsWarps = 65536;
// The fewest classes that a warp takes, in the statistics pass and in the gradient pass.
constexpr int kStatisticsClasses = 4096;
constexpr int kGradientClasses = 1024;

// A warp's part of a row.
struct Part {
  int64_t row;
  int64_t first;  // column
  int width;
  int target;  // counted from `first`; -1 if it lies elsewhere
};

__device__ inline Part part_of(const Shard& shard, int64_t index, unsigned parts, int span) {
  const int64_t row = index / parts, first = (index - row * parts) * span;
  const int width = min(int64_t{span}, shard.width - first);
  const int64_t target = shard.target[row] - shard.class_start - first;
  return {row, first, width, target >= 0 && target < width ? int(target) : -1};
}

// Calls visit(column, vector of logits) over a part: singly up to the first address at which
// `aligned` allows 16-byte accesses, then in vectors, then singly again.
template <typename T, typename Visit>
__device__ inline void sweep(const T* logits, const T* aligned, int width, Visit visit) {
  constexpr int N = kVectorWidth<T>, kStep = kWarp * N;
  const int lane = lane_index();
  const int head = min(width, int(-reinterpret_cast<uintptr_t>(aligned) % 16 / sizeof(T)));
  const int tail = width - (width - head) % N;
  int column = head + lane * N;
  if (reinterpret_cast<uintptr_t>(logits + head) % 16 == 0) {
    for (; column + (kLoads - 1) * kStep < tail; column += kLoads * kStep) {
      uint4 bits[kLoads];  // as integers they stay packed until their turn
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        bits[i] = *reinterpret_cast<const uint4*>(logits + column + i * kStep);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        visit(column + i * kStep, reinterpret_cast<const Vector<T, N>&>(bits[i]));
      }
    }
    for (; column < tail; column += kStep) visit(column, load<N>(logits + column));
  }
  // What is left here are logits whose gradient is aligned differently.
  for (; column < tail; column += kStep) {
    Vector<T, N> vector;
#pragma unroll
    for (int i = 0; i < N; ++i) vector.lane[i] = logits[column + i];
    visit(column, vector);
  }
  const int edge = lane < head ? lane : tail + lane - head;
  if (edge < width) visit(edge, load<1>(logits + edge));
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
__global__ void __launch_bounds__(kThreads)
    statistics_kernel(Shard shard, int64_t ignore_index, unsigned parts, int span,
                      Statistics<Wide<T>>* out) {
  using W = Wide<T>;
  const int64_t index = warp_index();
  if (index >= shard.rows * parts) return;
  const Part part = part_of(shard, index, parts, span);
  const T* logits = static_cast<const T*>(shard.logits) + part.row * shard.row_stride + part.first;
  const W* weight = static_cast<const W*>(shard.class_weight) + shard.class_start + part.first;

  Statistics<W> own = no_classes<W>();
  const int width = shard.target[part.row] == ignore_index ? 0 : part.width;
  sweep(logits, logits, width, [&](int column, const auto& vector) {
    constexpr int N = sizeof(vector) / sizeof(T);
    W x[N];
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = widen(vector.lane[i]);
    const unsigned target = part.target - column;
    if constexpr (kSmoothing) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const W mass = kWeighted ? weight[column + i] : W(1);
        own.logit_sum += i == target ? W(0) : mass * x[i];
        own.class_mass += mass;
      }
    }
    if (target < N) {
      own.target_logit = widen(logits[part.target]);
      own.owners = 1;
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = i == target ? W(-INFINITY) : x[i];
    }
    W peak = own.peak;
#pragma unroll
    for (int i = 0; i < N; ++i) peak = max(peak, x[i]);
    W sum = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) sum += fast_exp(x[i] - peak);
    own.exp_sum = own.exp_sum * fast_exp(own.peak - peak) + sum;
    own.peak = peak;
  });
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
__global__ void __launch_bounds__(kThreads)
    gradient_kernel(Shard shard, Upstream upstream, unsigned parts, T* gradient, int64_t stride) {
  using W = Wide<T>;
  // Backwards, to start with what the statistics pass left in L2.
  const int64_t index = shard.rows * parts - 1 - warp_index();
  if (index < 0) return;
  const Part part = part_of(shard, index, parts, kGradientClasses);
  const T* logits = static_cast<const T*>(shard.logits) + part.row * shard.row_stride + part.first;
  const W* weight = static_cast<const W*>(shard.class_weight) + shard.class_start + part.first;
  T* out = gradient + part.row * stride + part.first;

  const Terms<W> terms = static_cast<const Terms<W>*>(upstream.terms)[part.row];
  // A loss scale comes in here, before anything is rounded to T.
  const W factor = static_cast<const W*>(upstream.gradient)[part.row * upstream.stride] /
                   *static_cast<const W*>(upstream.divisor);
  const W softmax_factor = factor * terms.softmax_factor, smoothing = factor * terms.smoothing;
  const bool has_softmax = terms.softmax_factor != 0;  // an ignored row may hold anything

  sweep(logits, out, part.width, [&](int column, const auto& vector) {
    constexpr int N = sizeof(vector) / sizeof(T);
    Vector<T, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const W softmax = has_softmax ? fast_exp(widen(vector.lane[i]) - terms.peak) : W(0);
      const W mass = kWeighted ? weight[column + i] : W(1);
      result.lane[i] = narrow<T>(softmax_factor * softmax - smoothing * mass);
    }
    store(out + column, result);
    if (unsigned(part.target - column) < N) {
      out[part.target] = narrow<T>(factor * terms.target_gradient);
    }
  });
}

// Classes in each part of a row, in the statistics pass.
int statistics_span(const Shard& shard) {
  const int64_t even = divide_up(shard.width, divide_up(kStatisticsWarps, shard.rows));
  return std::clamp<int64_t>(divide_up(even, kStatisticsClasses), 1, 64) * kStatisticsClasses;
}

}  // namespace

int64_t statistics_parts(const Shard& shard) {
  return divide_up(shard.width, statistics_span(shard));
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
  const int64_t parts = divide_up(shard.width, kGradientClasses);
  with_type(shard.dtype, [&](auto type) {
    using T = decltype(type);
    const auto kernel = shard.class_weight ? gradient_kernel<T, true> : gradient_kernel<T, false>;
    kernel<<<blocks_for(shard.rows * parts), kThreads, 0, stream>>>(
        shard, upstream, parts, static_cast<T*>(gradient), gradient_stride);
  });
}

}  // namespace trainops::cross_entropy
