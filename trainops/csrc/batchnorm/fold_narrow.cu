// Forward over few inputs, as in a mobile network's expansions, where a tile's product is too short
// to pay for shared memory and its barriers.
//
// A warp keeps to 32 columns, with their weights in registers. A product sums its depth in any
// order, so a lane brings one chunk of a row as it lies in memory. And the columns are dealt out
// so that a lane's sums of a row make up one chunk of y.
#include <algorithm>

#include "fold_epilogue.cuh"

namespace trainops::batchnorm {
namespace {

// With more blocks or lines, the curved activations spill registers.
constexpr int kWarps = 8, kBlocks = 3, kColumns = 32;
constexpr int kLines = 2, kRows = 8 * kLines;  // a lane has one in eight of a warp's rows

struct Narrow {
  Fold fold;
  Layer layer;
  Kept kept;
  FoldedData data;
  int groups;  // of columns
  int mask_pitch;
};

template <typename T, Epilogue kEpilogue>
__global__ void __launch_bounds__(32 * kWarps, kBlocks) narrow_kernel(const Narrow p) {
  const int64_t rows = p.fold.rows;
  const int inputs = p.fold.inputs, outputs = p.fold.outputs;
  const int lane = threadIdx.x % 32, warp = blockIdx.x * kWarps + threadIdx.x / 32;
  const int walkers = gridDim.x * kWarps / p.groups, walker = warp / p.groups;
  if (walker >= walkers) return;
  const int first_column = warp % p.groups * kColumns, line = lane / 4, within = lane % 4 * kChunk;
  const int column = first_column + within;

  Chunk weights[4] = {};
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const int output = first_column + line / 2 * kChunk + 2 * pair + line % 2;
    if (output >= outputs || within >= inputs) continue;
    weights[pair] = load_chunk(static_cast<const T*>(p.kept.weights) + output * inputs + within);
  }
  const int own = min(first_column + lane, outputs - 1);
  const float2 affine = affine_of(p.layer, p.data.moments, outputs, own, p.kept.biases[own]);
  if (walker == 0) keep_applied<kEpilogue>(p.layer, outputs, first_column + lane);
  float scale[kChunk], shift[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    scale[i] = __shfl_sync(~0u, affine.x, within + i);
    shift[i] = __shfl_sync(~0u, affine.y, within + i);
  }
  const Shape<Family::kCurved, float> shape(p.layer.activation);

  const auto walk = [&](auto finish) {
    // Backwards, to start with the rows that the kernel before left in L2.
    for (int tile = divide_up(rows, kRows) - 1 - walker; tile >= 0; tile -= walkers) {
      const int64_t row = int64_t(tile) * kRows + line;
      const int left = min(rows - row, int64_t(kRows)), own_left = column < outputs ? left : 0;
      const T* const from = static_cast<const T*>(p.data.x) + row * inputs + within;
      const int64_t offset = row * outputs + column;
      Chunk x[kLines] = {}, y[kLines] = {};  // y holds dy at first, if that is given
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        if (8 * i < left && within < inputs) x[i] = load_chunk(from + 8 * i * inputs);
        if (kEpilogue == Epilogue::kThroughCurve && 8 * i < own_left) {
          const T* const dy = static_cast<const T*>(p.data.residual.values);
          y[i] = load_chunk(dy + offset + 8 * i * outputs);
        }
      }
#pragma unroll
      for (int i = 0; i < kLines; i += 2) {
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          float sums[4] = {};
#pragma unroll
          for (int k = 0; k < 4; k += 2) {
            const uint32_t *upper = x[i].word + k, *lower = x[i + 1].word + k;
            multiply_add<T>(sums, {upper[0], lower[0], upper[1], lower[1]}, weights[pair].word[k],
                            weights[pair].word[k + 1]);
          }
#pragma unroll
          for (int down = 0; down < 2; ++down) {
            const auto z = [&](int j) {
              return fmaf(sums[2 * down + j], scale[2 * pair + j], shift[2 * pair + j]);
            };
            uint32_t& cell = y[i + down].word[pair];
            const float2 dy = unpack<T>(cell);
            cell = pack<T>(finish(z(0), dy.x), finish(z(1), dy.y));
          }
        }
      }
      uint8_t* const mask = p.data.mask + row * p.mask_pitch + column / kChunk;
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        if (8 * i >= own_left) break;
        if (kEpilogue == Epilogue::kLinear && shape.slope != 1) {
          const uint8_t bits = activate<T>(y[i], shape.slope, shape.ceiling);
          if (p.data.mask) mask[8 * i * p.mask_pitch] = bits;
        }
        store_chunk(static_cast<T*>(p.data.y) + offset + 8 * i * outputs, y[i]);
      }
    }
  };
  if constexpr (kEpilogue == Epilogue::kLinear) {
    walk([](float z, float) { return z; });
  } else {
    with_curve<Family::kCurved>(p.layer.activation.curve, [&](auto curve) {
      walk([&](float z, float dy) { return on_curve<kEpilogue>(shape, curve, z, dy); });
    });
  }
}

}  // namespace

template <Epilogue kEpilogue>
void launch_narrow(const Fold& fold, const Layer& layer, const Kept& kept, const FoldedData& data) {
  const int groups = divide_up(fold.outputs, kColumns);
  const Narrow p{fold, layer, kept, data, groups, int(mask_pitch(fold.outputs))};
  const int64_t fitting = std::max(1, fold.multiprocessors * kBlocks * kWarps / groups);
  const int blocks = divide_up(std::min(fitting, divide_up(fold.rows, kRows)) * groups, kWarps);
  with_half_type(fold.dtype, [&](auto element) {
    narrow_kernel<decltype(element), kEpilogue><<<blocks, 32 * kWarps, 0, fold.stream>>>(p);
  });
}

// nvcc 13.2 crashes if an alias names their type.
template void launch_narrow<Epilogue::kLinear>(const Fold&, const Layer&, const Kept&,
                                               const FoldedData&);
template void launch_narrow<Epilogue::kCurved>(const Fold&, const Layer&, const Kept&,
                                               const FoldedData&);
template void launch_narrow<Epilogue::kThroughCurve>(const Fold&, const Layer&, const Kept&,
                                                     const FoldedData&);

}  // namespace trainops::batchnorm
