// Reduces the lanes of all threads to one result a channel, in a fixed order and with no float
// atomics, so that equal input gives equal bits.
#pragma once

#include "tiling.cuh"

namespace trainops::batchnorm {

template <typename A>
struct alignas(2 * sizeof(A)) Pair {
  A first, second;
};

// `weight` values, summarised by two numbers.
template <typename A>
struct alignas(16) Partial {
  A first, second, weight;
};

// Merges `pieces` partials for each channel of the tile; piece(channel, i) gives one.
// Thread c returns the result for channel c.
template <typename A, typename Merge, typename Piece>
__device__ Partial<A> merge_pieces(int channels, int pieces, Partial<A>* tree, Piece piece) {
  constexpr int kBatch = 8;
  const int helpers = min(kThreads / channels, pieces);
  const int channel = threadIdx.x % channels, helper = threadIdx.x / channels;
  Partial<A> total{};
  for (int start = helper < helpers ? helper : pieces; start < pieces; start += kBatch * helpers) {
    Partial<A> batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int index = start + i * helpers;
      batch[i] = index < pieces ? piece(channel, index) : Partial<A>{};
    }
#pragma unroll
    for (int gap = 1; gap < kBatch; gap *= 2) {
#pragma unroll
      for (int i = 0; i < kBatch; i += 2 * gap) batch[i] = Merge{}(batch[i], batch[i + gap]);
    }
    total = Merge{}(total, batch[0]);
  }
  for (int left = helpers; left > 1;) {
    const int kept = (left + 1) / 2;
    if (helper >= kept && helper < left) tree[threadIdx.x] = total;
    __syncthreads();
    if (helper + kept < left) total = Merge{}(total, tree[threadIdx.x + kept * channels]);
    left = kept;
  }
  return total;
}

// Calls finish(channel, total) once for each channel, in whichever block of its tile ends last.
// A lane that is a Pair weighs as much as the thread's path is long.
template <typename Merge, template <typename> typename Cell, typename A, int V, typename Finish>
__device__ void reduce(const Walk<V, false>& walk, const Cell<A> (&lanes)[V], Workspace workspace,
                       Finish finish) {
  // The padding spreads one thread's lanes over the banks.
  __shared__ Cell<A> cells[V][kThreads + 2];
  __shared__ A weights[kThreads];
  __shared__ Partial<A> tree[kThreads];
  __shared__ bool is_last;
  const Tiling& t = walk.t;

#pragma unroll
  for (int lane = 0; lane < V; ++lane) {
    cells[lane][threadIdx.x] = walk.length ? lanes[lane] : Cell<A>{};
  }
  weights[threadIdx.x] = A(walk.length);
  __syncthreads();
  Partial<A> total =
      merge_pieces<A, Merge>(t.tile_channels, t.down * t.span, tree, [&](int channel, int i) {
        const unsigned row = t.span == 1 ? i : unsigned(i) / t.span;
        const unsigned column = channel * t.span + i - row * t.span;
        const int thread = row * t.across + column / V;
        const Cell<A> cell = cells[column % V][thread];
        if constexpr (std::is_same_v<Cell<A>, Pair<A>>) {
          return Partial<A>{cell.first, cell.second, weights[thread]};
        } else {
          return cell;
        }
      });

  if (t.splits > 1) {
    static_assert(sizeof(Partial<A>) <= kPartialBytes);
    auto* partials =
        reinterpret_cast<Partial<A>*>(workspace.partials) + walk.first_channel * t.splits;
    if (threadIdx.x < t.tile_channels) {
      partials[walk.split * t.tile_channels + threadIdx.x] = total;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      // atomicInc wraps to zero at the last block, ready for the next kernel.
      is_last = atomicInc(&workspace.tickets[walk.tile], t.splits - 1) == t.splits - 1;
      __threadfence();
    }
    __syncthreads();
    if (!is_last) return;
    total = merge_pieces<A, Merge>(t.tile_channels, t.splits, tree, [&](int channel, int i) {
      return partials[i * t.tile_channels + channel];
    });
  }
  if (const int64_t channel = walk.own_channel(); channel >= 0) finish(channel, total);
}

}  // namespace trainops::batchnorm
