// A max pool after the layer: its winners, and how their gradients find the way back.
#include "channel.cuh"
#include "tiling.cuh"

namespace trainops::batchnorm {
namespace {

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

// A thread walks over squares of 2 x 2 pixels, each the top left of a window. Only that window and
// those above and to the left of it can hold the square's pixels.
template <typename T, int V>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    pooled_input_gradient_kernel(const Tiling t, const Layer layer, const InputGradientData data,
                                 const Windows w, int2 squares, const uint8_t* places) {
  using A = Wide<T>;
  using Places = std::conditional_t<V == 8, uint64_t,
                 std::conditional_t<V == 4, uint32_t,
                 std::conditional_t<V == 2, uint16_t, uint8_t>>>;
  struct Square {
    Fetched<T, V> x[2][2], dy[2][2];
    Places places[2][2];
    int offsets[2][2];  // -1 outside the image
  };
  __shared__ ByChannel<GradientTerms<A>> shared;
  sign(data.receipt);
  Walk<V, true> walk(t);
  const Shape<Family::kLinear, A> shape(layer.activation);
  GradientTerms<A> terms[V];
  const auto for_corners = [](auto visit) {
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) visit(corner / 2, corner % 2);
  };
  walk.template run<V == 1 ? 2 : 1>(
      [&](int64_t at) {
        const Position own = position_of(at, squares.y, squares.x, w.pixel);
        Square square;
        for_corners([&](int i, int j) {
          const Position pixel{own.image, own.row * kStride - w.padding + i,
                               own.column * kStride - w.padding + j, own.channel};
          square.offsets[i][j] = -1;
          if (unsigned(pixel.row) < w.height && unsigned(pixel.column) < w.width) {
            square.offsets[i][j] = offset_of(pixel, w.height, w.width, w.pixel);
            square.x[i][j] = fetch<T, V>(data.x, square.offsets[i][j]);
          }
          const Position window{own.image, own.row - i, own.column - j, own.channel};
          square.places[i][j] = Places(-1);
          if (kStride * max(i, j) < w.size && unsigned(window.row) < w.rows &&
              unsigned(window.column) < w.columns) {
            const int offset = offset_of(window, w.rows, w.columns, w.pixel);
            square.dy[i][j] = fetch<T, V>(data.dy, offset);
            square.places[i][j] = __ldg(reinterpret_cast<const Places*>(places + offset));
          }
        });
        return square;
      },
      [&] {
        if (const int64_t own = walk.own_channel(); own >= 0) {
          shared[threadIdx.x] = gradient_terms<A>(layer, data, t.channels, own);
        }
        __syncthreads();
        walk.for_lanes([&](int lane, int channel) { terms[lane] = shared[channel]; });
      },
      [&](int64_t, const Square& square, bool) {
        for_corners([&](int down, int across) {
          if (square.offsets[down][across] < 0) return;
          Vector<T, V> dx;
#pragma unroll
          for (int lane = 0; lane < V; ++lane) {
            A g = 0;
            for_corners([&](int up, int left) {
              const int row = down + kStride * up, column = across + kStride * left;
              if (row < kMostWindowSize && column < kMostWindowSize &&
                  uint8_t(square.places[up][left] >> 8 * lane) == row * kMostWindowSize + column) {
                g += square.dy[up][left][lane];
              }
            });
            const GradientTerms<A>& own = terms[lane];
            const A centered = square.x[down][across][lane] - own.affine.center;
            const A z = fma(centered, own.affine.scale, own.affine.shift);
            g = through<Curve::kLinear>(g, shape.at(Constant<Curve::kLinear>{}, z).derivative);
            dx.lane[lane] = narrow<T>(own(g, centered));
          }
          store(static_cast<T*>(data.dx) + square.offsets[down][across], dx);
        });
      });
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

void pooled_input_gradient(const Problem& problem, const Layer& layer,
                           const InputGradientData& data, const Windows& w, const uint8_t* places) {
  const int2 squares{int(divide_up(w.width + w.padding, kStride)),
                     int(divide_up(w.height + w.padding, kStride))};
  Problem of_squares = problem;
  int64_t& pixels = w.pixel > 1 ? of_squares.outer : of_squares.inner;
  pixels = pixels / (w.height * w.width) * squares.x * squares.y;
  const Tiling t = plan(of_squares, kElementwise);
  dispatch(problem.dtype, t.width, [&](auto element, auto width) {
    pooled_input_gradient_kernel<decltype(element), decltype(width)::value>
        <<<t.grid(), kThreads, 0, problem.stream>>>(t, layer, data, w, squares, places);
  });
}

}  // namespace trainops::batchnorm
