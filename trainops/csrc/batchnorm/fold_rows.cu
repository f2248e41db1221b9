// Products with a row of output for each row of input: forward, its recomputation, and dx.
#include <algorithm>

#include "fold_epilogue.cuh"

namespace trainops::batchnorm {
namespace {

// A block keeps to its columns, with eight warps: four down and two across. Each tile's depth
// passes through three slots of shared memory. Its residual follows as one more step, and the
// result leaves through that slot in whole chunks, while the next tile arrives.
constexpr int kThreads = 256, kRows = 128, kDepth = 64, kSlots = 3;
constexpr int kDepthChunks = kDepth / kChunk;

template <int kColumns>
constexpr int kSlotBytes = (kRows + kColumns) * kDepth * 2;

struct Operand {
  const void* values;   // (rows, depth)
  const void* weights;  // (columns, depth)
  int depth;
};

struct Product {
  int64_t rows;
  int columns;
  Operand first, second;  // only dx has a second
  Layer layer;
  const float* biases;
  FoldedData data;
  const float *factors, *units, *constants;
  int64_t mask_pitch;
};

template <Epilogue kEpilogue>
__device__ float4 coefficients_of(const Product& p, int column) {
  if (column >= p.columns) return {};
  if constexpr (kEpilogue == Epilogue::kInputGradient) {
    return {p.factors[column], p.constants[column], p.units[column]};
  }
  const Residual& residual = p.data.residual;
  const float2 own = affine_of(p.layer, p.data.moments, p.columns, column, p.biases[column]);
  if (!residual.moments) return {own.x, own.y, 1};
  const float2 other = affine_of(residual.layer, residual.moments, p.columns, column, 0);
  return {own.x, own.y + other.y, other.x};
}

// Copies a tile of a matrix with `pitch` columns. What lies outside the matrix becomes zero.
template <typename T, int kTileRows, int kChunks>
__device__ void copy_tile(char* to, const void* matrix, int64_t first_row, int64_t rows,
                          int first_column, int pitch) {
  constexpr int kAtOnce = kThreads / kChunks;
  const int chunk = threadIdx.x % kChunks, column = first_column + chunk * kChunk;
  const int within = threadIdx.x / kChunks;
  const int left = column < pitch ? min(rows - first_row - within, int64_t(kTileRows)) : 0;
  const T* from =
      static_cast<const T*>(matrix) + (left > 0 ? (first_row + within) * pitch + column : 0);
  to += swizzled<kChunks>(within, chunk);  // the twist repeats every eight rows
#pragma unroll
  for (int down = 0; down < kTileRows; down += kAtOnce) {
    copy_chunk(to + down * kChunks * 16, from + (down < left ? down * pitch : 0), down < left);
  }
}

template <int kColumns>
constexpr int kBlocks = kColumns == 128 ? 2 : 3;  // on a multiprocessor

template <typename T, int kColumns, Epilogue kEpilogue>
__global__ void __launch_bounds__(kThreads, kBlocks<kColumns>) rows_kernel(const Product p) {
  constexpr int kAcross = kColumns / 16, kChunks = kColumns / kChunk;
  extern __shared__ __align__(16) char slots[];
  __shared__ float4 coefficients[kColumns];

  const int first_column = blockIdx.x * kColumns;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int warp_row = warp / 2 * 32, warp_column = warp % 2 * (kColumns / 2);
  const bool has_columns = first_column + warp_column < p.columns;
  const int first_steps = divide_up(p.first.depth, kDepth);
  const int steps = first_steps + divide_up(p.second.depth, kDepth);
  const void* const given = p.data.residual.values;
  const auto start = [&](int step) {
    return (step < first_steps ? step : step - first_steps) * kDepth;
  };

  // Backwards, to start with the rows that the kernel before left in L2.
  const int last_tile = divide_up(p.rows, kRows) - 1 - blockIdx.y;
  int fetched_tile = last_tile, fetched_step = 0, turn = 0;
  const auto slot = [&](int ahead) {
    return slots + (turn + ahead) % kSlots * kSlotBytes<kColumns>;
  };
  const auto fetch = [&](char* to) {
    const int64_t row = int64_t(fetched_tile) * kRows;
    if (row >= 0 && fetched_step < steps) {
      const Operand operand = fetched_step < first_steps ? p.first : p.second;
      const int column = start(fetched_step);
      copy_tile<T, kRows, kDepthChunks>(to, operand.values, row, p.rows, column, operand.depth);
      copy_tile<T, kColumns, kDepthChunks>(to + kRows * kDepth * 2, operand.weights, first_column,
                                           p.columns, column, operand.depth);
    } else if (row >= 0 && given) {
      copy_tile<T, kRows, kChunks>(to, given, row, p.rows, first_column, p.columns);
    }
    commit_copies();
    if (++fetched_step > steps) fetched_step = 0, fetched_tile -= gridDim.y;
  };
  // Waits for the next slot, and starts to fill the one that has just become free.
  const auto next_slot = [&] {
    await_copies<kSlots - 2>();
    __syncthreads();
    fetch(slot(kSlots - 1));
    char* const ready = slot(0);
    turn = (turn + 1) % kSlots;
    return ready;
  };

  for (int ahead = 0; ahead < kSlots - 1; ++ahead) fetch(slot(ahead));
  if (threadIdx.x < kColumns) {
    coefficients[threadIdx.x] = coefficients_of<kEpilogue>(p, first_column + threadIdx.x);
    if (blockIdx.y == 0) keep_applied<kEpilogue>(p.layer, p.columns, first_column + threadIdx.x);
  }
  const Shape<Family::kCurved, float> shape(p.layer.activation);
  for (int tile = last_tile; tile >= 0; tile -= gridDim.y) {
    float sums[2][kAcross][4] = {};
    // Calls visit(two sums, their row and first column within the tile, their coefficients).
    const auto for_pairs = [&](auto visit) {
#pragma unroll
      for (int across = 0; across < kAcross; ++across) {
        const int column = warp_column + across * 8 + lane % 4 * 2;
        const float4 low = coefficients[column], high = coefficients[column + 1];
#pragma unroll
        for (int down = 0; down < 4; ++down) {
          visit(&sums[down / 2][across][down % 2 * 2], warp_row + down * 8 + lane / 4, column, low,
                high);
        }
      }
    };

    for (int step = 0; step < steps; ++step) {
      const char *values = next_slot(), *weights = values + kRows * kDepth * 2;
      if (kEpilogue == Epilogue::kInputGradient && step == first_steps) {
        for_pairs([&](float* pair, int, int, float4 low, float4 high) {
          pair[0] *= low.x, pair[1] *= high.x;
        });
      }
      const int depth = (step < first_steps ? p.first.depth : p.second.depth) - start(step);
#pragma unroll
      for (int k = 0; k < kDepth / 16; ++k) {
        if (k * 16 >= depth || !has_columns) break;
        uint32_t a[2][4], b[4];
#pragma unroll
        for (int down = 0; down < 2; ++down) {
          const int row = warp_row + down * 16 + lane % 16;
          load_matrices<false>(a[down], values + swizzled<kDepthChunks>(row, 2 * k + lane / 16));
        }
#pragma unroll
        for (int across = 0; across < kAcross; across += 2) {
          const int row = warp_column + across * 8 + lane / 16 * 8 + lane % 8;
          load_matrices<false>(b, weights + swizzled<kDepthChunks>(row, 2 * k + lane / 8 % 2));
#pragma unroll
          for (int down = 0; down < 2; ++down) {
            multiply_add<T>(sums[down][across], a[down], b[0], b[1]);
            multiply_add<T>(sums[down][across + 1], a[down], b[2], b[3]);
          }
        }
      }
    }

    char* const result = next_slot();
    const auto finish_with = [&](auto finish) {
      for_pairs([&](float* pair, int row, int column, float4 low, float4 high) {
        char* const chunk = result + swizzled<kChunks>(row, column / kChunk);
        uint32_t& cell = reinterpret_cast<uint32_t*>(chunk)[column % kChunk / 2];
        const float2 other = unpack<T>(cell);  // read only by those that were given a tile
        cell = pack<T>(finish(pair[0], other.x, low), finish(pair[1], other.y, high));
      });
    };
    if (!has_columns) {
    } else if constexpr (kEpilogue == Epilogue::kInputGradient) {
      finish_with([](float sum, float, float4 c) { return fmaf(sum, c.z, c.y); });
    } else if constexpr (kEpilogue == Epilogue::kLinear) {
      if (given)
        finish_with([](float sum, float r, float4 c) { return fmaf(r, c.z, fmaf(sum, c.x, c.y)); });
      if (!given) finish_with([](float sum, float, float4 c) { return fmaf(sum, c.x, c.y); });
    } else {
      with_curve<Family::kCurved>(p.layer.activation.curve, [&](auto curve) {
        finish_with([&](float sum, float dy, float4 c) {
          return on_curve<kEpilogue>(shape, curve, fmaf(sum, c.x, c.y), dy);
        });
      });
    }
    __syncthreads();

    constexpr int kAtOnce = kThreads / kChunks;
    const int chunk = threadIdx.x % kChunks, column = first_column + chunk * kChunk;
    const int64_t row = int64_t(tile) * kRows + threadIdx.x / kChunks;
    const int left = column < p.columns ? min(p.rows - row, int64_t(kRows)) : 0;
    T* const y = static_cast<T*>(p.data.y) + row * p.columns + column;
#pragma unroll
    for (int down = 0; down < kRows; down += kAtOnce) {
      if (down >= left) break;
      Chunk values = load_chunk(result + swizzled<kChunks>(down + threadIdx.x / kChunks, chunk));
      if (kEpilogue == Epilogue::kLinear && shape.slope != 1) {
        const uint8_t bits = activate<T>(values, shape.slope, shape.ceiling);
        if (p.data.mask) p.data.mask[(row + down) * p.mask_pitch + column / kChunk] = bits;
      }
      store_chunk(y + down * p.columns, values);
    }
  }
}

template <int kColumns, Epilogue kEpilogue>
void launch(const Fold& fold, const Product& p) {
  // One wave of blocks that stay, each with the same number of tiles but for one.
  const int64_t across = divide_up(p.columns, kColumns), tiles = divide_up(p.rows, kRows);
  const int64_t fitting = std::max<int64_t>(1, fold.multiprocessors * kBlocks<kColumns> / across);
  const dim3 grid(across, divide_up(tiles, divide_up(tiles, fitting)));
  with_half_type(fold.dtype, [&](auto element) {
    launch_with_memory<rows_kernel<decltype(element), kColumns, kEpilogue>,
                       kSlots * kSlotBytes<kColumns>>(grid, kThreads, fold.stream, p);
  });
}

template <Epilogue kEpilogue>
void launch_forward(const Fold& fold, const Layer& layer, const Kept& kept,
                    const FoldedData& data) {
  const bool has_residual = kEpilogue == Epilogue::kLinear && data.residual.values;
  if (fold.inputs <= kMostNarrowInputs && !has_residual) {
    return launch_narrow<kEpilogue>(fold, layer, kept, data);
  }
  Product p{fold.rows,   fold.outputs, {data.x, kept.weights, fold.inputs}, {}, layer,
            kept.biases, data};
  p.mask_pitch = mask_pitch(fold.outputs);
  if constexpr (kEpilogue == Epilogue::kLinear) {
    if (fold.outputs % 128 == 0) return launch<128, kEpilogue>(fold, p);
  }
  launch<64, kEpilogue>(fold, p);
}

}  // namespace

void fold_transform(const Fold& fold, const Layer& layer, const Kept& kept,
                    const FoldedData& data) {
  if (layer.activation.curve == Curve::kLinear) {
    return launch_forward<Epilogue::kLinear>(fold, layer, kept, data);
  }
  launch_forward<Epilogue::kCurved>(fold, layer, kept, data);
}

void fold_through_curve(const Fold& fold, const Layer& layer, const Kept& kept,
                        const FoldedData& data) {
  launch_forward<Epilogue::kThroughCurve>(fold, as_applied(layer, fold.outputs), kept, data);
}

void fold_input_gradient(const Fold& fold, const GradientOperands& operands, const void* x,
                         const void* g, void* dx) {
  Product p{fold.rows,
            fold.inputs,
            {x, operands.square, fold.inputs},
            {g, operands.scaled, fold.outputs}};
  p.data.y = dx, p.factors = operands.factors, p.units = operands.units;
  p.constants = operands.constants;
  if (fold.inputs <= 32) return launch<32, Epilogue::kInputGradient>(fold, p);
  if (fold.inputs <= 64) return launch<64, Epilogue::kInputGradient>(fold, p);
  launch<128, Epilogue::kInputGradient>(fold, p);
}

}  // namespace trainops::batchnorm
