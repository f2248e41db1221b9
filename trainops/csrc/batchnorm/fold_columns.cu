// Products that sum over all rows: x^T x in forward, and g^T x in backward.
#include <algorithm>

#include "fold.h"
#include "mma.cuh"

namespace trainops::batchnorm {
namespace {

// A block owns a tile of the result and one of `splits` interleaved shares of the rows, which pass
// through a few slots. A thread alters only chunks that it copied itself, so that needs no barrier.
constexpr int kThreads = 256, kRows = 32, kLeft = 128;
constexpr int kLeftChunks = kLeft / kChunk, kLeftBytes = kRows * kLeft * 2;
constexpr int kLeftCopies = kRows * kLeftChunks / kThreads;
constexpr int kLeastSteps = 8;  // of a block, or else its partial result outweighs its input
constexpr int kSamples = 8;

enum class Left { kInput, kGradient, kGated };

// The left tile, the right tile, and when gated the shortcut's tile and a word of mask a chunk.
template <int kRight, Left kKind>
constexpr int kSlotBytes = kLeftBytes + kRows * kRight * 2 +
                           (kKind == Left::kGated ? kLeftBytes + kLeftCopies * kThreads * 4 : 0);

// Some GPUs give a block only 99 KiB.
template <int kRight, Left kKind>
constexpr int kSlotCount = 4 * kSlotBytes<kRight, kKind> <= 99 * 1024 ? 4 : 3;

struct Product {
  // With few inputs, several rows of x are taken as one, and only the diagonal blocks count.
  int64_t rows, true_rows;
  int left_columns, right_columns, inputs;
  GatedGradient left;
  const void* x;
  void* shift;
  int64_t mask_pitch;
  Parts parts;
};

// The first sample, where all lie close to it. Subtracting that is exact for most values.
template <typename T>
__device__ Chunk choose_shift(const Product& p, int column) {
  Chunk samples[kSamples], shift;
#pragma unroll
  for (int i = 0; i < kSamples; ++i) {
    const int64_t row = (p.true_rows * (2 * i + 1) / (2 * kSamples) + i * i) % p.true_rows;
    samples[i] = load_chunk(static_cast<const T*>(p.x) + row * p.inputs + column % p.inputs);
  }
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const float2 first = unpack<T>(samples[0].word[word]);
    float2 spread{};
#pragma unroll
    for (int i = 1; i < kSamples; ++i) {
      const float2 pair = unpack<T>(samples[i].word[word]);
      spread = {fmaxf(spread.x, fabsf(pair.x - first.x)), fmaxf(spread.y, fabsf(pair.y - first.y))};
    }
    shift.word[word] = pack<T>(4 * spread.x < fabsf(first.x) ? first.x : 0,
                               4 * spread.y < fabsf(first.y) ? first.y : 0);
  }
  return shift;
}

template <typename T>
__device__ void subtract(char* place, const Chunk& shift) {
  if (!(shift.word[0] | shift.word[1] | shift.word[2] | shift.word[3])) return;
  Chunk values = load_chunk(place);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values.word[i] = as_word(__hsub2(as_two<T>(values.word[i]), as_two<T>(shift.word[i])));
  }
  store_chunk(place, values);
}

template <typename T>
__device__ Chunk gated(Chunk dy, const char* shortcut, unsigned mask, float slope) {
  const Chunk other = shortcut ? load_chunk(shortcut) : Chunk{};
  const uint32_t spread = (mask & 0xf) | (mask & 0xf0) << 12;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t sum = as_word(__hadd2(as_two<T>(dy.word[i]), as_two<T>(other.word[i])));
    const uint32_t passes = (spread >> i & 0x00010001) * 0xffff;
    dy.word[i] = slope == 0 ? sum & passes : leaky<T>(sum, passes, slope);
  }
  return dy;
}

