// The pieces of a pixel's loss, and their sums in a fixed order.
#pragma once

#include "../vectors.cuh"
#include "kernels.h"

namespace trainops::pixels {

constexpr int kWarp = 32;
constexpr int kWarps = 8;
constexpr int kThreads = kWarp * kWarps;
constexpr unsigned kAllLanes = ~0u;

__device__ inline int64_t read_label(Labels labels, int64_t pixel) {
  return labels.are_bytes ? __ldg(static_cast<const uint8_t*>(labels.data) + pixel)
                          : __ldg(static_cast<const int64_t*>(labels.data) + pixel);
}

__device__ inline bool is_counted(const Problem& problem, int64_t label) {
  return label != problem.ignore_index && uint64_t(label) < uint64_t(problem.classes);
}

// Results below 1e-38 become 0. expf spends more instructions on those than on all others.
__device__ inline float quick_exp(float x) {
  float power = x * 1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}
__device__ inline double quick_exp(double x) { return exp(x); }

// The sum of the class weights, where smoothing needs it. Whole warps call this.
template <typename W>
__device__ inline W class_mass(const Problem& problem) {
  const W* weight = static_cast<const W*>(problem.class_weight);
  if (!weight || problem.label_smoothing == 0) return problem.classes;
  W mass = 0;
#pragma unroll 1
  for (int c = threadIdx.x % kWarp; c < problem.classes; c += kWarp) mass += weight[c];
  for (int lanes = kWarp / 2; lanes; lanes /= 2) mass += __shfl_xor_sync(kAllLanes, mass, lanes);
  return mass;
}

__device__ inline void add(Totals& sum, const Totals& part) {
  sum.loss += part.loss;
  sum.weight += part.weight;
  if (fabs(part.bad_label) > fabs(sum.bad_label)) sum.bad_label = part.bad_label;
}

// Thread 0 gets the sum. A kernel calls this once, with all its threads.
__device__ inline Totals block_sum(Totals sum) {
  __shared__ Totals of_warp[kWarps];
#pragma unroll 1
  for (int lanes = kWarp / 2; lanes; lanes /= 2) {
    const auto other = [&](double value) { return __shfl_xor_sync(kAllLanes, value, lanes); };
    add(sum, {other(sum.loss), other(sum.weight), other(sum.bad_label)});
  }
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kWarps; ++warp) add(sum, of_warp[warp]);
  }
  return sum;
}

inline int blocks_for(int64_t items, int in_a_block) {
  const int64_t blocks = divide_up(items, in_a_block);
  return blocks < 1 ? 1 : blocks > kMostBlocks ? kMostBlocks : blocks;
}

}  // namespace trainops::pixels
