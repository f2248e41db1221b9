// SGD on the rows of a sparse gradient, in one pass. A warp takes one of its entries.
//
// A row may have several entries, and must decay only once. So one of them is elected to make the
// update, and the others add theirs afterwards.
#undef NDEBUG  // the assertion checks the user's indices
#include <cassert>

#include "warps.cuh"

namespace trainops::cross_entropy {
namespace {

__global__ void __launch_bounds__(kThreads) elect_kernel(RowUpdate u) {
  const int64_t entry = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (entry >= u.gradient.rows) return;
  const int64_t row = u.rows[entry];
  assert(row >= 0 && row < u.weight.rows && "trainops: a sparse gradient has a row out of range");
  u.elected[row] = entry;
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreads) update_kernel(RowUpdate u) {
  const int64_t entry = warp_index(), width = u.weight.width;
  if (entry >= u.gradient.rows || u.elected[u.rows[entry]] != entry) return;
  const T* gradient = static_cast<const T*>(u.gradient.data) + entry * width;
  T *weight = static_cast<T*>(u.weight.data), *velocity = static_cast<T*>(u.velocity);
  const int64_t start = u.rows[entry] * width;
  for (int64_t column = lane_index() * N; column < width; column += kWarp * N) {
    const auto g = load<N>(gradient + column);
    auto w = load<N>(weight + start + column);
    auto v = velocity ? load<N>(velocity + start + column) : Vector<T, N>{};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      v.lane[i] = T(u.momentum) * v.lane[i] + T(u.decay) * w.lane[i] + g.lane[i];
      w.lane[i] -= T(u.rate) * v.lane[i];
    }
    store(weight + start + column, w);
    if (velocity) store(velocity + start + column, v);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) add_others_kernel(RowUpdate u) {
  const int64_t entry = warp_index(), width = u.weight.width;
  if (entry >= u.gradient.rows || u.elected[u.rows[entry]] == entry) return;
  for (int64_t column = lane_index(); column < width; column += kWarp) {
    const T g = static_cast<const T*>(u.gradient.data)[entry * width + column];
    const int64_t cell = u.rows[entry] * width + column;
    atomicAdd(static_cast<T*>(u.weight.data) + cell, -T(u.rate) * g);
    if (u.velocity) atomicAdd(static_cast<T*>(u.velocity) + cell, g);
  }
}

template <typename T>
void launch(const RowUpdate& u, cudaStream_t stream) {
  constexpr int N = kVectorWidth<T>;
  const bool is_aligned = has_vectors(u.weight, u.gradient, N) && uintptr_t(u.velocity) % 16 == 0;
  const auto update = is_aligned ? update_kernel<T, N> : update_kernel<T, 1>;
  elect_kernel<<<divide_up(u.gradient.rows, kThreads), kThreads, 0, stream>>>(u);
  update<<<blocks_for(u.gradient.rows), kThreads, 0, stream>>>(u);
  add_others_kernel<T><<<blocks_for(u.gradient.rows), kThreads, 0, stream>>>(u);
}

}  // namespace

void update_rows(const RowUpdate& update, cudaStream_t stream) {
  (update.weight.dtype == Dtype::kDouble ? launch<double> : launch<float>)(update, stream);
}

}  // namespace trainops::cross_entropy