template <typename T, int kRight, Left kKind>
__global__ void __launch_bounds__(kThreads, 2) columns_kernel(const Product p) {
  constexpr int kAcross = kRight / 16, kRightChunks = kRight / kChunk;
  constexpr int kSlots = kSlotCount<kRight, kKind>;
  constexpr int kRightCopies = divide_up(kRows * kRightChunks, kThreads);
  constexpr int kShortcutAt = kLeftBytes + kRows * kRight * 2, kMasksAt = kShortcutAt + kLeftBytes;
  extern __shared__ __align__(16) char slots[];

  const int first_right = blockIdx.x * kRight, first_left = blockIdx.y * kLeft;
  const int split = blockIdx.z, splits = gridDim.z;
  const int steps = (divide_up(p.rows, kRows) - split + splits - 1) / splits;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int warp_left = warp / 2 * 32, warp_right = warp % 2 * (kRight / 2);
  const int left_chunk = threadIdx.x % kLeftChunks, left_column = first_left + left_chunk * kChunk;
  const int right_chunk = threadIdx.x % kRightChunks,
            right_column = first_right + right_chunk * kChunk;
  const bool is_diagonal = kKind == Left::kInput && first_left == first_right;  // one tile serves

  const auto slot = [&](int step) { return slots + step % kSlots * kSlotBytes<kRight, kKind>; };
  const auto first_row = [&](int step) { return (int64_t(step) * splits + split) * kRows; };
  // These call visit(copy, the chunk's byte in the slot, row, whether it lies in the matrix).
  const auto for_left = [&](int step, auto visit) {
#pragma unroll
    for (int copy = 0; copy < kLeftCopies; ++copy) {
      const int within = copy * (kThreads / kLeftChunks) + threadIdx.x / kLeftChunks;
      const int64_t row = first_row(step) + within;
      visit(copy, swizzled<kLeftChunks>(within, left_chunk), row,
            row < p.rows && left_column < p.left_columns);
    }
  };
  const auto for_right = [&](int step, auto visit) {
#pragma unroll
    for (int copy = 0; copy < kRightCopies; ++copy) {
      const int within = copy * (kThreads / kRightChunks) + threadIdx.x / kRightChunks;
      const int64_t row = first_row(step) + within;
      if (within >= kRows || is_diagonal) return;
      visit(copy, kLeftBytes + swizzled<kRightChunks>(within, right_chunk), row,
            row < p.rows && right_column < p.right_columns);
    }
  };
  const auto mask_word = [&](int step, int copy) {
    return reinterpret_cast<uint32_t*>(slot(step) + kMasksAt) + copy * kThreads + threadIdx.x;
  };
  const auto fetch = [&](int step) {
    if (step < steps) {
      for_left(step, [&](int copy, int at, int64_t row, bool is_inside) {
        const int64_t offset = is_inside ? row * p.left_columns + left_column : 0;
        copy_chunk(slot(step) + at, static_cast<const T*>(p.left.dy) + offset, is_inside);
        if constexpr (kKind == Left::kGated) {
          const int64_t byte = is_inside ? row * p.mask_pitch + left_column / 32 * 4 : 0;
          copy_word(mask_word(step, copy), p.left.mask + byte, is_inside);
          if (const T* shortcut = static_cast<const T*>(p.left.shortcut_dy)) {
            copy_chunk(slot(step) + kShortcutAt + at, shortcut + offset, is_inside);
          }
        }
      });
      for_right(step, [&](int, int at, int64_t row, bool is_inside) {
        const int64_t offset = is_inside ? row * p.right_columns + right_column : 0;
        copy_chunk(slot(step) + at, static_cast<const T*>(p.x) + offset, is_inside);
      });
    }
    commit_copies();
  };

  for (int step = 0; step < kSlots - 1; ++step) fetch(step);
  Chunk left_shift{}, right_shift{};
  if constexpr (kKind == Left::kInput) {
    left_shift = choose_shift<T>(p, left_column);
    if (!is_diagonal) right_shift = choose_shift<T>(p, right_column);
    if (is_diagonal && split == 0 && threadIdx.x < kLeftChunks && left_column < p.inputs) {
      store_chunk(static_cast<T*>(p.shift) + left_column, left_shift);
    }
  } else if (right_column < p.inputs) {
    right_shift = load_chunk(static_cast<const T*>(p.shift) + right_column);
  }

  float products[2][kAcross][4] = {}, sums[2][4] = {};
  const uint32_t ones = pack<T>(1, 1);
  const bool has_sums = blockIdx.x == 0 && warp_right == 0;
  for (int step = 0; step < steps; ++step) {
    await_copies<kSlots - 2>();
    char* const left = slot(step);
    for_left(step, [&](int copy, int at, int64_t row, bool is_inside) {
      if (kKind == Left::kInput && is_inside) subtract<T>(left + at, left_shift);
      if (kKind == Left::kGated && is_inside) {
        const char* shortcut = p.left.shortcut_dy ? left + kShortcutAt + at : nullptr;
        const unsigned mask = *mask_word(step, copy) >> left_chunk % 4 * 8;
        const Chunk g = gated<T>(load_chunk(left + at), shortcut, mask, p.left.slope);
        store_chunk(left + at, g);
        if (blockIdx.x == 0) {
          store_chunk(static_cast<T*>(p.left.g) + row * p.left_columns + left_column, g);
        }
      }
    });
    for_right(step, [&](int, int at, int64_t, bool is_inside) {
      if (is_inside) subtract<T>(left + at, right_shift);
    });
    __syncthreads();
    fetch(step + kSlots - 1);

    const char* right = is_diagonal ? left : left + kLeftBytes;
#pragma unroll
    for (int k = 0; k < kRows; k += 16) {
      uint32_t a[2][4], b[4];
#pragma unroll
      for (int down = 0; down < 2; ++down) {
        const int chunk = warp_left / kChunk + 2 * down + lane / 8 % 2;
        load_matrices<true>(a[down],
                            left + swizzled<kLeftChunks>(k + lane / 16 * 8 + lane % 8, chunk));
        if (has_sums) multiply_add<T>(sums[down], a[down], ones, ones);
      }
#pragma unroll
      for (int across = 0; across < kAcross; across += 2) {
        const int chunk = warp_right / kChunk + across + lane / 16;
        load_matrices<true>(b, right + swizzled<kRightChunks>(k + lane % 16, chunk));
#pragma unroll
        for (int down = 0; down < 2; ++down) {
          multiply_add<T>(products[down][across], a[down], b[0], b[1]);
          multiply_add<T>(products[down][across + 1], a[down], b[2], b[3]);
        }
      }
    }
  }

#pragma unroll
  for (int down = 0; down < 4; ++down) {
    const int row = first_left + warp_left + down * 8 + lane / 4;
    if (row >= p.left_columns) continue;
    const int64_t line = int64_t(split) * p.left_columns + row;
    const int block_start = kKind == Left::kInput ? row / p.inputs * p.inputs : 0;
    if (has_sums && lane % 4 == 0) p.parts.sums[line] = sums[down / 2][down % 2 * 2];
#pragma unroll
    for (int across = 0; across < kAcross; ++across) {
      const int column = first_right + warp_right + across * 8 + lane % 4 * 2 - block_start;
      const float* pair = &products[down / 2][across][down % 2 * 2];
      if (unsigned(column) < p.inputs) {
        *reinterpret_cast<float2*>(p.parts.products + line * p.inputs + column) = {pair[0],
                                                                                   pair[1]};
      }
    }
  }
}

