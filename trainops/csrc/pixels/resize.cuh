// Where a pixel lies among the coarse logits, in whole numbers, as in loss/pixels/_resize.py.
#pragma once

#include <cuda/std/limits>

#include "../vectors.cuh"
#include "kernels.h"

namespace trainops::pixels {

// Divides by one multiplication. Exact while dividend * value < 2^64.
struct Divisor {
  int value;
  uint64_t reciprocal;

  explicit Divisor(int value) : value(value), reciprocal(~uint64_t{0} / value + 1) {}

  __device__ int64_t quotient(int64_t n) const {
    return value == 1 ? n : __umul64hi(n, reciprocal);
  }

  // Returns the remainder, and leaves the quotient in `n`.
  __device__ int split(int64_t& n) const {
    const int64_t whole = n;
    n = quotient(n);
    return whole - n * value;
  }
};

template <typename W>
struct Place {
  int left, right;
  W fraction;
};

// Pixel i is at (step * i + offset) / unit. Cell k holds those from k up to k + 1, between logits
// k - 1 and k. So there is one cell more than logits, and the outer two have a single logit.
template <typename W>
struct Axis {
  int coarse, fine, offset;
  Divisor step, unit;
  W inverse_unit;

  static Axis of(int coarse, int fine, bool align_corners) {
    if (align_corners && coarse > 1) {
      const int unit = fine > 1 ? fine - 1 : 1;
      return {coarse, fine, unit, Divisor(coarse - 1), Divisor(unit), W(1) / unit};
    }
    return {coarse, fine, coarse + fine, Divisor(2 * coarse), Divisor(2 * fine), W(1) / (2 * fine)};
  }

  __device__ int left(int cell) const { return max(cell - 1, 0); }
  __device__ int right(int cell) const {
    return coarse == fine ? left(cell) : min(cell, coarse - 1);
  }

  // A product that the compiler may not fuse, so that both passes get the same bits.
  __device__ W fraction(int remainder) const { return fma(W(remainder), inverse_unit, W(0)); }

  __device__ Place<W> place(int pixel) const {
    int64_t cell = int64_t{step.value} * pixel + offset;
    const int remainder = unit.split(cell);
    return {left(cell), right(cell), fraction(remainder)};
  }

  __device__ int first_pixel(int cell) const {
    const int64_t distance = int64_t{unit.value} * cell - offset;
    return distance <= 0 ? 0 : min(step.quotient(distance + step.value - 1), int64_t{fine});
  }

  // For a pixel of `cell`. It is below 2^21, so the products may wrap.
  __device__ int remainder(int pixel, int cell) const {
    return unsigned(step.value) * pixel + offset - unsigned(unit.value) * cell;
  }

  // How much of a pixel's gradient goes to `logit`, which is at an end of its cell.
  __device__ W share(int logit, int cell, W fraction) const {
    return cell == 0 || cell == coarse ? W(1) : cell == logit ? fraction : 1 - fraction;
  }
};

template <typename W>
struct Axes {
  Axis<W> z, y, x;

  explicit Axes(const Problem& p)
      : z(Axis<W>::of(p.coarse.z, p.fine.z, p.align_corners)),
        y(Axis<W>::of(p.coarse.y, p.fine.y, p.align_corners)),
        x(Axis<W>::of(p.coarse.x, p.fine.x, p.align_corners)) {}
};

// Stands for -inf, which would turn into NaN between two logits.
template <typename W>
constexpr W kRuledOut = cuda::std::numeric_limits<W>::lowest() / 2;

template <typename T>
__device__ inline Wide<T> read_logit(const T* from) {
  const Wide<T> value = widen(__ldg(from));
  return value < kRuledOut<Wide<T>> ? kRuledOut<Wide<T>> : value;  // max would drop a NaN
}

// Both passes resize along z, then y, then x, and so agree on every bit of a pixel's logits.
template <typename W>
__device__ inline W between(W left, W right, W fraction) {
  return fma(fraction, right - left, left);
}

}  // namespace trainops::pixels
