// Tensor-core products and asynchronous copies, from Ampere on. Older GPUs never launch these.
#pragma once

#include "../vectors.cuh"

namespace trainops::batchnorm {

#if __CUDA_ARCH__ >= 800
#define TRAINOPS_PTX(...) asm volatile(__VA_ARGS__)
#else
#define TRAINOPS_PTX(...) __trap()
#endif

constexpr int kChunk = 8;  // halves in 16 bytes

__device__ inline uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Without `is_inside` it writes zeros, and does not read.
__device__ inline void copy_chunk(void* to, const void* from, bool is_inside) {
  TRAINOPS_PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(is_inside ? 16 : 0) : "memory");
}

__device__ inline void copy_word(void* to, const void* from, bool is_inside) {
  TRAINOPS_PTX("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(is_inside ? 4 : 0) : "memory");
}

__device__ inline void commit_copies() { TRAINOPS_PTX("cp.async.commit_group;" :: : "memory"); }

template <int kStillInFlight>
__device__ inline void await_copies() {
  TRAINOPS_PTX("cp.async.wait_group %0;" ::"n"(kStillInFlight) : "memory");
}

// The byte at which a chunk of a tile lies. Eight rows of one chunk fall into different banks.
template <int kChunksInRow>
__device__ inline int swizzled(int row, int chunk) {
  const int twist = kChunksInRow >= 8 ? row % 8 : row / 2 % 4;
  return (row * kChunksInRow + (chunk ^ twist)) * 16;
}

// Four matrices of 8 x 8. Lanes 8 i to 8 i + 7 give the rows of matrix i.
template <bool kTransposed>
__device__ inline void load_matrices(uint32_t (&to)[4], const void* row) {
  if constexpr (kTransposed) {
    TRAINOPS_PTX(
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]),
        "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
  } else {
    TRAINOPS_PTX("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]),
                 "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
  }
}

// c (16 x 8) += a (16 x 16) b (16 x 8). A lane holds c at rows lane / 4 and 8 more, in columns
// 2 (lane % 4) and the next.
template <typename T>
__device__ inline void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
#define TRAINOPS_MMA(TYPE)                                                                      \
  TRAINOPS_PTX(                                                                                 \
      "mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                                    \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(c[0]),      \
      "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), \
      "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    TRAINOPS_MMA("f16");
  } else {
    TRAINOPS_MMA("bf16");
  }
#undef TRAINOPS_MMA
}

// Two halves in a word.
template <typename T>
__device__ inline float2 unpack(uint32_t word) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(word));
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  }
}

template <typename T>
__device__ inline uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <typename T>
using Two = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

template <typename T>
__device__ inline Two<T> as_two(uint32_t word) {
  return reinterpret_cast<const Two<T>&>(word);
}

template <typename Pair>
__device__ inline uint32_t as_word(Pair pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

// The halves of `word` that are not in `passes`, times `slope`.
template <typename T>
__device__ inline uint32_t leaky(uint32_t word, uint32_t passes, float slope) {
  const float2 wide = unpack<T>(word);
  return (word & passes) | (pack<T>(wide.x * slope, wide.y * slope) & ~passes);
}

struct alignas(16) Chunk {
  uint32_t word[4];
};

__device__ inline Chunk load_chunk(const void* from) {
  const uint4 bits = *static_cast<const uint4*>(from);
  return {{bits.x, bits.y, bits.z, bits.w}};
}

__device__ inline void store_chunk(void* to, const Chunk& c) {
  *static_cast<uint4*>(to) = {c.word[0], c.word[1], c.word[2], c.word[3]};
}

template <typename Function>
void with_half_type(Dtype dtype, Function function) {
  dtype == Dtype::kHalf ? function(__half{}) : function(__nv_bfloat16{});
}

// Launches with more shared memory than a kernel may have unasked. The caller checks for errors.
template <auto kKernel, int kBytes, typename Data>
void launch_with_memory(dim3 grid, int threads, cudaStream_t stream, const Data& data) {
  static thread_local int prepared_device = -1;
  int device;
  cudaGetDevice(&device);
  if (device != prepared_device) {
    cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
    prepared_device = device;
  }
  kKernel<<<grid, threads, kBytes, stream>>>(data);
}

}  // namespace trainops::batchnorm
