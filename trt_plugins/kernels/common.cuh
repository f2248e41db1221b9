// Shared by the plugins' kernels. They include no CUDA header, so NVRTC alone compiles them.
#pragma once

using Index = long long;
constexpr int kThreads = 256;

struct Half {
  unsigned short bits;

  Half() = default;
  __device__ Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct BFloat {
  unsigned short bits;

  BFloat() = default;
  __device__ BFloat(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else  // Turing has no such instruction. This rounds to the nearest even, as it does.
    const unsigned all = __float_as_uint(value);
    bits = value != value ? 0x7fff : (all + 0x7fff + ((all >> 16) & 1)) >> 16;
#endif
  }
  __device__ operator float() const { return __uint_as_float(unsigned{bits} << 16); }
};

// Merges every thread's value in a fixed order, so equal input gives equal bits.
template <typename T, typename Merge>
__device__ T reduce_block(T value, Merge merge) {
  __shared__ T values[kThreads];
  __syncthreads();  // An earlier call may still be reading.
  values[threadIdx.x] = value;
  for (int half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) {
      values[threadIdx.x] = merge(values[threadIdx.x], values[threadIdx.x + half]);
    }
  }
  __syncthreads();
  return values[0];
}
