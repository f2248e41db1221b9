// From the statistics of all shards to the loss. Every rank adds the same numbers in the same
// order, and so gets the same bits.
#undef NDEBUG  // the assertions check the user's labels
#include <cassert>

#include "warps.cuh"

namespace trainops::cross_entropy {
namespace {

constexpr int kReduceThreads = kWarp * kWarp;

template <typename W>
__global__ void __launch_bounds__(kThreads)
    losses_kernel(Objective objective, W* losses, W* weights, Terms<W>* terms) {
  const int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (row >= objective.rows) return;
  const int64_t label = objective.target[row];
  if (label == objective.ignore_index) {
    losses[row] = weights[row] = 0;
    terms[row] = {};
    return;
  }
  const auto* shards = static_cast<const Statistics<W>*>(objective.statistics) + row;
  Statistics<W> all = shards[0];
  for (int64_t i = 1; i < objective.shards; ++i) all = merge(all, shards[i * objective.rows]);
  assert(label >= 0 && label < objective.num_classes &&
         "trainops: a label is outside [0, num_classes) and is not ignore_index");
  assert(all.owners == 1 &&
         "trainops: a label belongs to no shard or to several. Give every rank the same target, "
         "and let the shards cover each class once");

  const W* class_weight = static_cast<const W*>(objective.class_weight);
  const W weight = class_weight ? class_weight[label] : W(1);
  const W logit = all.target_logit, peak = max(all.peak, logit);
  const W others = all.exp_sum * exp(all.peak - peak), own = exp(logit - peak);
  const W total = others + own;
  const W log_total = logit == peak ? log1p(others) : log(total);
  const W log_sum_exp = peak + log_total;

  const W hard = W(1 - objective.label_smoothing) * weight;
  W loss = hard * (peak - logit + log_total), smoothing = 0, soft = 0;
  if (objective.label_smoothing != 0) {
    // With sampled classes the mass is their number, and less than num_classes.
    const W classes = class_weight ? W(objective.num_classes) : all.class_mass;
    smoothing = W(objective.label_smoothing) / classes;
    loss += smoothing * (all.class_mass * log_sum_exp - all.logit_sum - weight * logit);
    soft += smoothing * all.class_mass;
  }
  if (objective.z_loss != 0) {
    loss += W(objective.z_loss) * weight * log_sum_exp * log_sum_exp;
    soft += W(2 * objective.z_loss) * weight * log_sum_exp;
  }
  losses[row] = loss;
  weights[row] = weight;
  terms[row] = {peak, (hard + soft) / total, smoothing,
                (soft * own - hard * others) / total - smoothing * weight};
}

template <typename W>
__global__ void __launch_bounds__(kReduceThreads)
    reduce_kernel(const W* losses, const W* weights, int64_t rows, bool mean, W* total,
                  W* divisor) {
  __shared__ double2 of_warp[kWarp];
  double loss = 0, weight = 0;
#pragma unroll 8
  for (int64_t row = threadIdx.x; row < rows; row += kReduceThreads) {
    loss += losses[row];
    weight += weights[row];
  }
  const double2 sums = {warp_sum(loss), warp_sum(weight)};
  if (lane_index() == 0) of_warp[threadIdx.x / kWarp] = sums;
  __syncthreads();
  loss = warp_sum(of_warp[lane_index()].x);
  weight = warp_sum(of_warp[lane_index()].y);
  if (threadIdx.x == 0) {
    if (!mean || weight == 0) weight = 1;
    *total = loss / weight;
    *divisor = weight;
  }
}

}  // namespace

void row_losses(const Objective& objective, void* losses, void* weights, void* terms, void* total,
                void* divisor, cudaStream_t stream) {
  const auto launch = [&](auto type) {
    using W = decltype(type);
    const auto wide = [](void* pointer) { return static_cast<W*>(pointer); };
    if (objective.rows > 0) {
      losses_kernel<<<divide_up(objective.rows, kThreads), kThreads, 0, stream>>>(
          objective, wide(losses), wide(weights), static_cast<Terms<W>*>(terms));
    }
    reduce_kernel<<<1, kReduceThreads, 0, stream>>>(wide(losses), wide(weights), objective.rows,
                                                    objective.mean, wide(total), wide(divisor));
  };
  objective.is_double ? launch(double{}) : launch(float{});
}

}  // namespace trainops::cross_entropy
