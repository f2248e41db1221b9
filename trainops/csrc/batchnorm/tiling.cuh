// How blocks and threads divide a tensor. One scheme serves every layout.
//
// A block owns a tile of whole channels and one of `splits` interleaved shares of their values.
// Each lane of a thread's vector stays on one channel, so its coefficients and sums are registers.
//   Short planes (channels-last, 7x7): `across` threads span the tile's columns of one outer row.
//   Long planes: the tile is one channel, and the threads run along its planes.
#pragma once

#include <algorithm>
#include <numeric>

#include "activation.cuh"

namespace trainops::batchnorm {

// One wave of blocks that stay. On an H100, more waves, 512 threads, three blocks of fewer loads
// and evict-first loads were each 2 to 10% slower.
constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kMostTileChannels = 128;

// Values by channel, in shared memory. Neighbouring threads are eight channels apart, and without
// the gaps they would all meet in one bank, which costs a small kernel 2 us.
template <typename Value, int kChannels = kMostTileChannels>
struct ByChannel {
  Value values[kChannels + kChannels / 8];

  __device__ Value& operator[](unsigned channel) { return values[channel + channel / 8]; }
};

// Each load in flight is another copy of every curve's code, which takes long to compile.
template <Family kFamily, int V>
__host__ __device__ constexpr int loads_in_flight() {
  return V <= 2 && (kFamily == Family::kCurved || kFamily == Family::kFirst) ? 4 : 8;
}

// Reductions take narrow tiles, which keeps the merge in the last block short.
struct Policy {
  int row_bytes, least_steps;
};
constexpr Policy kReduction{128, 8};
constexpr Policy kElementwise{256, 2};
static_assert(std::max(kReduction.row_bytes, kElementwise.row_bytes) / 2 <= kMostTileChannels);

struct Tiling {
  int64_t channels, inner, pitch, count;
  int width;  // elements in a vector
  int span;   // consecutive lanes and threads that share a channel
  int tile_channels, across, down, tiles, splits;
  // A thread's path: `steps` vectors, one more for the first `longer` threads of the tile.
  int steps, longer;
  int64_t plane_vectors, step_offset, step_position, last_offset;
  // From this position in a plane, a step crosses one more plane's end and goes further.
  int64_t wrap_position, wrap_offset;

  const bool* mask;

  dim3 grid() const { return dim3(unsigned(tiles) * splits); }
};

// The fewest splits that leave little of the chip idle in the last wave.
inline int choose_splits(int64_t tiles, int64_t slots, int64_t most) {
  int64_t splits = std::max<int64_t>(1, slots / tiles);
  while (tiles * splits * 100 < divide_up(tiles * splits, slots) * slots * 88) ++splits;
  return tiles > kTickets ? 1 : int(std::clamp<int64_t>(most, 1, splits));
}

inline Tiling plan(const Problem& p, const Policy& policy) {
  const int bytes = p.dtype == Dtype::kDouble ? 8 : p.dtype == Dtype::kFloat ? 4 : 2;
  Tiling t{p.channels, p.inner, p.channels * p.inner, p.outer * p.inner};
  const auto plane_is_long = [&] { return p.inner % t.width == 0 && p.inner / t.width >= 32; };
  // The fewest channels that fill whole vectors, and those vectors.
  const auto unit_channels = [&] { return t.width / std::gcd<int64_t>(t.width, p.inner); };
  const auto unit_vectors = [&] { return unit_channels() * p.inner / t.width; };

  t.width = p.aligned ? 16 / bytes : 1;
  if (!plane_is_long() && (t.pitch % t.width != 0 || unit_vectors() > kThreads)) t.width = 1;
  if (plane_is_long()) {
    t.span = t.width;
    t.tile_channels = t.across = 1;
    t.plane_vectors = p.inner / t.width;
  } else {
    const int64_t units = p.channels / unit_channels();
    const int64_t fit = std::max<int64_t>(1, policy.row_bytes / (unit_vectors() * t.width * bytes));
    const int64_t tile_units = divide_up(units, divide_up(units, fit));
    t.span = int(p.inner);
    t.tile_channels = int(tile_units * unit_channels());
    t.across = int(tile_units * unit_vectors());
    t.plane_vectors = 1;
  }
  t.down = kThreads / t.across;
  t.tiles = int(divide_up(p.channels, t.tile_channels));

  const int64_t vectors = p.outer * t.plane_vectors;
  t.splits = choose_splits(t.tiles, p.multiprocessors * kBlocksPerMultiprocessor,
                           std::min(divide_up(vectors, t.down * policy.least_steps),
                                    kPartials / (int64_t(t.tiles) * t.tile_channels)));
  const int64_t stride = int64_t(t.splits) * t.down;
  t.steps = int(vectors / stride);
  t.longer = int(vectors % stride);
  t.step_position = stride % t.plane_vectors;
  t.step_offset = stride / t.plane_vectors * t.pitch + t.step_position * t.width;
  t.wrap_position = t.plane_vectors - t.step_position;
  t.wrap_offset = t.step_offset + t.pitch - p.inner;
  t.mask = p.mask;
  t.last_offset = (p.outer - 1) * t.pitch + (t.plane_vectors - 1) * t.width;
  return t;
}

// Calls launch(T{}, width) with the element type and the vector width as compile-time values.
template <typename Launch>
void dispatch(Dtype dtype, int width, Launch launch) {
  with_type(dtype, [&](auto element) {
    if (width == 1) return launch(element, std::integral_constant<int, 1>{});
    launch(element, std::integral_constant<int, kVectorWidth<decltype(element)>>{});
  });
}

// One thread's share of a tensor. The second pass over a tensor runs `kBackwards`, so that it
// starts with what the first pass left in L2.
template <int V, bool kBackwards>
struct Walk {
  const Tiling& t;
  int tile, split, column, length;
  int64_t first_channel, offset, position;

