#include "peers.cuh"
#include "reduce.cuh"

namespace trainops::batchnorm {
namespace {

__device__ inline int64_t past(const Gaps& gaps, int64_t at) {
  const unsigned row = (__umulhi(unsigned(at), gaps.multiplier) + unsigned(at)) >> gaps.shift;
  return at + uint64_t(row) * gaps.length;
}

struct MergeSums {
  template <typename A>
  __device__ Partial<A> operator()(Partial<A> a, Partial<A> b) const {
    return {a.first + b.first, a.second + b.second, a.weight + b.weight};
  }
};

// Reads the first kInputs of x, dy, gate and shortcut_dy.
template <typename T, int V, Family kFamily, int kInputs, bool kMasked = false>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    collect_gradient_sums_kernel(const Tiling t, const Layer layer, const GradientSumsData data,
                                 Workspace workspace, const __grid_constant__ Peers peers) {
  using A = Wide<T>;
  constexpr bool kGated = kInputs > 2, kShortcut = kInputs > 3;
  constexpr bool kPrelu =
      kFamily == Family::kPrelu;  // the third sum: its slopes' gradient, or a mask's count
  struct Inputs {
    Fetched<T, V> x, dy, gate, shortcut_dy;
  };
  __shared__ ByChannel<Affine<A>> shared;
  Walk<V, false> walk(t);
  const Shape<kFamily, A> shape(layer.activation);
  Affine<A> affine[V];
  std::conditional_t<kPrelu || kMasked, Partial<A>, Pair<A>> sums[V] = {};
  double inverse_deviation, rounding;
  const unsigned epoch = next_epoch(peers, walk.own_channel());
  walk.template run<(loads_in_flight<kFamily, V>() + 1 - kPrelu) / kInputs>(
      [&](int64_t at) {
        Inputs inputs{fetch<T, V>(data.x, at), fetch<T, V>(data.dy, past(data.gaps, at))};
        if constexpr (kGated) inputs.gate = fetch<T, V>(data.gate, at);
        if constexpr (kShortcut) inputs.shortcut_dy = fetch<T, V>(data.shortcut_dy, at);
        return inputs;
      },
      [&] {
        if (const int64_t own = walk.own_channel(); own >= 0) {
          const Normaliser<A> normaliser(read_entry(data.moments, t.channels, own), layer, own);
          shared[threadIdx.x] = normaliser.affine;
          inverse_deviation = normaliser.inverse_deviation;
          rounding = normaliser.rounding;
        }
        __syncthreads();
        walk.for_lanes([&](int lane, int channel) { affine[lane] = shared[channel]; });
      },
      [&](int64_t at, const Inputs& inputs, bool) {
        Vector<T, V> dresidual;
        const Real<kMasked, V> real(t, at);
        with_curve<kFamily>(layer.activation.curve, [&](auto curve) {
#pragma unroll
          for (int lane = 0; lane < V; ++lane) {
            if (!real[lane]) continue;
            if constexpr (kMasked) sums[lane].weight += 1;
            const A centered = shape.input(curve, inputs.x[lane]) - affine[lane].center;
            A z = fma(centered, affine[lane].scale, affine[lane].shift);
            if constexpr (kGated) z = inputs.gate[lane] + (kFamily == Family::kLinear ? 0 : z);
            A g = inputs.dy[lane];
            // Rounded like autograd's own sum, so that a hook changes no result.
            if constexpr (kShortcut) g = widen(narrow<T>(g + inputs.shortcut_dy[lane]));
            if constexpr (kPrelu) sums[lane].weight += z > 0 ? 0 : g * z;
            if constexpr (kFamily != Family::kFirst) {
              g = through<decltype(curve)::value>(g, shape.at(curve, z, affine[lane]).derivative);
            }
            sums[lane].first += g;
            sums[lane].second += g * centered;
            dresidual.lane[lane] = narrow<T>(g);
          }
        });
        if constexpr (kGated) store(static_cast<T*>(data.dresidual) + at, dresidual);
      });
  reduce<MergeSums>(walk, sums, workspace, [&](int64_t channel, Partial<A> total) {
    const double centered = total.second - rounding * total.first;
    write(data.dweight, channel, centered * inverse_deviation);
    write(data.dbias, channel, total.first);
    if constexpr (kPrelu) write(data.dslopes, channel, total.weight);
    const Entry entry{kMasked ? double(total.weight) : double(data.count), total.first, centered};
    write_entry(data.sums, t.channels, channel,
                exchange_alone(peers, Statistic::kSums, t.channels, channel, epoch, entry));
  });
}

template <typename T, int V, Family kFamily>
auto gradient_sums_kernel_for(const GradientSumsData& data) {
  if constexpr (kFamily != Family::kFirst) {
    if (data.shortcut_dy) return collect_gradient_sums_kernel<T, V, kFamily, 4>;
    if (data.gate) return collect_gradient_sums_kernel<T, V, kFamily, 3>;
  }
  return collect_gradient_sums_kernel<T, V, kFamily, 2>;
}

template <typename T, int V, Family kFamily, bool kMasked = false>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    input_gradient_kernel(const Tiling t, const Layer layer, const InputGradientData data) {
  using A = Wide<T>;
  struct Inputs {
    Fetched<T, V> x, dy;
  };
  __shared__ ByChannel<GradientTerms<A>> shared;
  sign(data.receipt);
  Walk<V, true> walk(t);
  const Shape<kFamily, A> shape(layer.activation);
  GradientTerms<A> terms[V];
  walk.template run<loads_in_flight<kFamily, V>() / 2>(
      [&](int64_t at) {
        return Inputs{fetch<T, V>(data.x, at), fetch<T, V>(data.dy, past(data.gaps, at))};
      },
      [&] {
        if (const int64_t own = walk.own_channel(); own >= 0) {
          shared[threadIdx.x] = gradient_terms<A>(layer, data, t.channels, own);
        }
        __syncthreads();
        walk.for_lanes([&](int lane, int channel) { terms[lane] = shared[channel]; });
      },
      [&](int64_t at, const Inputs& inputs, bool) {
        Vector<T, V> dx;
        const Real<kMasked, V> real(t, at);
        with_curve<kFamily>(layer.activation.curve, [&](auto curve) {
          constexpr Curve kCurve = decltype(curve)::value;
#pragma unroll
          for (int lane = 0; lane < V; ++lane) {
            const GradientTerms<A>& own = terms[lane];
            const A centered = shape.input(curve, inputs.x[lane]) - own.affine.center;
            const A z = fma(centered, own.affine.scale, own.affine.shift);
            A g = inputs.dy[lane];
            if constexpr (kFamily != Family::kFirst) {
              g = through<kCurve>(g, shape.at(curve, z, own.affine).derivative);
            }
            g = own(g, centered);
            if constexpr (kFamily == Family::kFirst) {
              g = through<kCurve>(g, shape.at(curve, inputs.x[lane]).derivative);
            }
            dx.lane[lane] = narrow<T>(real[lane] ? g : 0);
          }
        });
        store(static_cast<T*>(data.dx) + at, dx);
      });
}

}  // namespace

void collect_gradient_sums(const Problem& problem, const Layer& layer, const GradientSumsData& data,
                           Workspace workspace, const Peers& peers) {
  const Tiling t = plan(problem, kReduction);
  dispatch(problem.dtype, t.width, [&](auto element, auto width) {
    using T = decltype(element);
    constexpr int V = decltype(width)::value;
    with_family(layer.activation, [&](auto family) {
      const auto kernel = t.mask ? collect_gradient_sums_kernel<T, V, Family::kLinear, 2, true>
                                 : gradient_sums_kernel_for<T, V, decltype(family)::value>(data);
      kernel<<<t.grid(), kThreads, 0, problem.stream>>>(t, as_applied(layer, t.channels), data,
                                                        workspace, peers);
    });
  });
}

void input_gradient(const Problem& problem, const Layer& layer, const InputGradientData& data) {
  const Tiling t = plan(problem, kElementwise);
  dispatch(problem.dtype, t.width, [&](auto element, auto width) {
    using T = decltype(element);
    constexpr int V = decltype(width)::value;
    with_family(layer.activation, [&](auto family) {
      const auto kernel = t.mask ? input_gradient_kernel<T, V, Family::kLinear, true>
                                 : input_gradient_kernel<T, V, decltype(family)::value>;
      kernel<<<t.grid(), kThreads, 0, problem.stream>>>(t, layer, data);
    });
  });
}

}  // namespace trainops::batchnorm
