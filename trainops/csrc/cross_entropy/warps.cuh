// What the cross-entropy kernels share. Each warp works alone, on a row or a part of one, so short
// and long rows both fill the chip and no kernel over the logits needs a barrier.
#pragma once

#include <cuda/std/limits>

#include "../vectors.cuh"
#include "kernels.h"

namespace trainops::cross_entropy {

constexpr int kWarp = 32;
constexpr int kWarpsPerBlock = 4;
constexpr int kThreads = kWarp * kWarpsPerBlock;

inline unsigned blocks_for(int64_t warps) { return divide_up(warps, kWarpsPerBlock); }

// Whether every row of both matrices divides into aligned vectors of n elements.
inline bool has_vectors(const Matrix& a, const Matrix& b, int n) {
  const auto addresses = reinterpret_cast<uintptr_t>(a.data) | reinterpret_cast<uintptr_t>(b.data);
  return a.width % n == 0 && addresses % 16 == 0;
}

__device__ inline int lane_index() { return threadIdx.x % kWarp; }

__device__ inline int64_t warp_index() {
  return int64_t{blockIdx.x} * kWarpsPerBlock + threadIdx.x / kWarp;
}

template <typename W>
__device__ inline W warp_sum(W value) {
  for (int mask = kWarp / 2; mask; mask /= 2) value += __shfl_xor_sync(~0u, value, mask);
  return value;
}

template <typename W>
__device__ inline W warp_max(W value) {
  for (int mask = kWarp / 2; mask; mask /= 2) value = max(value, __shfl_xor_sync(~0u, value, mask));
  return value;
}

template <typename W>
__device__ inline W inverse_norm(W own_squares) {
  return 1 / max(sqrt(warp_sum(own_squares)), W(1e-12));  // as in F.normalize
}

// Two instructions: expf's handling of subnormal results would make the passes compute-bound.
__device__ inline float fast_exp(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504f));
  return result;
}
__device__ inline double fast_exp(double x) { return exp(x); }

// The peak of no classes is finite, so that masked logits of -inf give exp(-inf), never NaN.
template <typename W>
__device__ inline Statistics<W> no_classes() {
  return {cuda::std::numeric_limits<W>::lowest(), 0, 0, 0, 0, 0};
}

template <typename W>
__device__ inline Statistics<W> merge(const Statistics<W>& a, const Statistics<W>& b) {
  const W peak = max(a.peak, b.peak);
  return {peak,
          a.exp_sum * exp(a.peak - peak) + b.exp_sum * exp(b.peak - peak),
          a.target_logit + b.target_logit,
          a.owners + b.owners,
          a.logit_sum + b.logit_sum,
          a.class_mass + b.class_mass};
}

}  // namespace trainops::cross_entropy
