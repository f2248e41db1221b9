// Class weights scaled to length one, and the gradient of that. A warp takes one row.
#include <algorithm>

#include "warps.cuh"

namespace trainops::cross_entropy {
namespace {

// Vectors of a row that a lane keeps in registers between its two passes: 512 floats in a warp.
constexpr int kHeld = 4;

// Calls visit(k, column) for each of this lane's vectors. k counts them, and stops at kHeld.
template <int N, typename Visit>
__device__ inline void for_vectors(int width, Visit visit) {
  int column = lane_index() * N;
#pragma unroll
  for (int k = 0; k < kHeld; ++k, column += kWarp * N) {
    if (column < width) visit(k, column);
  }
#pragma unroll 2
  for (; column < width; column += kWarp * N) visit(kHeld, column);
}

template <typename T, int N>
struct Row {
  const T* data;
  Vector<T, N> held[kHeld] = {};

  __device__ Row(const T* data, int width) : data(data) {
    for_vectors<N>(min(width, kHeld * kWarp * N), [&](int k, int column) {
      if (k < kHeld) held[k] = load<N>(data + column);
    });
  }
  __device__ Vector<T, N> operator()(int k, int column) const {
    if (k < kHeld) return held[k];
    return load<N>(data + column);
  }
};

template <typename T, typename U, int N>
__global__ void __launch_bounds__(kThreads)
    unit_rows_kernel(const T* weight, U* unit, int64_t rows, int width) {
  using W = decltype(Wide<T>{} * Wide<U>{});
  if (warp_index() >= rows) return;
  const int64_t start = warp_index() * width;
  const Row<T, N> weights(weight + start, width);
  W squares = 0;
  for_vectors<N>(width, [&](int k, int column) {
    const auto w = weights(k, column);
#pragma unroll
    for (int i = 0; i < N; ++i) squares += W(widen(w.lane[i])) * widen(w.lane[i]);
  });
  const W scale = inverse_norm(squares);
  for_vectors<N>(width, [&](int k, int column) {
    const auto w = weights(k, column);
    Vector<U, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result.lane[i] = narrow<U>(widen(w.lane[i]) * scale);
    store(unit + start + column, result);
  });
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    unit_rows_backward_kernel(const T* weight, T* gradient, int64_t rows, int width) {
  using W = Wide<T>;
  if (warp_index() >= rows) return;
  const int64_t start = warp_index() * width;
  const Row<T, N> weights(weight + start, width), gradients(gradient + start, width);
  W squares = 0, product = 0;
  for_vectors<N>(width, [&](int k, int column) {
    const auto w = weights(k, column), g = gradients(k, column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      squares += widen(w.lane[i]) * widen(w.lane[i]);
      product += widen(w.lane[i]) * widen(g.lane[i]);
    }
  });
  const W scale = inverse_norm(squares), along_weight = warp_sum(product) * scale * scale;
  for_vectors<N>(width, [&](int k, int column) {
    const auto w = weights(k, column), g = gradients(k, column);
    Vector<T, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      result.lane[i] = narrow<T>((widen(g.lane[i]) - widen(w.lane[i]) * along_weight) * scale);
    }
    store(gradient + start + column, result);
  });
}

}  // namespace

void unit_rows(const Matrix& weight, const Matrix& unit, cudaStream_t stream) {
  with_type(weight.dtype, [&](auto from) {
    with_type(unit.dtype, [&](auto to) {
      using T = decltype(from);
      using U = decltype(to);
      constexpr int N = std::min(kVectorWidth<T>, kVectorWidth<U>);
      const auto kernel =
          has_vectors(weight, unit, N) ? unit_rows_kernel<T, U, N> : unit_rows_kernel<T, U, 1>;
      kernel<<<blocks_for(weight.rows), kThreads, 0, stream>>>(
          static_cast<const T*>(weight.data), static_cast<U*>(unit.data), weight.rows,
          weight.width);
    });
  });
}

void unit_rows_backward(const Matrix& weight, const Matrix& gradient, cudaStream_t stream) {
  with_type(weight.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int N = kVectorWidth<T>;
    const auto kernel = has_vectors(weight, gradient, N) ? unit_rows_backward_kernel<T, N>
                                                         : unit_rows_backward_kernel<T, 1>;
    kernel<<<blocks_for(weight.rows), kThreads, 0, stream>>>(
        static_cast<const T*>(weight.data), static_cast<T*>(gradient.data), weight.rows,
        weight.width);
  });
}

}  // namespace trainops::cross_entropy
