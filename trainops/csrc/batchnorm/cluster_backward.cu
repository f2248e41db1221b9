#include "cluster.cuh"

namespace trainops::batchnorm {
namespace cluster {
namespace {

// Reads the first kInputs of x, dy, gate and shortcut_dy. Without `dx`, it ends with the sums.
template <typename T, Family kFamily, int kInputs>
__global__ void __launch_bounds__(kThreads, 1)
    cluster_backward_kernel(const Tiles t, const Layer layer, const GradientSumsData data,
                            const __grid_constant__ Peers peers, void* const dx_values) {
  using Values = Fetched<T, kLanes>;
  constexpr bool kGated = kInputs > 2, kShortcut = kInputs > 3;
  struct Inputs {
    Values x, dy, gate, shortcut_dy;
  };
  __shared__ Meeting meeting;
  __shared__ ByChannel<Affine<float>, kColumns> affines;
  __shared__ ByChannel<float3, kColumns> slopes;  // the rest of the gradient's terms
  const Place place(t);
  const Path<T> x(data.x, place, t.channels);
  const Path<T> dy(data.dy, place, t.channels + int64_t(data.gaps.length));
  const Path<T> g(data.dresidual, place, t.channels);
  const Held held_x(t, 0), held_gradient(t, 1);
  const Shape<kFamily, float> shape(layer.activation);
  const int channel = place.channel;
  Meeting::announce(t);

  if (!Place::is_worker()) {
    const int own = max(channel, 0);
    const unsigned epoch = next_epoch(peers, channel);
    const Loaded weight(layer.weight, own);
    const Normaliser<float> normaliser(read_entry(data.moments, t.channels, own),
                                       as_applied(layer, t.channels), own);
    affines[Place::within(t)] = normaliser.affine;
    meet_in_block();
    const double2 total = meeting.total(t, place);
    const Entry local{double(data.count), total.x, total.y - normaliser.rounding * total.x};
    Entry sums = local;
    if (channel >= 0 && peers.size) {
      sums = exchange(peers, Statistic::kSums, t.channels, channel, epoch, local, place.part == 0);
    }
    if (dx_values) {
      const GradientTerms<float> terms = gradient_terms(normaliser, weight.or_else(1), sums);
      slopes[Place::within(t)] = {terms.scale, terms.per_deviation, terms.constant};
      release_workers();
    }
    if (channel < 0 || place.part != 0) return;
    write_entry(data.sums, t.channels, channel, sums);
    write(data.dweight, channel, local.second * normaliser.inverse_deviation);
    write(data.dbias, channel, local.first);
    if (peers.size) end_exchange(peers, channel, epoch);
    return;
  }

  const Path<T> gate(data.gate, place, t.channels), shortcut(data.shortcut_dy, place, t.channels);
  GradientTerms<float> terms[kLanes];
  float plain[kLanes] = {}, weighted[kLanes] = {};
  with_curve<kFamily>(layer.activation.curve, [&](auto curve) {
    walk<kInputs == 2 ? 4 : kFamily == Family::kLinear ? 4 : 2>(
        place.length,
        [&](int step) {
          Inputs inputs{x.fetch(step), dy.fetch(step)};
          if constexpr (kGated) inputs.gate = gate.fetch(step);
          if constexpr (kShortcut) inputs.shortcut_dy = shortcut.fetch(step);
          return inputs;
        },
        [&](const Inputs&) {
          meet_in_block();
#pragma unroll
          for (int lane = 0; lane < kLanes; ++lane) {
            terms[lane].affine = affines[Place::within(t) + lane];
          }
        },
        [&](int step, const Inputs& inputs) {
          Vector<T, kLanes> passed;
#pragma unroll
          for (int lane = 0; lane < kLanes; ++lane) {
            const Affine<float>& affine = terms[lane].affine;
            const float centered = inputs.x[lane] - affine.center;
            float z = fmaf(centered, affine.scale, affine.shift), gradient = inputs.dy[lane];
            if constexpr (kGated) z = inputs.gate[lane] + (kFamily == Family::kLinear ? 0 : z);
            // Rounded like autograd's own sum, so that a hook changes no result.
            if constexpr (kShortcut) gradient = widen(narrow<T>(gradient + inputs.shortcut_dy[lane]));
            gradient = through<decltype(curve)::value>(gradient, shape.at(curve, z).derivative);
            plain[lane] = __fadd_rn(plain[lane], gradient);
            weighted[lane] = fmaf(gradient, centered, weighted[lane]);
            passed.lane[lane] = narrow<T>(gradient);
          }
          if constexpr (kGated) g.put(step, passed);
          held_x[step] = inputs.x.bits;
          held_gradient[step] = kGated ? reinterpret_cast<const uint4&>(passed) : inputs.dy.bits;
        });
  });
  const float2 first = sum_of_four(plain), second = sum_of_four(weighted);
  meeting.offer({first.x, second.x}, {first.y, second.y});
  meeting.total(t, place);
  if (!dx_values) return;

  const Path<T> dx(dx_values, place, t.channels);
  // A gate has taken the gradient through the activation already.
  with_curve<kGated ? Family::kLinear : kFamily>(layer.activation.curve, [&](auto curve) {
    walk<2>(
        place.length,
        [&](int step) { return Pair<Values>{{held_x[step]}, {held_gradient[step]}}; },
        [&](const auto&) {
          await_keepers();
#pragma unroll
          for (int lane = 0; lane < kLanes; ++lane) {
            const float3 rest = slopes[Place::within(t) + lane];
            terms[lane] = {terms[lane].affine, rest.x, rest.y, rest.z};
          }
        },
        [&](int step, const Pair<Values>& inputs) {
          Vector<T, kLanes> result;
#pragma unroll
          for (int lane = 0; lane < kLanes; ++lane) {
            const GradientTerms<float>& own = terms[lane];
            const float centered = inputs.first[lane] - own.affine.center;
            float gradient = inputs.second[lane];
            if constexpr (!kGated) {
              const float z = fmaf(centered, own.affine.scale, own.affine.shift);
              gradient = through<decltype(curve)::value>(gradient, shape.at(curve, z).derivative);
            }
            result.lane[lane] = narrow<T>(own(gradient, centered));
          }
          dx.put(step, result);
        });
  });
}

}  // namespace
}  // namespace cluster

bool backward_fits_cluster(const Problem& problem, const Activation& activation) {
  return runs_in_cluster(activation) && cluster::plan(problem, cluster::Pass::kBackward).steps > 0;
}

void backward_in_cluster(const Problem& problem, const Layer& layer, const GradientSumsData& data,
                         const Peers& peers, void* dx) {
  using namespace cluster;
  const Tiles t = cluster::plan(problem, Pass::kBackward);
  cluster::dispatch(problem.dtype, layer.activation, [&](auto element, auto family) {
    using T = decltype(element);
    constexpr Family kFamily = decltype(family)::value;
    const auto kernel = data.shortcut_dy ? cluster_backward_kernel<T, kFamily, 4>
                        : data.gate      ? cluster_backward_kernel<T, kFamily, 3>
                                         : cluster_backward_kernel<T, kFamily, 2>;
    launch(kernel, problem, t, 2, layer, data, peers, dx);
  });
}

}  // namespace trainops::batchnorm
