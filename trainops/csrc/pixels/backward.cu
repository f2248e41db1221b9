// The coarse gradient, gathered. A thread takes a few classes of one row of logits and one cell
// along x. It visits that cell's pixels in every row that the logits reach, and sums their
// gradients for the cell's two ends. Neighbouring cells then meet in shared memory, so a block's
// last cell is also the next block's first.
#include "gradient.cuh"
#include "resize.cuh"

namespace trainops::pixels {
namespace {

constexpr int kClasses = 8;              // of a thread; with 4, 150 classes take a fifth longer
constexpr int kEnoughThreads = 100'000;  // to fill a GPU

// A block is (chunks of classes, parts of the rows, cells), the first varying fastest.
struct Plan {
  Divisor chunks, parts, class_groups, cells_in_a_row, rows, planes;
  int cells;
  int64_t all_cells;
};

template <typename W>
struct Ends {
  W left[kClasses] = {}, right[kClasses] = {};
};

// Adds `row_share` of the gradients of a cell's `count` pixels. `logits` are those at its ends.
template <typename W>
__device__ void add_row(Ends<W>& sums, const Ends<W>& logits, const Problem& p, const Axis<W>& x,
                        const Factors<W>& f, const W (&smoothing)[kClasses], int first_class,
                        int64_t pixel, int count, int remainder, W row_share) {
  Ends<W> row;
#pragma unroll 2
  for (int i = 0; i < count; ++i, ++pixel, remainder += x.step.value) {
    const PixelTerms<W> terms = f.terms_of(p, pixel);
    const W fraction = x.fraction(remainder);
    const W to_right = terms.share * fraction, to_left = terms.share - to_right;
#pragma unroll
    for (int k = 0; k < kClasses; ++k) {
      const W logit = between(logits.left[k], logits.right[k], fraction);
      const W gradient = f.gradient(terms, logit, smoothing[k], terms.label - first_class == k);
      row.left[k] += to_left * gradient;
      row.right[k] += to_right * gradient;
    }
  }
#pragma unroll
  for (int k = 0; k < kClasses; ++k) {
    sums.left[k] += row_share * row.left[k];
    sums.right[k] += row_share * row.right[k];
  }
}

// The logits at both ends of `cell` in one coarse row, resized along z.
template <typename T, typename W>
__device__ Ends<W> read_ends(const T* row, const Problem& p, const Axis<W>& x, int cell,
                             int first_class, int64_t back, W fraction) {
  const T* left = row + x.left(cell) * p.strides.x + first_class * p.strides.channel;
  const int64_t across = (x.right(cell) - x.left(cell)) * p.strides.x;
  const T* from[kClasses];
  Ends<W> ends;
#pragma unroll
  for (int k = 0; k < kClasses; ++k) {
    from[k] = k == 0 ? left : from[k - 1] + (first_class + k < p.classes ? p.strides.channel : 0);
    ends.left[k] = read_logit(from[k]);
    ends.right[k] = read_logit(from[k] + across);
  }
  if (back != 0) {
#pragma unroll
    for (int k = 0; k < kClasses; ++k) {
      ends.left[k] = between(ends.left[k], read_logit(from[k] + back), fraction);
      ends.right[k] = between(ends.right[k], read_logit(from[k] + across + back), fraction);
    }
  }
  return ends;
}

template <typename T, typename W = Wide<T>>
__global__ void __launch_bounds__(kThreads, sizeof(W) == 4 ? 2 : 1)
    gradient_kernel(Problem p, Axes<W> axes, Plan plan, Upstream upstream, T* gradient,
                    Strides strides) {
  __shared__ W lefts[kClasses][kThreads], rights[kClasses][kThreads];
  const Factors<W> f(p, upstream);

  int64_t slot = threadIdx.x, block = blockIdx.x;
  const int chunk = plan.chunks.split(slot), part = plan.parts.split(slot);
  const int first_class = (plan.class_groups.split(block) * plan.chunks.value + chunk) * kClasses;
  int64_t picture = block * (plan.cells - 1) + slot;
  const bool has_work = slot < plan.cells && picture < plan.all_cells && first_class < p.classes;
  const int cell = plan.cells_in_a_row.split(picture);
  const int y = plan.rows.split(picture), z = plan.planes.split(picture);

  Ends<W> sums;
  const int first_x = axes.x.first_pixel(cell), count = axes.x.first_pixel(cell + 1) - first_x;
  if (has_work && count > 0) {
    W smoothing[kClasses];
#pragma unroll
    for (int k = 0; k < kClasses; ++k) {
      smoothing[k] = f.smoothing(min(first_class + k, p.classes - 1));
    }
    const int remainder = axes.x.remainder(first_x, cell);
    const T* logits = static_cast<const T*>(p.logits) + picture * p.strides.picture;
    // Along an axis that is not resized, a logit reaches only its own pixel, in the later cell.
    const int first_cell_z = z + (p.coarse.z == p.fine.z);
    const int first_cell_y = y + (p.coarse.y == p.fine.y);
    const int middle_z = axes.z.first_pixel(z + 1), end_z = axes.z.first_pixel(z + 2);
    for (int plane = axes.z.first_pixel(first_cell_z); plane < end_z; ++plane) {
      const int cell_z = z + (plane >= middle_z);
      const W fraction_z = axes.z.fraction(axes.z.remainder(plane, cell_z));
      const W share_z = axes.z.share(z, cell_z, fraction_z);
      const T* front = logits + axes.z.left(cell_z) * p.strides.z;
      const int64_t back = (axes.z.right(cell_z) - axes.z.left(cell_z)) * p.strides.z;
      const auto ends_of = [&](int row) {
        return read_ends(front + row * p.strides.y, p, axes.x, cell, first_class, back, fraction_z);
      };
      const int64_t first_pixel = (picture * p.fine.z + plane) * p.fine.y * p.fine.x + first_x;
      Ends<W> bottom = ends_of(axes.y.left(first_cell_y));
#pragma unroll 1
      for (int cell_y = first_cell_y; cell_y <= y + 1; ++cell_y) {
        const Ends<W> top = bottom;
        if (axes.y.right(cell_y) != axes.y.left(cell_y)) bottom = ends_of(axes.y.right(cell_y));
        const int end_y = axes.y.first_pixel(cell_y + 1);
        for (int row = axes.y.first_pixel(cell_y) + part; row < end_y; row += plan.parts.value) {
          const W fraction = axes.y.fraction(axes.y.remainder(row, cell_y));
          Ends<W> ends;
#pragma unroll
          for (int k = 0; k < kClasses; ++k) {
            ends.left[k] = between(top.left[k], bottom.left[k], fraction);
            ends.right[k] = between(top.right[k], bottom.right[k], fraction);
          }
          add_row(sums, ends, p, axes.x, f, smoothing, first_class,
                  first_pixel + int64_t{row} * p.fine.x, count, remainder,
                  share_z * axes.y.share(y, cell_y, fraction));
        }
      }
    }
  }
  const bool is_outer = cell == 0 || cell == p.coarse.x;
#pragma unroll
  for (int k = 0; k < kClasses; ++k) {
    lefts[k][threadIdx.x] = is_outer ? sums.left[k] + sums.right[k] : sums.left[k];
    rights[k][threadIdx.x] = is_outer ? sums.left[k] + sums.right[k] : sums.right[k];
  }
  __syncthreads();

  // This thread writes the logit at the right end of its cell, and the left end of the next.
  if (!has_work || part != 0 || slot == plan.cells - 1 || cell == p.coarse.x) return;
  const W scale = scale_of<W>(upstream);
  const int next_cell = plan.chunks.value * plan.parts.value;
  W totals[kClasses] = {};
#pragma unroll 1
  for (int i = threadIdx.x; i < threadIdx.x + next_cell; i += plan.chunks.value) {
#pragma unroll
    for (int k = 0; k < kClasses; ++k) totals[k] += rights[k][i] + lefts[k][i + next_cell];
  }
  T* to = gradient + picture * strides.picture + first_class * strides.channel + z * strides.z +
          y * strides.y + cell * strides.x;
#pragma unroll
  for (int k = 0; k < kClasses; ++k) {
    if (first_class + k < p.classes) to[k * strides.channel] = narrow<T>(totals[k] * scale);
  }
}

Plan plan_for(const Problem& p) {
  // Lanes that differ in class share their pixels' loads, but scatter those of planar logits.
  const bool follows_planes = p.strides.x < p.strides.channel && p.fine.x < 4 * p.coarse.x;
  const int all_chunks = divide_up(p.classes, kClasses);
  const int class_groups = divide_up(all_chunks, follows_planes ? 1 : 8);
  const int chunks = divide_up(all_chunks, class_groups);
  const int64_t all_cells = p.pictures * p.coarse.z * p.coarse.y * (p.coarse.x + 1);
  int parts = 1;
  while (all_cells * all_chunks * parts < kEnoughThreads && 2 * parts * p.coarse.y <= p.fine.y &&
         4 * parts * chunks <= kThreads) {
    parts *= 2;
  }
  return {Divisor(chunks),         Divisor(parts),      Divisor(class_groups),
          Divisor(p.coarse.x + 1), Divisor(p.coarse.y), Divisor(p.coarse.z),
          kThreads / (chunks * parts), all_cells};
}

}  // namespace

void pixel_gradient(const Problem& p, const Upstream& upstream, void* gradient, Strides strides,
                    cudaStream_t stream) {
  if (p.pictures == 0) return;
  if (p.coarse.z == p.fine.z && p.coarse.y == p.fine.y && p.coarse.x == p.fine.x) {
    return same_size_gradient(p, upstream, gradient, strides, stream);
  }
  const Plan plan = plan_for(p);
  const int64_t blocks = divide_up(plan.all_cells - 1, plan.cells - 1) * plan.class_groups.value;
  with_type(p.dtype, [&](auto type) {
    using T = decltype(type);
    gradient_kernel<T><<<blocks, kThreads, 0, stream>>>(p, Axes<Wide<T>>(p), plan, upstream,
                                                        static_cast<T*>(gradient), strides);
  });
}

}  // namespace trainops::pixels
