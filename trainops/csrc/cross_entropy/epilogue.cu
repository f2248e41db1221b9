// Two steps around the head's products, each in place of a dozen small ops. A thread takes one row.
#include "warps.cuh"

namespace trainops::cross_entropy {
namespace {

__device__ inline int64_t row_index() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

template <typename W>
__global__ void __launch_bounds__(kThreads)
    form_kernel(Upstream upstream, const W* guesses, int64_t rows, W window, W* form) {
  const int64_t row = row_index();
  if (row >= rows) return;
  const Terms<W> terms = static_cast<const Terms<W>*>(upstream.terms)[row];
  const W factor = terms.softmax_factor, cell = terms.target_gradient;
  const W guess = guesses ? guesses[row] : terms.peak, above = guess - terms.peak;
  const W scale = factor * exp(above), limit = exp(window) * abs(scale);
  const bool fits = above < window && abs(factor) < limit && abs(cell) < limit;
  const W is_stale = !fits && !(factor == 0 && cell == 0);
  const W gradient = static_cast<const W*>(upstream.gradient)[row * upstream.stride] /
                     *static_cast<const W*>(upstream.divisor);
  form[row] = fits ? guess : terms.peak;
  form[rows + row] = fits ? 1 : factor;
  form[2 * rows + row] = fits ? cell / scale : cell;
  form[3 * rows + row] = (fits ? scale : is_stale) * gradient;
  form[4 * rows + row] = is_stale;
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    cells_kernel(Shard shard, int64_t labels, const Wide<T>* cells, T* gradient) {
  const int64_t row = row_index();
  if (row >= shard.rows) return;
  for (int64_t i = row; i < labels; i += shard.rows) {
    const int64_t column = shard.target[i] - shard.class_start;
    if (column < 0 || column >= shard.width) continue;
    gradient[row * shard.row_stride + column] = narrow<T>(cells[i]);
  }
}

}  // namespace

void gradient_form(bool is_double, const Upstream& upstream, const void* guesses, int64_t rows,
                   double window, void* form, cudaStream_t stream) {
  const auto launch = [&](auto type) {
    using W = decltype(type);
    form_kernel<<<divide_up(rows, kThreads), kThreads, 0, stream>>>(
        upstream, static_cast<const W*>(guesses), rows, W(window), static_cast<W*>(form));
  };
  is_double ? launch(double{}) : launch(float{});
}

void write_cells(const Shard& shard, int64_t labels, const void* cells, void* gradient,
                 cudaStream_t stream) {
  with_type(shard.dtype, [&](auto type) {
    using T = decltype(type);
    cells_kernel<<<divide_up(shard.rows, kThreads), kThreads, 0, stream>>>(
        shard, labels, static_cast<const Wide<T>*>(cells), static_cast<T*>(gradient));
  });
}

}  // namespace trainops::cross_entropy
