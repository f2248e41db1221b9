// Where a max pool's windows lie, and how their gradients find the way back to the winners.
#pragma once

#include "tiling.cuh"

namespace trainops::batchnorm {

// A winner's place is row * kMostWindowSize + column, within its window.
constexpr int kStride = 2, kMostWindowSize = 3;

struct Position {
  int image, row, column, channel;
};

__device__ inline Position position_of(unsigned offset, unsigned rows, unsigned columns,
                                       unsigned pixel) {
  const unsigned pixels = offset / pixel, lines = pixels / columns, image = lines / rows;
  return {int(image), int(lines - image * rows), int(pixels - lines * columns),
          int(offset - pixels * pixel)};
}

__device__ inline int offset_of(Position p, int rows, int columns, int pixel) {
  return ((p.image * rows + p.row) * columns + p.column) * pixel + p.channel;
}

// The gradient of V values of x: the sum over those of their 2 x 2 windows that they won.
template <typename T, int V>
struct PooledGradient {
  using Places = std::conditional_t<V == 8, uint64_t,
                 std::conditional_t<V == 4, uint32_t,
                 std::conditional_t<V == 2, uint16_t, uint8_t>>>;
  Fetched<T, V> dy[2][2];
  Places places[2][2];
  int own_place;  // in the last window that holds these values; the others lie up and to the left

  __device__ Wide<T> operator[](int lane) const {
    Wide<T> sum = 0;
#pragma unroll
    for (int up = 0; up < 2; ++up) {
#pragma unroll
      for (int left = 0; left < 2; ++left) {
        const int place = own_place + kStride * (up * kMostWindowSize + left);
        if (uint8_t(places[up][left] >> 8 * lane) == place) sum += dy[up][left][lane];
      }
    }
    return sum;
  }
};

template <typename T, int V>
__device__ inline PooledGradient<T, V> fetch_pooled(const InputGradientData& data, int at) {
  using Places = typename PooledGradient<T, V>::Places;
  const Windows& w = data.windows;
  const Position own = position_of(at, w.height, w.width, w.pixel);
  const unsigned row = own.row + w.padding, column = own.column + w.padding;
  PooledGradient<T, V> gradient;
  gradient.own_place = row % kStride * kMostWindowSize + column % kStride;
#pragma unroll
  for (int up = 0; up < 2; ++up) {
#pragma unroll
    for (int left = 0; left < 2; ++left) {
      const Position window{own.image, int(row / kStride) - up, int(column / kStride) - left,
                            own.channel};
      gradient.places[up][left] = Places(-1);
      if (row % kStride + kStride * up < w.size && unsigned(window.row) < w.rows &&
          column % kStride + kStride * left < w.size && unsigned(window.column) < w.columns) {
        const int offset = offset_of(window, w.rows, w.columns, w.pixel);
        gradient.dy[up][left] = fetch<T, V>(data.dy, offset);
        gradient.places[up][left] = __ldg(reinterpret_cast<const Places*>(data.places + offset));
      }
    }
  }
  return gradient;
}

}  // namespace trainops::batchnorm
