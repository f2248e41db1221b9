// Wide memory accesses and element conversions, shared by all kernels.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "dtype.h"

namespace trainops {

__host__ __device__ constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls `function` with a value of the type that `dtype` names.
template <typename Function>
void with_type(Dtype dtype, Function function) {
  switch (dtype) {
    case Dtype::kHalf: return function(__half{});
    case Dtype::kBFloat16: return function(__nv_bfloat16{});
    case Dtype::kFloat: return function(float{});
    case Dtype::kDouble: return function(double{});
  }
}

// The type that arithmetic on T runs in.
template <typename T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// torch compiles with the implicit half conversions switched off.
__device__ inline float widen(__half value) { return __half2float(value); }
__device__ inline float widen(__nv_bfloat16 value) { return __bfloat162float(value); }
__device__ inline float widen(float value) { return value; }
__device__ inline double widen(double value) { return value; }

template <typename T>
__device__ inline T narrow(Wide<T> value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    return value;
  }
}

// Elements in one 16-byte access.
template <typename T>
constexpr int kVectorWidth = 16 / sizeof(T);

// N elements that move in one instruction.
template <typename T, int N>
struct alignas(sizeof(T) * N) Vector {
  T lane[N];
};

template <int N, typename T>
__device__ inline Vector<T, N> load(const T* from) {
  return *reinterpret_cast<const Vector<T, N>*>(from);
}

template <int N, typename T>
__device__ inline void store(T* to, const Vector<T, N>& value) {
  if constexpr (sizeof(value) == sizeof(uint4)) {
    // nvcc sometimes splits a plain assignment of halves into four stores, which is 20% slower.
    __stwb(reinterpret_cast<uint4*>(to), reinterpret_cast<const uint4&>(value));
  } else {
    *reinterpret_cast<Vector<T, N>*>(to) = value;
  }
}

}  // namespace trainops
