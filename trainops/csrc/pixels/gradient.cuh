// The gradient of one pixel's loss for one of its logits.
#pragma once

#include <cuda/std/limits>

#include "terms.cuh"

namespace trainops::pixels {

template <typename W>
struct alignas(16) PixelTerms {
  W log_sum, share, hard;
  int label;
};

template <typename W>
struct Factors {
  const W *log_sums, *shares, *class_weight;
  W hard, soft, soft_mass;

  // Whole warps call this.
  __device__ Factors(const Problem& p, const Upstream& upstream)
      : log_sums(static_cast<const W*>(upstream.log_sums)),
        shares(static_cast<const W*>(upstream.shares)),
        class_weight(static_cast<const W*>(p.class_weight)),
        hard(1 - p.label_smoothing),
        soft(W(p.label_smoothing) / p.classes),
        soft_mass(soft * class_mass<W>(p)) {}

  __device__ PixelTerms<W> terms_of(const Problem& p, int64_t pixel) const {
    const W log_sum = __ldg(log_sums + pixel), share = shares ? __ldg(shares + pixel) : W(1);
    const int label = min(unsigned(read_label(p.labels, pixel)), unsigned(p.classes - 1));
    return {log_sum, log_sum == cuda::std::numeric_limits<W>::infinity() ? W(0) : share,
            class_weight ? hard * __ldg(class_weight + label) : hard, label};
  }

  __device__ W smoothing(int c) const {
    return class_weight ? soft * __ldg(class_weight + c) : soft;
  }

  // Still to be multiplied by the pixel's share.
  __device__ W gradient(const PixelTerms<W>& terms, W logit, W smoothing, bool is_label) const {
    W result = fma(quick_exp(logit - terms.log_sum), terms.hard + soft_mass, -smoothing);
    if (is_label) result -= terms.hard;
    return result;
  }
};

template <typename W>
__device__ inline W scale_of(const Upstream& upstream) {
  const W* gradient = static_cast<const W*>(upstream.gradient);
  return *gradient / *static_cast<const W*>(upstream.divisor) * upstream.ranks;
}

void same_size_gradient(const Problem& problem, const Upstream& upstream, void* gradient,
                        Strides strides, cudaStream_t stream);

}  // namespace trainops::pixels
