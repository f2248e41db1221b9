#include "channel.cuh"
#include "pool.cuh"
#include "reduce.cuh"

namespace trainops::batchnorm {
namespace {

struct MergeSums {
  template <typename A>
  __device__ Partial<A> operator()(Partial<A> a, Partial<A> b) const {
    return {a.first + b.first, a.second + b.second};
  }
};

// Reads the first kInputs of x, dy, gate and shortcut_dy.
template <typename T, int V, bool kSilu, int kInputs>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    collect_gradient_sums_kernel(const Tiling t, const Layer layer, const GradientSumsData data,
                                 Workspace* workspace) {
  using A = Wide<T>;
  constexpr bool kGated = kInputs > 2, kShortcut = kInputs > 3;
  struct Inputs {
    Fetched<T, V> x, dy, gate, shortcut_dy;
  };
  __shared__ Affine<A> shared[kMostTileChannels];
  Walk<V, false> walk(t);
  const A slope = A(layer.activation.slope);
  Affine<A> affine[V];
  Pair<A> sums[V] = {};
  double inverse_deviation, rounding;
  walk.template run<(kLoadsInFlight + 1) / kInputs>(
      [&](int64_t at) {
        Inputs inputs{fetch<T, V>(data.x, at), fetch<T, V>(data.dy, at)};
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
#pragma unroll
        for (int lane = 0; lane < V; ++lane) {
          const A centered = inputs.x[lane] - affine[lane].center;
          A z = fma(centered, affine[lane].scale, affine[lane].shift);
          if constexpr (kGated) z = kSilu ? z + inputs.gate[lane] : inputs.gate[lane];
          A dy = inputs.dy[lane];
          // Rounded like autograd's own sum, so that a hook changes no result.
          if constexpr (kShortcut) dy = widen(narrow<T>(dy + inputs.shortcut_dy[lane]));
          const A g = activation_gradient<kSilu>(dy, z, slope);
          sums[lane].first += g;
          sums[lane].second += g * centered;
          dresidual.lane[lane] = narrow<T>(g);
        }
        if constexpr (kGated) store(static_cast<T*>(data.dresidual) + at, dresidual);
      });
  reduce<MergeSums>(walk, sums, workspace, [&](int64_t channel, Partial<A> total) {
    const double centered = total.second - rounding * total.first;
    write_entry(data.sums, t.channels, channel, {double(data.count), total.first, centered});
    write(data.dweight, channel, centered * inverse_deviation);
    write(data.dbias, channel, total.first);
  });
}

template <typename T, int V, bool kSilu>
auto gradient_sums_kernel_for(const GradientSumsData& data) {
  if (data.shortcut_dy) return collect_gradient_sums_kernel<T, V, kSilu, 4>;
  return data.gate ? collect_gradient_sums_kernel<T, V, kSilu, 3>
                   : collect_gradient_sums_kernel<T, V, kSilu, 2>;
}

// dx = g * scale + (x - center) * per_deviation + constant
template <typename A>
struct GradientTerms {
  Affine<A> affine;
  A per_deviation, constant;
};

template <typename A>
__device__ GradientTerms<A> gradient_terms(const Layer& layer, const InputGradientData& data,
                                           int64_t channels, int64_t channel) {
  const Entry sums = data.sums ? read_entry(data.sums, channels, channel) : Entry{};
  const Normaliser<A> n(read_entry(data.moments, channels, channel), layer, channel);
  const double factor = -n.scale / fmax(sums.count, 1.0);
  const double per_deviation = factor * sums.second * n.inverse_deviation * n.inverse_deviation;
  return {n.affine, A(per_deviation), A(factor * sums.first - per_deviation * n.rounding)};
}

template <typename T, int V, bool kSilu, bool kPooled>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    input_gradient_kernel(const Tiling t, const Layer layer, const InputGradientData data) {
  using A = Wide<T>;
  struct Inputs {
    Fetched<T, V> x;
    std::conditional_t<kPooled, PooledGradient<T, V>, Fetched<T, V>> dy;
  };
  __shared__ GradientTerms<A> shared[kMostTileChannels];
  sign(data.receipt);
  Walk<V, true> walk(t);
  const A slope = A(layer.activation.slope);
  GradientTerms<A> terms[V];
  walk.template run<kLoadsInFlight / (kPooled && V > 1 ? 4 : 2)>(
      [&](int64_t at) {
        if constexpr (kPooled) {
          return Inputs{fetch<T, V>(data.x, at), fetch_pooled<T, V>(data, at)};
        } else {
          return Inputs{fetch<T, V>(data.x, at), fetch<T, V>(data.dy, at)};
        }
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
#pragma unroll
        for (int lane = 0; lane < V; ++lane) {
          const Affine<A>& affine = terms[lane].affine;
          const A centered = inputs.x[lane] - affine.center;
          const A z = fma(centered, affine.scale, affine.shift);
          const A g = activation_gradient<kSilu>(inputs.dy[lane], z, slope);
          const A through_moments = fma(centered, terms[lane].per_deviation, terms[lane].constant);
          dx.lane[lane] = narrow<T>(fma(g, affine.scale, through_moments));
        }
        store(static_cast<T*>(data.dx) + at, dx);
      });
}

}  // namespace

void collect_gradient_sums(const Problem& problem, const Layer& layer, const GradientSumsData& data,
                           Workspace* workspace) {
  const Tiling t = plan(problem, kReduction);
  dispatch(problem.dtype, t.width, [&](auto element, auto width) {
    using T = decltype(element);
    constexpr int V = decltype(width)::value;
    const auto kernel = layer.activation.silu ? gradient_sums_kernel_for<T, V, true>(data)
                                              : gradient_sums_kernel_for<T, V, false>(data);
    kernel<<<t.grid(), kThreads, 0, problem.stream>>>(t, layer, data, workspace);
  });
}

void input_gradient(const Problem& problem, const Layer& layer, const InputGradientData& data) {
  const Tiling t = plan(problem, kElementwise);
  dispatch(problem.dtype, t.width, [&](auto element, auto width) {
    using T = decltype(element);
    constexpr int V = decltype(width)::value;
    const auto kernel = data.places             ? input_gradient_kernel<T, V, false, true>
                        : layer.activation.silu ? input_gradient_kernel<T, V, true, false>
                                                : input_gradient_kernel<T, V, false, false>;
    kernel<<<t.grid(), kThreads, 0, problem.stream>>>(t, layer, data);
  });
}

}  // namespace trainops::batchnorm
