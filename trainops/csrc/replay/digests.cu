#include <algorithm>

#include "../vectors.cuh"
#include "digests.h"

namespace trainops::replay {
namespace {

using Word = unsigned long long;

constexpr int kThreads = 256;
constexpr int kWordBytes = sizeof(Word);
constexpr int64_t kBlockWords = 32 * kThreads;
constexpr int kMostSpans = 128;  // they travel as an argument, since a capture can upload nothing

struct Batch {
  Span spans[kMostSpans];
  int first_block[kMostSpans];
  int count;
};

// SplitMix64, seeded with the word. It is a bijection, so a change to one word always shows.
__device__ inline Word mixed(Word word, int64_t place) {
  word += (place + 1) * 0x9e3779b97f4a7c15ull;
  word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9ull;
  word = (word ^ (word >> 27)) * 0x94d049bb133111ebull;
  return word ^ (word >> 31);
}

// This thread's share of a span's digest.
__device__ inline Word share_of(Span span, int64_t block) {
  const int64_t begin = block * kBlockWords;
  const int64_t end = min(begin + kBlockWords, divide_up(span.bytes, kWordBytes));
  const bool is_aligned = reinterpret_cast<uintptr_t>(span.data) % kWordBytes == 0;
  const int64_t whole = is_aligned ? min(end, span.bytes / kWordBytes) : begin;
  Word sum = 0;
#pragma unroll 8
  for (int64_t i = begin + threadIdx.x; i < whole; i += kThreads) {
    sum += mixed(static_cast<const Word*>(span.data)[i], i);
  }
  for (int64_t i = whole + threadIdx.x; i < end; i += kThreads) {
    const uint8_t* bytes = static_cast<const uint8_t*>(span.data) + i * kWordBytes;
    const int64_t left = span.bytes - i * kWordBytes;
    Word word = 0;
    for (int k = 0; k < kWordBytes && k < left; ++k) word |= Word{bytes[k]} << 8 * k;
    sum += mixed(word, i);
  }
  return sum;
}

// Integers add up to the same bits in any order.
__global__ void __launch_bounds__(kThreads) digest_kernel(const Batch batch, Word* digests) {
  __shared__ Word total;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
  const int block = blockIdx.x;
  int own = 0;  // the last span that begins at or before this block
  for (int step = kMostSpans / 2; step; step /= 2) {
    if (own + step < batch.count && batch.first_block[own + step] <= block) own += step;
  }
  Word sum = share_of(batch.spans[own], block - batch.first_block[own]);
  for (int mask = warpSize / 2; mask; mask /= 2) sum += __shfl_xor_sync(~0u, sum, mask);
  if (threadIdx.x % warpSize == 0) atomicAdd(&total, sum);
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(digests + own, total);
}

}  // namespace

void add_digests(const Span* spans, int64_t count, int64_t* digests, cudaStream_t stream) {
  for (int64_t first = 0; first < count; first += kMostSpans) {
    Batch batch{};
    batch.count = std::min<int64_t>(kMostSpans, count - first);
    int blocks = 0;
    for (int i = 0; i < batch.count; ++i) {
      batch.spans[i] = spans[first + i];
      batch.first_block[i] = blocks;
      blocks += divide_up(spans[first + i].bytes, kBlockWords * kWordBytes);
    }
    Word* const own = reinterpret_cast<Word*>(digests + first);
    if (blocks) digest_kernel<<<blocks, kThreads, 0, stream>>>(batch, own);
  }
}

}  // namespace trainops::replay
