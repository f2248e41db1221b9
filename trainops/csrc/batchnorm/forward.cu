#include "merge.cuh"
#include "tiling.cuh"

namespace trainops::batchnorm {
namespace {

template <typename T, int V, Family kFamily, bool kResidual, bool kMasked = false>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    transform_kernel(const Tiling t, const Layer layer, const TransformData data) {
  using A = Wide<T>;
  struct Inputs {
    Fetched<T, V> x, residual;
  };
  constexpr bool kOtherLayer = kResidual && kFamily == Family::kLinear;
  __shared__ ByChannel<Affine<A>> shared[1 + kOtherLayer];
  sign(data.receipt);
  Walk<V, true> walk(t);
  const int64_t own = walk.own_channel();
  const Shape<kFamily, A> shape(layer.activation);
  Affine<A> affine[V], other[V];
  Entry moments;
  walk.template run<loads_in_flight<kFamily, V>() / (1 + kResidual)>(
      [&](int64_t at) {
        Inputs inputs{fetch<T, V>(data.x, at)};
        if constexpr (kResidual) inputs.residual = fetch<T, V>(data.residual.values, at);
        return inputs;
      },
      [&] {
        if (own >= 0) {
          moments = data.rows
                        ? merge_ranks(data.rows, 0, data.ranks, t.channels, own)
                        : Entry{1, read(data.running.mean, own, 0), read(data.running.var, own, 1)};
          const Normaliser<A> normaliser(moments, layer, own);
          shared[0][threadIdx.x] = normaliser.affine;
          if constexpr (kOtherLayer) {
            shared[1][threadIdx.x] = affine_of<A>(data.residual, t.channels, own);
          }
          if (walk.split == t.splits - 1) {
            keep_applied(layer, t.channels, own, normaliser.weight, normaliser.bias);
          }
        }
        __syncthreads();
        walk.for_lanes([&](int lane, int channel) {
          affine[lane] = shared[0][channel];
          other[lane] = shared[kOtherLayer][channel];
        });
      },
      [&](int64_t at, const Inputs& inputs, bool) {
        Vector<T, V> y;
        const Real<kMasked, V> real(t, at);
        with_curve<kFamily>(layer.activation.curve, [&](auto curve) {
#pragma unroll
          for (int lane = 0; lane < V; ++lane) {
            A z = affine[lane](shape.input(curve, inputs.x[lane]));
            if constexpr (kOtherLayer) {
              z += other[lane](inputs.residual[lane]);
            } else if constexpr (kResidual) {
              z += inputs.residual[lane];
            }
            if constexpr (kFamily != Family::kFirst) z = shape.at(curve, z, affine[lane]).value;
            y.lane[lane] = narrow<T>(real[lane] ? z : 0);
          }
        });
        store(static_cast<T*>(data.y) + at, y);
      });
  // The last split has the least to do.
  if (own >= 0 && walk.split == t.splits - 1) {
    write_entry(data.moments, t.channels, own, moments);
    if (data.affine) {
      const Affine<A>& terms = shared[0][threadIdx.x];
      data.affine[own] = terms.center;
      data.affine[t.channels + own] = terms.scale;
      data.affine[2 * t.channels + own] = terms.shift;
    }
    if (own == 0) check_tags(data.rows, 0, data.ranks, t.channels, data.label);
    if (data.rows) update_running(data.running, own, moments);
  }
}

}  // namespace

void transform(const Problem& problem, const Layer& layer, const TransformData& data) {
  const Tiling t = plan(problem, kElementwise);
  dispatch(problem.dtype, t.width, [&](auto element, auto width) {
    using T = decltype(element);
    constexpr int V = decltype(width)::value;
    with_family(layer.activation, [&](auto family) {
      constexpr Family kFamily = decltype(family)::value;
      const auto kernel = t.mask ? transform_kernel<T, V, Family::kLinear, false, true>
                          : data.residual.values ? transform_kernel<T, V, kFamily, true>
                                                 : transform_kernel<T, V, kFamily, false>;
      kernel<<<t.grid(), kThreads, 0, problem.stream>>>(t, layer, data);
    });
  });
}

}  // namespace trainops::batchnorm
