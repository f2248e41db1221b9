#include "common.cuh"

// In double, where the squares of all floats fit.
struct Errors {
  double largest, error_squares, reference_squares, non_finite;
};

struct Merge {
  __device__ Errors operator()(Errors a, Errors b) const {
    return {fmax(a.largest, b.largest), a.error_squares + b.error_squares,
            a.reference_squares + b.reference_squares, a.non_finite + b.non_finite};
  }
};

// Copies x to y, and leaves one partial result for each block.
template <typename T>
__global__ void compare(Errors* partial, T* y, const T* x, const float* reference, Index size) {
  Errors errors{};
  const Index step = Index{gridDim.x} * kThreads;
#pragma unroll 4
  for (Index i = Index{blockIdx.x} * kThreads + threadIdx.x; i < size; i += step) {
    const T value = x[i];
    const double expected = reference[i], error = fabs(float(value) - expected);
    y[i] = value;
    errors = Merge{}(errors, isfinite(error) ? Errors{error, error * error, expected * expected, 0}
                                             : Errors{0, 0, 0, 1});
  }
  errors = reduce_block(errors, Merge{});
  if (threadIdx.x == 0) partial[blockIdx.x] = errors;
}

__global__ void summarise(float* figures, const Errors* partial, Index count) {
  Errors errors{};
  for (Index i = threadIdx.x; i < count; i += kThreads) errors = Merge{}(errors, partial[i]);
  errors = reduce_block(errors, Merge{});
  if (threadIdx.x == 0) {
    figures[0] = errors.largest;
    figures[1] = errors.largest == 0 ? 0 : sqrt(errors.error_squares / errors.reference_squares);
    figures[2] = errors.non_finite;
  }
}
