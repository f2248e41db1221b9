// The stages of the pixel loss, on raw pointers. trainops/loss/pixels has the same in plain torch.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "../dtype.h"

namespace trainops::pixels {

constexpr int64_t kLongestSide = 1 << 20;  // keeps every Divisor exact
constexpr int kMostBlocks = 1024;          // of a kernel that leaves Totals, whatever the GPU
constexpr int kDigitBits = 11;
constexpr int kDigits = 1 << kDigitBits;

struct Strides {
  int64_t picture, channel, z, y, x;
};

struct Sides {
  int z, y, x;
};

struct Labels {
  const void* data;  // contiguous
  bool are_bytes;    // uint8, or else int64
};

// Pointers without a type hold the wide type of the logits, except the logits and their gradient.
struct Problem {
  Dtype dtype;
  const void* logits;
  Strides strides;
  int64_t pictures;
  int classes;
  Sides coarse, fine;
  bool align_corners;
  Labels labels;
  int64_t ignore_index;
  const void* class_weight;  // or null
  double label_smoothing;
};

struct Totals {
  double loss, weight;
  double bad_label;  // the one furthest out of range, or 0
};

// The hardest pixels are those above `key`, and `wanted` of the `ties` that are at it.
struct Cut {
  int64_t key, wanted, ties;
};

// Each of the first three outputs may be null. Fills at most kMostBlocks Totals; returns how many.
int pixel_losses(const Problem& problem, void* log_sums, void* losses, int64_t* confusion,
                 Totals* totals, cudaStream_t stream);

void pixel_totals(const Totals* parts, int64_t count, Totals* sum, cudaStream_t stream);

void pixel_mean(const Totals* parts, int64_t count, int64_t classes, bool is_double, void* mean,
                void* divisor, cudaStream_t stream);

struct Upstream {
  const void* log_sums;
  const void* shares;  // or null
  const void* gradient;
  const void* divisor;
  int ranks;
};

void pixel_gradient(const Problem& problem, const Upstream& upstream, void* gradient,
                    Strides strides, cudaStream_t stream);

struct Losses {
  const void* data;
  int64_t count;
  bool is_double;
};

// `cut` is null in the first round.
void count_digits(Losses losses, const Cut* cut, int shift, int64_t* counts, cudaStream_t stream);

void narrow_cut(const int64_t* counts, const Cut* cut, int shift, int bits, int64_t most,
                double fraction, Cut* next, cudaStream_t stream);

// Returns how many Totals it fills.
int keep_hardest(Losses losses, Labels labels, const void* class_weight, int64_t classes,
                 const Cut* cut, const Totals* of_all, void* shares, Totals* totals,
                 cudaStream_t stream);

}  // namespace trainops::pixels
