#include <cassert>

#include "channel.cuh"
#include "reduce.cuh"

namespace trainops::batchnorm {
namespace {

__device__ inline float ratio(float a, float b) { return __fdividef(a, b); }
__device__ inline double ratio(double a, double b) { return a / b; }

// Chan's rule for two (mean, M2, count).
struct MergeMoments {
  template <typename A>
  __device__ Partial<A> operator()(Partial<A> a, Partial<A> b) const {
    const A weight = a.weight + b.weight;
    const A share = a.weight > 0 ? ratio(b.weight, weight) : 1;
    const A delta = b.first - a.first;
    return {a.first + delta * share, a.second + b.second + delta * share * a.weight * delta, weight};
  }
};

template <typename T, int V>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    collect_moments_kernel(const Tiling t, const T* x, Workspace* workspace, double* moments) {
  using A = Wide<T>;
  Walk<V, false> walk(t);
  // A thread sums deviations from its own first value, and means are merged as offsets from the
  // channel's first value. So the size of the mean never enters an fp32 sum.
  __shared__ A origins[kMostTileChannels];
  const int64_t own = walk.own_channel();
  const A origin = own >= 0 && t.count > 0 ? widen(x[own * t.inner]) : 0;
  A pivot[V] = {}, sum[V] = {}, squares[V] = {};
  walk.template run<kLoadsInFlight>(
      [&](int64_t at) { return fetch<T, V>(x, at); }, [] {},
      [&](int64_t, const Fetched<T, V>& values, bool is_first) {
#pragma unroll
        for (int lane = 0; lane < V; ++lane) {
          if (is_first) pivot[lane] = values[lane];
          const A deviation = values[lane] - pivot[lane];
          sum[lane] += deviation;
          squares[lane] += deviation * deviation;
        }
      });

  if (threadIdx.x < kMostTileChannels) origins[threadIdx.x] = origin;
  __syncthreads();
  Pair<A> lanes[V];
  const A per_value = 1 / A(walk.length);
  walk.for_lanes([&](int lane, int channel) {
    const A mean = sum[lane] * per_value, m2 = squares[lane] - sum[lane] * mean;
    lanes[lane] = {pivot[lane] - origins[channel] + mean, m2 < 0 ? 0 : m2};
  });
  reduce<MergeMoments>(walk, lanes, workspace, [&](int64_t channel, Partial<A> total) {
    write_entry(moments, t.channels, channel,
                {double(t.count), double(origin) + total.first, total.second});
  });
}

// The moments of parts [begin, end) together, summed in that order.
template <typename Part>
__device__ Entry merge_in_order(int begin, int end, Part part) {
  if (end - begin == 1) return part(begin);
  Entry total{};
#pragma unroll 8
  for (int i = begin; i < end; ++i) {
    const Entry entry = part(i);
    total.count += entry.count;
    total.first += entry.count * entry.first;
  }
  total.first /= fmax(total.count, 1.0);
#pragma unroll 8
  for (int i = begin; i < end; ++i) {
    const Entry entry = part(i);
    const double delta = entry.first - total.first;
    total.second += entry.second + entry.count * delta * delta;
  }
  return total;
}

__device__ Entry merge_ranks(const double* rows, int begin, int end, int64_t channels,
                             int64_t channel) {
  return merge_in_order(begin, end, [&](int rank) {
    return read_entry(rows + rank * (1 + 2 * channels), channels, channel);
  });
}

constexpr int kMergeChannels = 16, kMergeRuns = 32;

__global__ void __launch_bounds__(kMergeChannels* kMergeRuns)
    merge_moments_kernel(const double* rows, int ranks, int64_t channels, double* moments) {
  __shared__ Entry runs[kMergeRuns][kMergeChannels];
  const int64_t channel = int64_t(blockIdx.x) * kMergeChannels + threadIdx.x;
  const int run = threadIdx.y;
  if (channel < channels) {
    runs[run][threadIdx.x] = merge_ranks(rows, run * ranks / kMergeRuns,
                                         (run + 1) * ranks / kMergeRuns, channels, channel);
  }
  __syncthreads();
  if (channel < channels && run == 0) {
    write_entry(moments, channels, channel,
                merge_in_order(0, kMergeRuns, [&](int i) { return runs[i][threadIdx.x]; }));
  }
}

__device__ void update_running(const Running& running, int64_t channel, Entry moments) {
  // Only the GPU knows the global count, and asking it would stall the host.
  assert(moments.count != 1 &&
         "SyncBN needs more than 1 value per channel over all ranks: use a larger batch or eval()");
  if (moments.count < 2) return;
  if (channel == 0 && running.batches) ++*running.batches;
  if (!running.mean.data || !isfinite(moments.first) || !isfinite(moments.second)) return;
  const double step = running.batches_before ? 1.0 / (*running.batches_before + 1) : running.momentum;
  const double mean = read(running.mean, channel, 0), var = read(running.var, channel, 0);
  write(running.mean, channel, (1 - step) * mean + step * moments.first);
  write(running.var, channel, (1 - step) * var + step * moments.second / (moments.count - 1));
}

template <typename T, int V, bool kSilu, bool kResidual>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    transform_kernel(const Tiling t, const Layer layer, const TransformData data) {
  using A = Wide<T>;
  struct Inputs {
    Fetched<T, V> x, residual;
  };
  __shared__ Affine<A> shared[kMostTileChannels];
  sign(data.receipt);
  Walk<V, true> walk(t);
  const int64_t own = walk.own_channel();
  const A slope = A(layer.activation.slope);
  Affine<A> affine[V];
  Entry moments;
  walk.template run<kLoadsInFlight / (1 + kResidual)>(
      [&](int64_t at) {
        Inputs inputs{fetch<T, V>(data.x, at)};
        if constexpr (kResidual) inputs.residual = fetch<T, V>(data.residual, at);
        return inputs;
      },
      [&] {
        if (own >= 0) {
          moments = data.rows ? merge_ranks(data.rows, 0, data.ranks, t.channels, own)
                              : Entry{1, read(data.running.mean, own, 0),
                                      read(data.running.var, own, 1)};
          shared[threadIdx.x] = Normaliser<A>(moments, layer, own).affine;
        }
        __syncthreads();
        walk.for_lanes([&](int lane, int channel) { affine[lane] = shared[channel]; });
      },
      [&](int64_t at, const Inputs& inputs, bool) {
        Vector<T, V> y;
#pragma unroll
        for (int lane = 0; lane < V; ++lane) {
          A z = fma(inputs.x[lane] - affine[lane].center, affine[lane].scale, affine[lane].shift);
          if constexpr (kResidual) z += inputs.residual[lane];
          y.lane[lane] = narrow<T>(activate<kSilu>(z, slope));
        }
        store(static_cast<T*>(data.y) + at, y);
      });
  // The last split has the least to do.
  if (own >= 0 && walk.split == t.splits - 1) {
    write_entry(data.moments, t.channels, own, moments);
    if (data.rows) update_running(data.running, own, moments);
  }
}

}  // namespace

void collect_moments(const Problem& problem, const void* x, Workspace* workspace, double* moments) {
  const Tiling t = plan(problem, kReduction);
  dispatch(problem.dtype, t.width, [&](auto element, auto width) {
    using T = decltype(element);
    collect_moments_kernel<T, decltype(width)::value><<<t.grid(), kThreads, 0, problem.stream>>>(
        t, static_cast<const T*>(x), workspace, moments);
  });
}

void merge_moments(const double* rows, int ranks, int64_t channels, double* moments,
                   cudaStream_t stream) {
  merge_moments_kernel<<<divide_up(channels, kMergeChannels), dim3(kMergeChannels, kMergeRuns), 0,
                         stream>>>(rows, ranks, channels, moments);
}

void transform(const Problem& problem, const Layer& layer, const TransformData& data) {
  const Tiling t = plan(problem, kElementwise);
  dispatch(problem.dtype, t.width, [&](auto element, auto width) {
    using T = decltype(element);
    constexpr int V = decltype(width)::value;
    const auto kernel = layer.activation.silu
                            ? (data.residual ? transform_kernel<T, V, true, true>
                                             : transform_kernel<T, V, true, false>)
                            : (data.residual ? transform_kernel<T, V, false, true>
                                             : transform_kernel<T, V, false, false>);
    kernel<<<t.grid(), kThreads, 0, problem.stream>>>(t, layer, data);
  });
}

}  // namespace trainops::batchnorm