int rows_taken_as_one(const Fold& fold) {
  int count = std::max(1, kLeft / fold.inputs);
  while (fold.rows % count) --count;
  return count;
}

int right_width(const Fold& fold) { return fold.inputs <= 32 ? 32 : fold.inputs <= 64 ? 64 : 128; }

dim3 grid_of(const Fold& fold, int64_t rows, int left_columns, int right_tiles) {
  const int left_tiles = divide_up(left_columns, kLeft);
  const int64_t fitting = 2 * fold.multiprocessors / (left_tiles * right_tiles);
  const int64_t splits = std::min(fitting, divide_up(rows, kRows * kLeastSteps));
  return dim3(right_tiles, left_tiles, std::max<int64_t>(splits, 1));
}

dim3 input_grid(const Fold& fold) {
  const int count = rows_taken_as_one(fold), columns = count * fold.inputs;
  return grid_of(fold, fold.rows / count, columns, divide_up(columns, kLeft));
}

dim3 gradient_grid(const Fold& fold) {
  return grid_of(fold, fold.rows, fold.outputs, divide_up(fold.inputs, right_width(fold)));
}

template <int kRight, Left kKind>
void launch(const Fold& fold, dim3 grid, const Product& p) {
  with_half_type(fold.dtype, [&](auto element) {
    launch_with_memory<columns_kernel<decltype(element), kRight, kKind>,
                       kSlotCount<kRight, kKind> * kSlotBytes<kRight, kKind>>(grid, kThreads,
                                                                              fold.stream, p);
  });
}

template <Left kKind>
void launch_gradient(const Fold& fold, const Product& p) {
  switch (right_width(fold)) {
    case 32: return launch<32, kKind>(fold, gradient_grid(fold), p);
    case 64: return launch<64, kKind>(fold, gradient_grid(fold), p);
    default: return launch<128, kKind>(fold, gradient_grid(fold), p);
  }
}

}  // namespace

int count_input_parts(const Fold& fold) { return input_grid(fold).z * rows_taken_as_one(fold); }
int count_gradient_parts(const Fold& fold) { return gradient_grid(fold).z; }

void multiply_inputs(const Fold& fold, const void* x, void* shift, const Parts& parts) {
  const int count = rows_taken_as_one(fold), columns = count * fold.inputs;
  launch<kLeft, Left::kInput>(
      fold, input_grid(fold),
      {fold.rows / count, fold.rows, columns, columns, fold.inputs, {x}, x, shift, 0, parts});
}

void multiply_gradient(const Fold& fold, const GatedGradient& gradient, const void* x,
                       const void* shift, const Parts& parts) {
  const Product p{fold.rows,
                  fold.rows,
                  fold.outputs,
                  fold.inputs,
                  fold.inputs,
                  gradient,
                  x,
                  const_cast<void*>(shift),
                  mask_pitch(fold.outputs),
                  parts};
  gradient.mask ? launch_gradient<Left::kGated>(fold, p)
                : launch_gradient<Left::kGradient>(fold, p);
}

}  // namespace trainops::batchnorm