  __device__ explicit Walk(const Tiling& tiling) : t(tiling) {
    const unsigned block = kBackwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    tile = block / t.splits;
    split = block % t.splits;
    const int row = threadIdx.x / t.across;
    column = threadIdx.x % t.across * V;
    first_channel = int64_t(tile) * t.tile_channels;
    const int64_t base = first_channel * t.inner + column;
    const int start = split * t.down + row;
    length = row < t.down && base < t.pitch ? t.steps + (start < t.longer) : 0;
    const int plane = start < t.plane_vectors ? 0 : start / int(t.plane_vectors);
    position = start - plane * t.plane_vectors;
    const int64_t ahead = plane * t.pitch + position * V;
    offset = base + (kBackwards ? t.last_offset - ahead : ahead);
  }

  // The channel that this thread prepares or finishes for its block, or -1.
  __device__ int64_t own_channel() const {
    const int64_t channel = first_channel + threadIdx.x;
    return threadIdx.x < t.tile_channels && channel < t.channels ? channel : -1;
  }

  // Calls visit(lane, channel within the tile).
  template <typename Visit>
  __device__ void for_lanes(Visit visit) const {
    int channel = column / t.span, within = column % t.span;
#pragma unroll
    for (int lane = 0; lane < V; ++lane) {
      visit(lane, channel);
      if (++within == t.span) within = 0, ++channel;
    }
  }

  // Calls use(offset, fetch(offset), is_first) along the path, with kBatch fetches in flight.
  // `prepare` runs once in every thread, while the first batch is on its way.
  template <int kBatch, typename Fetch, typename Prepare, typename Use>
  __device__ void run(Fetch fetch, Prepare prepare, Use use) {
    int64_t at[kBatch];
    decltype(fetch(0)) values[kBatch];
    int left = length;
    const auto fetch_batch = [&] {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        at[i] = next();
        if (i < left) values[i] = fetch(at[i]);
      }
    };
    fetch_batch();
    prepare();
    while (left > 0) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i < left) use(at[i], values[i], i == 0 && left == length);
      }
      left -= kBatch;
      fetch_batch();
    }
  }

 private:
  __device__ int64_t next() {
    const int64_t current = offset;
    const bool wraps = position >= t.wrap_position;
    position += wraps ? -t.wrap_position : t.step_position;
    const int64_t step = wraps ? t.wrap_offset : t.step_offset;
    offset += kBackwards ? -step : step;
    return current;
  }
};

// A vector kept as raw words: held as halves, it would be unpacked at once, which stalls the
// thread on this load before it issues the next.
template <typename T, int V>
struct Fetched {
  using Bits = std::conditional_t<V == 1, T, uint4>;
  Bits bits;

  __device__ Wide<T> operator[](int lane) const {
    if constexpr (V == 1) {
      return widen(bits);
    } else {
      Vector<T, V> vector;
      memcpy(&vector, &bits, sizeof bits);
      return widen(vector.lane[lane]);
    }
  }
};

// Which lanes of the vector at `offset` are not padding. A vector stays within one outer row.
template <bool kMasked, int V>
struct Real {
  unsigned bits = 0;

  __device__ Real(const Tiling& t, int64_t offset) {
    if constexpr (kMasked) {
      const bool* plane = t.mask + offset / t.pitch * t.inner;
      int64_t within = t.inner == 1 ? 0 : offset % t.inner;
#pragma unroll
      for (int lane = 0; lane < V; ++lane) {
        bits |= unsigned(plane[within]) << lane;
        if (++within == t.inner) within = 0;
      }
    }
  }

  __device__ bool operator[](int lane) const { return !kMasked || bits >> lane & 1; }
};

template <typename T, int V>
__device__ inline Fetched<T, V> fetch(const void* tensor, int64_t offset) {
  using Bits = typename Fetched<T, V>::Bits;
  return {__ldg(reinterpret_cast<const Bits*>(static_cast<const T*>(tensor) + offset))};
}

}  // namespace trainops::batchnorm
