// Class weights scaled to length one, and the gradient of that. A warp reads its row twice, the
// second time from cache.
#include <algorithm>

#include "warps.cuh"

namespace trainops::cross_entropy {
namespace {

template <typename W>
__device__ inline W inverse_norm(W own_squares) {
  return 1 / max(sqrt(warp_sum(own_squares)), W(1e-12));  // as in F.normalize
}

template <typename T, typename U, int N>
__global__ void __launch_bounds__(kThreads)
    unit_rows_kernel(const T* __restrict__ weight, U* __restrict__ unit, int64_t rows, int width) {
  using W = decltype(Wide<T>{} * Wide<U>{});
  const int64_t row = warp_index();
  if (row >= rows) return;
  weight += row * width;
  unit += row * width;
  W squares = 0;
#pragma unroll 4
  for (int column = lane_index() * N; column < width; column += kWarp * N) {
    const auto w = load<N>(weight + column);
#pragma unroll
    for (int i = 0; i < N; ++i) squares += W(widen(w.lane[i])) * widen(w.lane[i]);
  }
  const W scale = inverse_norm(squares);
#pragma unroll 4
  for (int column = lane_index() * N; column < width; column += kWarp * N) {
    const auto w = load<N>(weight + column);
    Vector<U, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) result.lane[i] = narrow<U>(widen(w.lane[i]) * scale);
    store(unit + column, result);
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads)
    unit_rows_backward_kernel(const T* __restrict__ weight, T* __restrict__ gradient, int64_t rows,
                              int width) {
  using W = Wide<T>;
  const int64_t row = warp_index();
  if (row >= rows) return;
  weight += row * width;
  gradient += row * width;
  W squares = 0, product = 0;
#pragma unroll 4
  for (int column = lane_index() * N; column < width; column += kWarp * N) {
    const auto w = load<N>(weight + column), g = load<N>(gradient + column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      squares += widen(w.lane[i]) * widen(w.lane[i]);
      product += widen(w.lane[i]) * widen(g.lane[i]);
    }
  }
  const W scale = inverse_norm(squares), along_weight = warp_sum(product) * scale * scale;
#pragma unroll 4
  for (int column = lane_index() * N; column < width; column += kWarp * N) {
    const auto w = load<N>(weight + column);
    auto g = load<N>(gradient + column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      g.lane[i] = narrow<T>((widen(g.lane[i]) - widen(w.lane[i]) * along_weight) * scale);
    }
    store(gradient + column, g);
  }
}

// Whether every row of both matrices divides into aligned vectors of n elements.
bool has_vectors(const Matrix& a, const Matrix& b, int n) {
  const auto addresses = reinterpret_cast<uintptr_t>(a.data) | reinterpret_cast<uintptr_t>(b.data);
  return a.width % n == 0 && addresses % 16 == 0;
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
          static_cast<const T*>(weight.data), static_cast<U*>(unit.data), weight.rows, weight.width);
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
