#include "common.cuh"

// All of them let NaN through, so that a parity check sees it.
struct Identity {
  static __device__ float apply(float y, float) { return y; }
};
struct Relu {
  static __device__ float apply(float y, float) { return y < 0 ? 0 : y; }
};
struct LeakyRelu {
  static __device__ float apply(float y, float slope) { return y < 0 ? y * slope : y; }
};
struct Silu {
  static __device__ float apply(float y, float) { return __fdividef(y, 1 + __expf(-y)); }
};

// Elements that move in one instruction.
template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth) Vector {
  T lane[kWidth];
};

// The tensor is a matrix whose rows hold whole samples, so a column stays in one channel. A thread
// takes the same kWidth columns of kRows rows: several loads are in flight, and they share the
// work on the statistics, whatever the size of a plane.
template <typename T, int kWidth, int kRows, typename Activation, bool kResidual>
__global__ void __launch_bounds__(kThreads)
    batch_norm(Vector<T, kWidth>* y, const Vector<T, kWidth>* x, const Vector<T, kWidth>* residual,
               const float* weight, const float* bias, const float* mean, const float* variance,
               Index rows, Index columns, Index channels, Index plane, float epsilon, float slope) {
  const Index thread = Index{blockIdx.x} * kThreads + threadIdx.x;
  const Index stride = columns / kWidth;
  const Index first_row = thread / stride * kRows, vector = thread % stride;
  const Index start = first_row * stride + vector;

  Vector<T, kWidth> values[kRows] = {}, added[kRows] = {};
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (first_row + row < rows) {
      values[row] = x[start + row * stride];
      if (kResidual) added[row] = residual[start + row * stride];
    }
  }

  int channel = vector * kWidth / plane % channels;
  Index next_plane = plane - vector * kWidth % plane;  // the lane at which it starts
  float centre, scale, shift;
#pragma unroll
  for (int lane = 0; lane < kWidth; ++lane) {
    if (lane == 0 || lane == next_plane) {
      if (lane > 0) {
        next_plane += plane;
        channel = channel + 1 == channels ? 0 : channel + 1;
      }
      centre = __ldg(mean + channel);
      scale = __ldg(weight + channel) * rsqrtf(__ldg(variance + channel) + epsilon);
      shift = __ldg(bias + channel);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      // The mean goes first: folded into the shift, a large one would cancel the digits of x.
      float value = (values[row].lane[lane] - centre) * scale + shift;
      if (kResidual) value += added[row].lane[lane];
      values[row].lane[lane] = Activation::apply(value, slope);
    }
  }

#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (first_row + row < rows) y[start + row * stride] = values[row];
  }
}
