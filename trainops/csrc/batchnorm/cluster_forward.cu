#include "cluster.cuh"

namespace trainops::batchnorm {
namespace cluster {
namespace {

// Without `data.y`, it ends with the moments.
template <typename T, Family kFamily, bool kResidual>
__global__ void __launch_bounds__(kThreads, 1)
    cluster_forward_kernel(const Tiles t, const Layer layer, const TransformData data,
                           const __grid_constant__ Peers peers, const double tag) {
  using Values = Fetched<T, kLanes>;
  constexpr bool kOtherLayer = kResidual && kFamily == Family::kLinear;
  __shared__ Meeting meeting;
  __shared__ ByChannel<Affine<float>, kColumns> affines[1 + kOtherLayer];
  const Place place(t);
  const Path<T> x(data.x, place, t.channels);
  const Held held(t, 0);
  const int channel = place.channel;
  Meeting::announce(t);

  double weight, bias;
  unsigned epoch;
  if (Place::is_worker()) {
    // Four threads sum deviations from the median of three values of theirs, and go on in double.
    // So neither the size of the mean nor an outlier enters the other values' fp32 sums.
    float pivot[kLanes], sum[kLanes] = {}, squares[kLanes] = {};
    walk<8>(
        place.length, [&](int step) { return x.fetch(step); },
        [&](const Values& own) {
          const auto of = [&](int thread) {
            const auto word = [&](unsigned bits) {
              return __shfl_sync(~0u, bits, threadIdx.x % 8 + 8 * thread);
            };
            return Values{{word(own.bits.x), word(own.bits.y), word(own.bits.z), word(own.bits.w)}};
          };
          const Values a = of(0), b = of(1), c = of(2);
#pragma unroll
          for (int lane = 0; lane < kLanes; ++lane) {
            pivot[lane] = fmaxf(fminf(a[lane], b[lane]), fminf(fmaxf(a[lane], b[lane]), c[lane]));
          }
        },
        [&](int step, const Values& values) {
          held[step] = values.bits;
#pragma unroll
          for (int lane = 0; lane < kLanes; ++lane) {
            const float deviation = values[lane] - pivot[lane];
            sum[lane] += deviation;
            squares[lane] = fmaf(deviation, deviation, squares[lane]);
          }
        });
    int count = place.length + __shfl_xor_sync(~0u, place.length, 16);
    count += __shfl_xor_sync(~0u, count, 8);
    const auto pivot_at = [&](int offset) {
      const int first = first_lane();
      return first < 4 ? (first == 0 ? pivot[offset] : pivot[2 + offset])
                       : (first == 4 ? pivot[4 + offset] : pivot[6 + offset]);
    };
    const float2 sums = sum_of_four(sum), squared = sum_of_four(squares);
    const auto powers = [&](double own, double first, double second) {
      const double all = fma(double(count), own, first);
      return double2{all, fma(own, all + first, second)};
    };
    meeting.offer(powers(pivot_at(0), sums.x, squared.x), powers(pivot_at(1), sums.y, squared.y));
  } else if (channel >= 0) {
    epoch = next_epoch(peers, channel);
    const Loaded own_weight(layer.weight, channel), own_bias(layer.bias, channel);
    if constexpr (kOtherLayer) {
      affines[1][Place::within(t)] = affine_of<float>(data.residual, t.channels, channel);
    }
    weight = own_weight.or_else(1), bias = own_bias.or_else(0);
    if (place.part == 0) keep_applied(layer, t.channels, channel, weight, bias);
  }

  const Path<T> residual(data.residual.values, place, t.channels), y(data.y, place, t.channels);
  const Shape<kFamily, float> shape(layer.activation);
  Affine<float> affine[kLanes], other[kLanes];
  Entry moments;
  const double2 powers = meeting.total(t, place);
  if (!Place::is_worker()) {
    if (channel >= 0) {
      const double mean = powers.x / t.rows, m2 = fma(-mean, powers.x, powers.y);
      moments = {double(t.rows), mean, m2 < 0 ? 0 : m2};
      if (peers.size) {
        moments = exchange(peers, Statistic::kMoments, t.channels, channel, epoch, moments,
                           place.part == 0);
      }
      affines[0][Place::within(t)] = Normaliser<float>(moments, weight, bias, layer.eps).affine;
    }
    if (data.y) release_workers();
    if (channel < 0 || place.part != 0) return;
    write_entry(data.moments, t.channels, channel, {moments.count + tag, moments.first, moments.second});
    if (data.y) update_running(data.running, channel, moments);
    if (peers.size) end_exchange(peers, channel, epoch);
    return;
  }
  if (!data.y) return;

  with_curve<kFamily>(layer.activation.curve, [&](auto curve) {
    walk<kResidual ? 4 : 2>(
        place.length,
        [&](int step) {
          return Pair<Values>{Values{held[step]}, kResidual ? residual.fetch(step) : Values{}};
        },
        [&](const auto&) {
          await_keepers();
#pragma unroll
          for (int lane = 0; lane < kLanes; ++lane) {
            affine[lane] = affines[0][Place::within(t) + lane];
            other[lane] = affines[kOtherLayer][Place::within(t) + lane];
          }
        },
        [&](int step, const Pair<Values>& inputs) {
          Vector<T, kLanes> result;
#pragma unroll
          for (int lane = 0; lane < kLanes; ++lane) {
            float z = affine[lane](inputs.first[lane]);
            if constexpr (kOtherLayer) {
              z += other[lane](inputs.second[lane]);
            } else if constexpr (kResidual) {
              z += inputs.second[lane];
            }
            result.lane[lane] = narrow<T>(shape.at(curve, z).value);
          }
          y.put(step, result);
        });
  });
}

// The code may have been built for an older GPU, without clusters.
bool has_clusters() {
  static std::atomic<int> known[64];
  int device, major;
  cudaGetDevice(&device);
  if (!known[device % 64]) {
    cudaFuncAttributes attributes{};
    cudaFuncGetAttributes(&attributes, cluster_forward_kernel<__half, Family::kLinear, false>);
    // Those with fast doubles and 227 KB of shared memory.
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    known[device % 64] = (major == 9 || major == 10) && attributes.ptxVersion >= 90 ? 1 : -1;
  }
  return known[device % 64] > 0;
}

}  // namespace

// The limits are from an H200. Past them, two kernels on all multiprocessors are faster.
Tiles plan(const Problem& p, Pass pass) {
  Tiles best{int(p.outer), int(p.channels)};
  const bool is_16_bits = p.dtype == Dtype::kHalf || p.dtype == Dtype::kBFloat16;
  if (!is_16_bits || !p.aligned || p.mask || p.inner != 1 || p.channels % kLanes != 0 ||
      p.channels > kMailboxChannels || p.outer < 1 || p.outer > 1 << 20 || !has_clusters()) {
    return best;
  }
  const bool is_forward = pass == Pass::kForward;
  // Narrow tiles need smaller clusters, which start sooner. Wide ones read memory faster, which
  // counts for more in backward. So each pass tries its favourite first.
  for (int i = 0; i < 3; ++i) {
    Tiles t = best;
    t.shift = is_forward ? 1 + i : 3 - i;
    const int64_t turns = divide_up(t.rows, kWorkers >> t.shift);
    const int most = std::min(kMostBlocks, p.multiprocessors * kMostPercent / 100 / t.count());
    if (most == 0) continue;
    t.steps = int(divide_up(turns, most));
    t.blocks = int(divide_up(turns, t.steps));
    const int most_steps = is_forward ? 16 : t.shift == 1 ? 8 : 10;
    if (t.steps <= most_steps && (!best.steps || t.steps < best.steps)) best = t;
  }
  return best;
}

}  // namespace cluster

bool forward_fits_cluster(const Problem& problem, const Activation& activation) {
  return !activation.comes_first && cluster::plan(problem, cluster::Pass::kForward).steps > 0;
}

void forward_in_cluster(const Problem& problem, const Layer& layer, const TransformData& data,
                        const Peers& peers, double tag) {
  using namespace cluster;
  const Tiles t = cluster::plan(problem, Pass::kForward);
  cluster::dispatch(problem.dtype, layer.activation, [&](auto element, auto family) {
    using T = decltype(element);
    constexpr Family kFamily = decltype(family)::value;
    const auto kernel = data.residual.values ? cluster_forward_kernel<T, kFamily, true>
                                             : cluster_forward_kernel<T, kFamily, false>;
    launch(kernel, problem, t, 1, layer, data, peers, tag);
  });
}

}  // namespace trainops::batchnorm
