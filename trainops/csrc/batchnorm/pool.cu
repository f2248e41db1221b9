#include "channel.cuh"
#include "pool.cuh"

namespace trainops::batchnorm {
namespace {

// A thread takes V channels of one window. As in torch, the first of equal values wins, and NaN
// beats every number.
template <typename T, int V>
__global__ void __launch_bounds__(kThreads)
    find_winners_kernel(const Windows w, unsigned vectors, unsigned channels,
                        const WinnersData data) {
  using A = Wide<T>;
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= vectors) return;
  const Position window = position_of(index * V, w.rows, w.columns, w.pixel);

  constexpr int kPlaces = kMostWindowSize * kMostWindowSize;
  Fetched<T, V> candidates[kPlaces];
  bool inside[kPlaces];
#pragma unroll
  for (int place = 0; place < kPlaces; ++place) {
    const int down = place / kMostWindowSize, across = place % kMostWindowSize;
    const Position at{window.image, window.row * kStride - w.padding + down,
                      window.column * kStride - w.padding + across, window.channel};
    inside[place] = down < w.size && across < w.size && unsigned(at.row) < w.height &&
                    unsigned(at.column) < w.width;
    if (inside[place]) {
      candidates[place] = fetch<T, V>(data.x, offset_of(at, w.height, w.width, w.pixel));
    }
  }

  const unsigned first_channel = w.pixel > 1 ? window.channel : window.image % channels;
  A direction[V], best[V], value[V];
  int winner[V];
#pragma unroll
  for (int lane = 0; lane < V; ++lane) {
    const A weight = read(data.weight, first_channel + lane, 1);
    direction[lane] = (weight > 0) - (weight < 0);
  }
  bool is_first = true;
#pragma unroll
  for (int place = 0; place < kPlaces; ++place) {
    if (!inside[place]) continue;
#pragma unroll
    for (int lane = 0; lane < V; ++lane) {
      const A x = candidates[place][lane], score = x * direction[lane];
      if (is_first || score > best[lane] || isnan(score)) {
        best[lane] = score, value[lane] = x, winner[lane] = place;
      }
    }
    is_first = false;
  }

  Vector<T, V> values;
  Vector<uint8_t, V> places;
#pragma unroll
  for (int lane = 0; lane < V; ++lane) {
    values.lane[lane] = narrow<T>(value[lane]);
    places.lane[lane] = winner[lane];
  }
  store(static_cast<T*>(data.values) + index * V, values);
  store(data.places + index * V, places);
}

}  // namespace

void find_winners(const Problem& problem, const Windows& w, const WinnersData& data) {
  const int64_t images = problem.outer * problem.channels * problem.inner /
                         (int64_t(w.height) * w.width * w.pixel);
  dispatch(problem.dtype, plan(problem, kElementwise).width, [&](auto element, auto width) {
    constexpr int V = decltype(width)::value;
    const int64_t vectors = images * w.rows * w.columns * w.pixel / V;
    find_winners_kernel<decltype(element), V>
        <<<divide_up(vectors, kThreads), kThreads, 0, problem.stream>>>(w, vectors,
                                                                       problem.channels, data);
  });
}

}  // namespace trainops::batchnorm
