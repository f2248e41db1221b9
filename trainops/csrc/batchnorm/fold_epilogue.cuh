// What the folded products do with their sums.
#pragma once

#include "channel.cuh"
#include "fold.h"
#include "mma.cuh"

namespace trainops::batchnorm {

enum class Epilogue { kLinear, kCurved, kThroughCurve, kInputGradient };  // the last two: backward

// (scale, shift), in float: doubles would take longer than the product on most GPUs.
__device__ inline float2 affine_of(const Layer& layer, const double* moments, int channels,
                                   int channel, float bias) {
  const Entry entry = read_entry(moments, channels, channel);
  const float variance = float(entry.second) / float(entry.count);
  const float scale = float(read(layer.weight, channel, 1)) * rsqrtf(variance + float(layer.eps));
  return {scale, float(read(layer.bias, channel, 0)) - float(entry.first - bias) * scale};
}

template <Epilogue kEpilogue>
__device__ void keep_applied(const Layer& layer, int channels, int channel) {
  if (kEpilogue >= Epilogue::kThroughCurve || !layer.applied || channel >= channels) return;
  keep_applied(layer, channels, channel, read(layer.weight, channel, 1),
               read(layer.bias, channel, 0));
}

// Applies a linear activation, two values at a time. Returns their bits of the mask.
template <typename T>
__device__ uint8_t activate(Chunk& z, float slope, float ceiling) {
  const Two<T> zero = as_two<T>(0), limit = as_two<T>(pack<T>(ceiling, ceiling));
  const Two<T> top = isnan(ceiling) ? as_two<T>(pack<T>(INFINITY, INFINITY)) : limit;
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Two<T> pair = as_two<T>(z.word[i]);
    const uint32_t passes = __hgtu2_mask(pair, zero) & __hltu2_mask(pair, limit);
    bits |= passes & 0x00100001 << i;
    if (slope == 0) {
      z.word[i] = as_word(__hmin2_nan(__hmax2_nan(pair, zero), top));
    } else {
      z.word[i] = leaky<T>(z.word[i], passes, slope);
    }
  }
  return bits | bits >> 16;
}

// For a curved activation at z: its value, or `dy` through it.
template <Epilogue kEpilogue, typename Chosen>
__device__ float on_curve(const Shape<Family::kCurved, float>& shape, Chosen curve, float z,
                          float dy) {
  const Point<float> point = shape.at(curve, z);
  if constexpr (kEpilogue == Epilogue::kCurved) return point.value;
  return through<Chosen::value>(dy, point.derivative);
}

// Forward and its recomputation, for up to this many inputs and no residual.
constexpr int kMostNarrowInputs = 32;
template <Epilogue kEpilogue>
void launch_narrow(const Fold& fold, const Layer& layer, const Kept& kept, const FoldedData& data);

}  // namespace trainops::batchnorm
