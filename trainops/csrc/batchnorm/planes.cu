// A block owns a tile of one image's channels, and a thread stays on one vector of them.
#include "planes.h"
#include "tiling.cuh"

namespace trainops::batchnorm {
namespace {

constexpr int kMostThreads = 512, kMostAcross = 8, kLoads = 8;

struct Shape {
  int pixels, channels, tiles;
};

struct Launch {
  Shape shape;
  dim3 grid, block;
};

Launch plan_planes(const Planes& p, int width, int most_threads) {
  const int vectors = p.channels / width, tiles = int(divide_up(vectors, kMostAcross));
  const int across = int(divide_up(vectors, tiles));
  const int down = int(std::min<int64_t>(divide_up(p.pixels, kLoads), most_threads / across));
  return {{p.pixels, p.channels, tiles}, dim3(unsigned(p.batch) * tiles), dim3(across, down)};
}

template <int V>
struct Place {
  int64_t plane, start;  // offsets of this thread's channels in a row of planes and in the image
  bool exists;

  __device__ Place(const Shape& s, unsigned block) {
    const int64_t image = block / s.tiles;
    const int channel = (block % s.tiles * blockDim.x + threadIdx.x) * V;
    plane = image * s.channels + channel;
    start = image * s.pixels * s.channels + channel;
    exists = channel < s.channels;
  }
};

template <typename T, int V, bool kProduct>
__global__ void __launch_bounds__(kMostThreads, 2)
    reduce_planes_kernel(Shape s, const void* image, const void* other, T* result) {
  constexpr int kBatch = kProduct ? kLoads / 2 : kLoads;
  using Sums = Vector<Wide<T>, V>;
  extern __shared__ __align__(sizeof(Vector<float, 8>)) char memory[];
  const Place<V> place(s, blockIdx.x);
  const int down = blockDim.y, pixels = place.exists ? s.pixels : 0;

  Sums sums{};
  for (int first = threadIdx.y; first < pixels; first += kBatch * down) {
    Fetched<T, V> left[kBatch]{}, right[kBatch]{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (const int pixel = first + i * down; pixel < pixels) {
        left[i] = fetch<T, V>(image, place.start + pixel * s.channels);
        if (kProduct) right[i] = fetch<T, V>(other, place.start + pixel * s.channels);
      }
    }
#pragma unroll
    for (int lane = 0; lane < V; ++lane) {
      Wide<T> part = 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) part += left[i][lane] * (kProduct ? right[i][lane] : 1);
      sums.lane[lane] += part;
    }
  }

  Sums* const tree = reinterpret_cast<Sums*>(memory) + threadIdx.x;
  for (int rows = down; rows > 1;) {
    const int row = threadIdx.y, kept = (rows + 1) / 2;
    if (row >= kept && row < rows) tree[row * blockDim.x] = sums;
    __syncthreads();
    if (row + kept < rows) {
      const Sums theirs = tree[(row + kept) * blockDim.x];
#pragma unroll
      for (int lane = 0; lane < V; ++lane) sums.lane[lane] += theirs.lane[lane];
    }
    rows = kept;
  }
  if (threadIdx.y > 0 || !place.exists) return;
  Vector<T, V> rounded;
#pragma unroll
  for (int lane = 0; lane < V; ++lane) {
    rounded.lane[lane] = narrow<T>(kProduct ? sums.lane[lane] : sums.lane[lane] / pixels);
  }
  store(result + place.plane, rounded);
}

// It runs backwards, to start with what the sums left in L2.
template <typename T, int V>
__global__ void __launch_bounds__(kThreads)
    scale_planes_kernel(Shape s, int splits, const void* image, const void* factors,
                        const void* totals, T* result) {
  const unsigned block = gridDim.x - 1 - blockIdx.x;
  const Place<V> place(s, block / (splits * s.tiles) * s.tiles + block % s.tiles);
  if (!place.exists) return;
  const int down = blockDim.y, first = block / s.tiles % splits * kLoads * down + threadIdx.y;

  Fetched<T, V> values[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int pixel = first + i * down;
    if (pixel < s.pixels) values[i] = fetch<T, V>(image, place.start + pixel * s.channels);
  }
  const auto factor = fetch<T, V>(factors, place.plane);
  Wide<T> share[V];
#pragma unroll
  for (int lane = 0; lane < V; ++lane) share[lane] = -0.0f;  // which keeps the sign of a zero
  if (totals) {
    const auto total = fetch<T, V>(totals, place.plane);
    const Wide<T> weight = Wide<T>(1) / s.pixels;
#pragma unroll
    for (int lane = 0; lane < V; ++lane) share[lane] = total[lane] * weight;
  }
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    if (const int pixel = first + i * down; pixel < s.pixels) {
      Vector<T, V> scaled;
#pragma unroll
      for (int lane = 0; lane < V; ++lane) {
        scaled.lane[lane] = narrow<T>(values[i][lane] * factor[lane] + share[lane]);
      }
      store(result + place.start + pixel * s.channels, scaled);
    }
  }
}

}  // namespace

void reduce_planes(const Planes& p, const void* image, const void* other, void* result) {
  with_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int V = kVectorWidth<T>;
    const Launch l = plan_planes(p, V, kMostThreads);
    const auto kernel =
        other ? reduce_planes_kernel<T, V, true> : reduce_planes_kernel<T, V, false>;
    kernel<<<l.grid, l.block, l.block.x * l.block.y * V * sizeof(Wide<T>), p.stream>>>(
        l.shape, image, other, static_cast<T*>(result));
  });
}

void scale_planes(const Planes& p, const void* image, const void* factors, const void* totals,
                  void* result) {
  with_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int V = kVectorWidth<T>;
    const Launch l = plan_planes(p, V, kThreads);
    const int splits = int(divide_up(p.pixels, kLoads * l.block.y));
    scale_planes_kernel<T, V><<<l.grid.x * splits, l.block, 0, p.stream>>>(
        l.shape, splits, image, factors, totals, static_cast<T*>(result));
  });
}

}  // namespace trainops::batchnorm
