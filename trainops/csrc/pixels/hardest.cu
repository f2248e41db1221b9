// A radix select of the greatest losses, as in loss/pixels/_hardest.py. Only counts are added
// atomically, and they are whole numbers.
#include <cuda/std/limits>

#include "terms.cuh"

namespace trainops::pixels {
namespace {

constexpr int kInABlock = 16 * kThreads;

// Ordered as the losses are. NaN is the greatest, so that it reaches the mean.
__device__ int64_t key_of(float loss) {
  const int bits = isnan(loss) ? INT32_MAX : __float_as_int(loss);
  return bits < 0 ? bits ^ INT32_MAX : bits;
}
__device__ int64_t key_of(double loss) {
  const int64_t bits = isnan(loss) ? INT64_MAX : __double_as_longlong(loss);
  return bits < 0 ? bits ^ INT64_MAX : bits;
}

__device__ int64_t lowest_key(int bits) { return bits == 32 ? INT32_MIN : INT64_MIN; }

template <typename W>
__device__ bool is_labelled(W loss) {
  return loss != -cuda::std::numeric_limits<W>::infinity();
}

template <typename W>
__global__ void digits_kernel(const W* losses, int64_t count, const Cut* cut, int shift,
                              unsigned long long* counts) {
  __shared__ unsigned own[kDigits];
  for (int i = threadIdx.x; i < kDigits; i += kThreads) own[i] = 0;
  __syncthreads();
  const uint64_t first = (cut ? cut->key : lowest_key(8 * sizeof(W))) >> shift;
#pragma unroll 4
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    const W loss = __ldg(losses + i);
    const uint64_t digit = (key_of(loss) >> shift) - first;
    if (is_labelled(loss) && digit < kDigits) atomicAdd(&own[digit], 1);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < kDigits; i += kThreads) {
    if (own[i]) atomicAdd(&counts[i], own[i]);
  }
}

__global__ void cut_kernel(const int64_t* counts, const Cut* cut, int shift, int bits, int64_t most,
                           double fraction, Cut* next) {
  constexpr int kEach = kDigits / kThreads;
  __shared__ int64_t sums[kThreads];
  int64_t own[kEach], sum = 0;
#pragma unroll
  for (int k = 0; k < kEach; ++k) sum += own[k] = counts[threadIdx.x * kEach + k];
  sums[threadIdx.x] = sum;
  __syncthreads();
  int64_t all = 0, above = 0;
#pragma unroll 8
  for (int i = 0; i < kThreads; ++i) {
    all += sums[i];
    if (i > threadIdx.x) above += sums[i];
  }
  const int64_t key = cut ? cut->key : lowest_key(bits);
  const int64_t wanted = cut ? cut->wanted : min(max(int64_t(fraction * all), int64_t{1}), most);
  if (all == 0 && threadIdx.x == 0) *next = {key, wanted, 0};
#pragma unroll
  for (int k = kEach - 1; k >= 0; above += own[k--]) {
    if (above < wanted && wanted <= above + own[k]) {
      const int64_t prefix = (key >> shift) + threadIdx.x * kEach + k;
      *next = {int64_t(uint64_t(prefix) << shift), wanted - above, own[k]};
    }
  }
}

template <typename W>
__global__ void keep_kernel(const W* losses, int64_t count, Labels labels, const W* class_weight,
                            int64_t classes, const Cut* found, const Totals* of_all, W* shares,
                            Totals* totals) {
  const Cut cut = *found;
  const W tied = double(cut.wanted) / max(cut.ties, int64_t{1});
  Totals sum{0, 0, of_all->bad_label};
#pragma unroll 2
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    const W loss = __ldg(losses + i);
    const int64_t key = key_of(loss);
    const W share = !is_labelled(loss) || key < cut.key ? W(0) : key == cut.key ? tied : W(1);
    shares[i] = share;
    if (share == 0) continue;
    const int64_t label = class_weight ? read_label(labels, i) : -1;
    sum.loss += double(share) * loss;
    sum.weight += double(share) * (uint64_t(label) < classes ? class_weight[label] : W(1));
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) totals[blockIdx.x] = sum;
}

}  // namespace

void count_digits(Losses losses, const Cut* cut, int shift, int64_t* counts, cudaStream_t stream) {
  cudaMemsetAsync(counts, 0, kDigits * sizeof(*counts), stream);
  const auto launch = [&](auto type) {
    digits_kernel<<<blocks_for(losses.count, kInABlock), kThreads, 0, stream>>>(
        static_cast<const decltype(type)*>(losses.data), losses.count, cut, shift,
        reinterpret_cast<unsigned long long*>(counts));
  };
  losses.is_double ? launch(double{}) : launch(float{});
}

void narrow_cut(const int64_t* counts, const Cut* cut, int shift, int bits, int64_t most,
                double fraction, Cut* next, cudaStream_t stream) {
  cut_kernel<<<1, kThreads, 0, stream>>>(counts, cut, shift, bits, most, fraction, next);
}

int keep_hardest(Losses losses, Labels labels, const void* class_weight, int64_t classes,
                 const Cut* cut, const Totals* of_all, void* shares, Totals* totals,
                 cudaStream_t stream) {
  const int blocks = blocks_for(losses.count, kInABlock / 4);
  const auto launch = [&](auto type) {
    using W = decltype(type);
    keep_kernel<<<blocks, kThreads, 0, stream>>>(
        static_cast<const W*>(losses.data), losses.count, labels,
        static_cast<const W*>(class_weight), classes, cut, of_all, static_cast<W*>(shares), totals);
  };
  losses.is_double ? launch(double{}) : launch(float{});
  return blocks;
}

}  // namespace trainops::pixels
