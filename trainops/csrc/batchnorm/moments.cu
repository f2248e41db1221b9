#include "peers.cuh"
#include "reduce.cuh"

namespace trainops::batchnorm {
namespace {

// Chan's rule for two (mean, M2, count).
struct MergeMoments {
  template <typename A>
  __device__ Partial<A> operator()(Partial<A> a, Partial<A> b) const {
    const A weight = a.weight + b.weight;
    const A share = a.weight > 0 ? ratio(b.weight, weight) : 1;
    const A delta = b.first - a.first;
    return {a.first + delta * share, a.second + b.second + delta * share * a.weight * delta,
            weight};
  }
};

template <typename T, int V, Family kFamily>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    collect_moments_kernel(const Tiling t, const Activation activation, const T* x,
                           Workspace workspace, const __grid_constant__ Peers peers, double tag,
                           double* moments) {
  using A = Wide<T>;
  Walk<V, false> walk(t);
  // A thread sums deviations from its own first value, and means are merged as offsets from the
  // channel's first value. So the size of the mean never enters an fp32 sum.
  __shared__ ByChannel<A> origins;
  const int64_t own = walk.own_channel();
  const unsigned epoch = next_epoch(peers, own);
  const Shape<kFamily, A> shape(activation);
  A origin = own >= 0 && t.count > 0 ? widen(x[own * t.inner]) : 0;
  with_curve<kFamily>(activation.curve, [&](auto curve) { origin = shape.input(curve, origin); });
  A pivot[V] = {}, sum[V] = {}, squares[V] = {};
  walk.template run<loads_in_flight<kFamily, V>()>(
      [&](int64_t at) { return fetch<T, V>(x, at); }, [] {},
      [&](int64_t, const Fetched<T, V>& values, bool is_first) {
        with_curve<kFamily>(activation.curve, [&](auto curve) {
#pragma unroll
          for (int lane = 0; lane < V; ++lane) {
            const A value = shape.input(curve, values[lane]);
            if (is_first) pivot[lane] = value;
            const A deviation = value - pivot[lane];
            sum[lane] += deviation;
            squares[lane] += deviation * deviation;
          }
        });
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
    const Entry entry{t.count + tag, double(origin) + total.first, total.second};
    write_entry(moments, t.channels, channel,
                exchange_alone(peers, Statistic::kMoments, t.channels, channel, epoch, entry));
  });
}

// The first position that is not padding, or t.count.
__device__ int64_t first_real(const Tiling& t) {
  __shared__ unsigned long long first;
  if (threadIdx.x == 0) first = t.count;
  __syncthreads();
  for (int64_t start = 0; start < t.count; start += kThreads) {
    const int64_t own = start + threadIdx.x;
    const bool is_real = own < t.count && t.mask[own];
    if (is_real) atomicMin(&first, static_cast<unsigned long long>(own));
    if (__syncthreads_or(is_real)) break;
  }
  return first;
}

// As above, but each lane has a count of its own, and padding is no place to measure from.
template <typename T, int V>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    collect_masked_moments_kernel(const Tiling t, const Activation, const T* x, Workspace workspace,
                                  const __grid_constant__ Peers peers, double tag,
                                  double* moments) {
  using A = Wide<T>;
  Walk<V, false> walk(t);
  __shared__ ByChannel<A> origins;
  const int64_t own = walk.own_channel(), first = first_real(t);
  const unsigned epoch = next_epoch(peers, own);
  const int64_t place = first / t.inner * t.pitch + own * t.inner + first % t.inner;
  const A origin = own >= 0 && first < t.count ? widen(x[place]) : 0;
  A pivot[V] = {}, sum[V] = {}, squares[V] = {}, count[V] = {};
  walk.template run<4>([&](int64_t at) { return fetch<T, V>(x, at); }, [] {},
                       [&](int64_t at, const Fetched<T, V>& values, bool) {
                         const Real<true, V> real(t, at);
#pragma unroll
                         for (int lane = 0; lane < V; ++lane) {
                           if (!real[lane]) continue;
                           if (count[lane] == 0) pivot[lane] = values[lane];
                           const A deviation = values[lane] - pivot[lane];
                           sum[lane] += deviation;
                           squares[lane] += deviation * deviation;
                           count[lane] += 1;
                         }
                       });

  if (threadIdx.x < kMostTileChannels) origins[threadIdx.x] = origin;
  __syncthreads();
  Partial<A> lanes[V] = {};
  walk.for_lanes([&](int lane, int channel) {
    if (count[lane] == 0) return;
    const A mean = sum[lane] / count[lane], m2 = squares[lane] - sum[lane] * mean;
    lanes[lane] = {pivot[lane] - origins[channel] + mean, m2 < 0 ? 0 : m2, count[lane]};
  });
  reduce<MergeMoments>(walk, lanes, workspace, [&](int64_t channel, Partial<A> total) {
    const Entry entry{total.weight + tag, double(origin) + total.first, total.second};
    write_entry(moments, t.channels, channel,
                exchange_alone(peers, Statistic::kMoments, t.channels, channel, epoch, entry));
  });
}

constexpr int kMergeChannels = 16, kMergeRuns = 32;

__global__ void __launch_bounds__(kMergeChannels* kMergeRuns)
    merge_moments_kernel(const double* rows, int ranks, int64_t channels, const Running running,
                         const Label label, double* moments, int* receipt, double tag) {
  __shared__ Entry runs[kMergeRuns][kMergeChannels];
  const int64_t channel = int64_t(blockIdx.x) * kMergeChannels + threadIdx.x;
  const int run = threadIdx.y, count = blockDim.y;
  sign(receipt);
  const int begin = run * ranks / count, end = (run + 1) * ranks / count;
  if (channel < channels) runs[run][threadIdx.x] = merge_ranks(rows, begin, end, channels, channel);
  if (channel == 0) check_tags(rows, begin, end, channels, label);
  __syncthreads();
  if (channel < channels && run == 0) {
    const Entry total = merge_in_order(0, count, [&](int i) { return runs[i][threadIdx.x]; });
    write_entry(moments, channels, channel, {total.count + tag, total.first, total.second});
    update_running(running, channel, total);
  }
}

// A thread that takes several channels finds them all in one place of the mailbox.
__global__ void __launch_bounds__(kThreads)
    exchange_kernel(const __grid_constant__ Peers peers, Statistic statistic, const double* own,
                    int64_t channels, const Running running, double* total) {
  for (int64_t channel = blockIdx.x * kThreads + threadIdx.x; channel < channels;
       channel += kMailboxChannels) {
    const unsigned epoch = next_epoch(peers, channel);
    const Entry entry = exchange(peers, statistic, channels, channel, epoch,
                                 read_entry(own, channels, channel), true);
    write_entry(total, channels, channel, entry);
    if (statistic == Statistic::kMoments) update_running(running, channel, entry);
    end_exchange(peers, channel, epoch);
  }
}

}  // namespace

void exchange_row(const Peers& peers, Statistic statistic, const double* own, int64_t channels,
                  const Running& running, double* total, cudaStream_t stream) {
  static_assert(kMailboxChannels / kThreads <= kMostWaiters);
  const unsigned blocks = divide_up(std::min<int64_t>(channels, kMailboxChannels), kThreads);
  exchange_kernel<<<blocks, kThreads, 0, stream>>>(peers, statistic, own, channels, running, total);
}

bool reduction_can_exchange(const Problem& problem) {
  return problem.channels <= kMailboxChannels && plan(problem, kReduction).tiles <= kMostWaiters;
}

void collect_moments(const Problem& problem, const Activation& activation, const void* x,
                     Workspace workspace, const Peers& peers, double tag, double* moments) {
  const Tiling t = plan(problem, kReduction);
  dispatch(problem.dtype, t.width, [&](auto element, auto width) {
    using T = decltype(element);
    constexpr int V = decltype(width)::value;
    const auto kernel = t.mask                   ? collect_masked_moments_kernel<T, V>
                        : activation.comes_first ? collect_moments_kernel<T, V, Family::kFirst>
                                                 : collect_moments_kernel<T, V, Family::kLinear>;
    kernel<<<t.grid(), kThreads, 0, problem.stream>>>(t, activation, static_cast<const T*>(x),
                                                      workspace, peers, tag, moments);
  });
}

void merge_moments(const double* rows, int ranks, int64_t channels, const Running& running,
                   const Label& label, double* moments, int* receipt, cudaStream_t stream,
                   double tag) {
  // Few ranks are merged in one run, as in transform, so that both give the same bits.
  const dim3 block(kMergeChannels, ranks > kMostRanksMergedInline ? kMergeRuns : 1);
  merge_moments_kernel<<<divide_up(channels, kMergeChannels), block, 0, stream>>>(
      rows, ranks, channels, running, label, moments, receipt, tag);
}

}  // namespace trainops::batchnorm
