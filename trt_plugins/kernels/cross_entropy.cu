#include "common.cuh"

// One block for each row. The second pass finds the row in the cache.
template <typename T, typename Label>
__global__ void cross_entropy(float* losses, const T* logits, const Label* labels, Index classes,
                              Index ignore_index, float smoothing, float z_loss) {
  const Index label = labels[blockIdx.x];
  if (label == ignore_index || label < 0 || label >= classes) {
    if (threadIdx.x == 0) losses[blockIdx.x] = label == ignore_index ? 0 : nanf("");
    return;
  }
  const T* row = logits + blockIdx.x * classes;

  float top = row[label];
#pragma unroll 8
  for (Index i = threadIdx.x; i < classes; i += kThreads) top = fmaxf(top, row[i]);
  top = reduce_block(top, [](float a, float b) { return fmaxf(a, b); });

  // In double: beside a term of 1, a float sum would drop the many small ones of a long row.
  double exponentials = 0, gaps = 0;
#pragma unroll 8
  for (Index i = threadIdx.x; i < classes; i += kThreads) {
    const float gap = top - row[i];
    exponentials += expf(-gap);
    gaps += gap;
  }
  const auto add = [](double a, double b) { return a + b; };
  exponentials = reduce_block(exponentials, add);
  gaps = reduce_block(gaps, add);

  if (threadIdx.x == 0) {
    const double log_sum = log(exponentials);
    double loss = log_sum + (1.0 - smoothing) * (top - row[label]);
    if (smoothing > 0) loss += smoothing * gaps / classes;  // A masked logit makes gaps infinite.
    losses[blockIdx.x] = loss + z_loss * (top + log_sum) * (top + log_sum);
  }
}
