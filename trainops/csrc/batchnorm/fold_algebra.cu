// The small products between the large ones, in plain fp32: TF32 would not survive their
// cancelling.
#include "channel.cuh"
#include "fold.h"
#include "mma.cuh"

namespace trainops::batchnorm {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / 32;
constexpr int kLines = 4;  // of the result, for each block

template <typename A>
__device__ A sum_over_warp(A value) {
  for (int gap = 16; gap; gap /= 2) value += __shfl_xor_sync(~0u, value, gap);
  return value;
}

__device__ float largest_in_warp(float value) {
  for (int gap = 16; gap; gap /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, gap));
  return value;
}

__device__ float power_of_two_below(float value) {
  return __uint_as_float(__float_as_uint(fmaxf(value, 1e-30f)) & 0x7f800000);
}

// In a fixed order, and to every thread.
__device__ double sum_over_block(double value) {
  __shared__ double warps[kWarps];
  value = sum_over_warp(value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  return sum_over_warp(threadIdx.x % 32 < kWarps ? warps[threadIdx.x % 32] : 0.0);
}

// Threads take four columns each, and as many groups of them as fit share the terms of a sum.
struct Groups {
  int columns, count, own, column;

  __device__ explicit Groups(int columns)
      : columns(columns),
        count(kThreads / (columns / 4)),
        own(threadIdx.x / (columns / 4)),
        column(threadIdx.x % (columns / 4) * 4) {}

  __device__ int first(int terms) const { return own < count ? own : terms; }
  __device__ void put(float* cells, float4 sum) const {
    if (own < count) *reinterpret_cast<float4*>(cells + own * columns + column) = sum;
  }
  __device__ float total(const float* cells, int at) const {
    float sum = 0;
    for (int group = 0; group < count; ++group) sum += cells[group * columns + at];
    return sum;
  }
};

__device__ void add(float4& sum, float factor, float4 value) {
  sum = {fmaf(factor, value.x, sum.x), fmaf(factor, value.y, sum.y), fmaf(factor, value.z, sum.z),
         fmaf(factor, value.w, sum.w)};
}

__device__ float4 load_four(const float* from) { return *reinterpret_cast<const float4*>(from); }

// This block's line of the parts, added up: to each thread its column, and to all the line's sum.
struct Line {
  float product;
  double sum;
};

__device__ Line add_parts(const Parts& parts, int inputs) {
  __shared__ __align__(16) float cells[kThreads * 4];
  const Groups groups(inputs);
  const auto line = [&](int part) { return int64_t(part) * gridDim.x + blockIdx.x; };
  double sum = 0;
  for (int part = threadIdx.x; part < parts.count; part += kThreads) sum += parts.sums[line(part)];
  float4 products{};
#pragma unroll 8
  for (int part = groups.first(parts.count); part < parts.count; part += groups.count) {
    add(products, 1, load_four(parts.products + line(part) * inputs + groups.column));
  }
  groups.put(cells, products);
  sum = sum_over_block(sum);
  return {threadIdx.x < inputs ? groups.total(cells, threadIdx.x) : 0, sum};
}

__global__ void __launch_bounds__(kThreads)
    add_input_parts_kernel(const Fold fold, const Parts parts, float* totals, float* offsets) {
  const Line line = add_parts(parts, fold.inputs);
  if (threadIdx.x < fold.inputs) totals[blockIdx.x * fold.inputs + threadIdx.x] = line.product;
  if (threadIdx.x == 0) offsets[blockIdx.x] = line.sum / fold.rows;
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    fold_moments_kernel(const Fold fold, const float* totals, const PerChannel given,
                        const PerChannel biases, const Kept kept, double tag, double* moments) {
  __shared__ float weights[kLines][kMostFoldedInputs];
  __shared__ __align__(16) float cells[kLines][kThreads * 4];
  const int inputs = fold.inputs, first = blockIdx.x * kLines;
  for (int at = threadIdx.x; at < kLines * inputs; at += kThreads) {
    const T weight = narrow<T>(float(read(given, first * inputs + at, 0)));
    static_cast<T*>(kept.weights)[first * inputs + at] = weight;
    weights[at / inputs][at % inputs] = widen(weight);
  }
  __syncthreads();

  const Groups groups(inputs);
  const float4 offsets = load_four(kept.offsets + groups.column);
  float4 sums[kLines] = {};
#pragma unroll 8
  for (int i = groups.first(inputs); i < inputs; i += groups.count) {
    float4 centred = load_four(totals + i * inputs + groups.column);
    add(centred, -float(fold.rows) * kept.offsets[i], offsets);
#pragma unroll
    for (int line = 0; line < kLines; ++line) add(sums[line], weights[line][i], centred);
  }
#pragma unroll
  for (int line = 0; line < kLines; ++line) groups.put(cells[line], sums[line]);
  __syncthreads();

  const int line = threadIdx.x / 32, channel = first + line;
  if (line >= kLines) return;
  double mean = 0, m2 = 0;
  for (int k = threadIdx.x % 32; k < inputs; k += 32) {
    const float scatter = kept.scatter[channel * inputs + k] = groups.total(cells[line], k);
    const double weight = weights[line][k];
    mean += weight * (double(widen(static_cast<const T*>(kept.shift)[k])) + kept.offsets[k]);
    m2 += weight * scatter;
  }
  mean = sum_over_warp(mean), m2 = sum_over_warp(m2);
  if (threadIdx.x % 32 == 0) {
    kept.biases[channel] = widen(narrow<T>(float(read(biases, channel, 0))));
    kept.means[channel] = mean += kept.biases[channel];
    write_entry(moments, fold.outputs, channel, {fold.rows + tag, mean, m2 < 0 ? 0 : m2});
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    fold_gradient_sums_kernel(const Fold fold, const Layer layer, const Kept kept,
                              const Parts parts, const double* moments, float* products,
                              double* sums, const PerChannel dweight, const PerChannel dbias) {
  const int channel = blockIdx.x, at = channel * fold.inputs + threadIdx.x;
  const Line line = add_parts(parts, fold.inputs);
  const float plain = line.sum;  // as the next kernel reads it
  double weighted = 0;
  if (threadIdx.x < fold.inputs) {
    products[at] = fmaf(-plain, kept.offsets[threadIdx.x], line.product);
    weighted = double(products[at]) * widen(static_cast<const T*>(kept.weights)[at]);
  }
  weighted = sum_over_block(weighted);
  if (threadIdx.x == 0) {
    const Entry whole = read_entry(moments, fold.outputs, channel);
    weighted += plain * (kept.means[channel] - whole.first);
    products[fold.outputs * fold.inputs + channel] = plain;
    write_entry(sums, fold.outputs, channel, {double(fold.rows), plain, weighted});
    write(dweight, channel, weighted * rsqrt(whole.second / whole.count + layer.eps));
    write(dbias, channel, plain);
  }
}

// A block takes kLines input channels.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    fold_weight_gradient_kernel(const Fold fold, const Layer layer, const Kept kept,
                                const T* current, const double* moments, const double* sums,
                                const float* products, const PerChannel dweights,
                                const PerChannel dbiases, const GradientOperands operands,
                                int* receipt) {
  static_assert(kLines == 4 && kMostFoldedOutputs <= kThreads * 4);
  // First a float4 for each output, and then each line's sums.
  __shared__ __align__(16) float cells[kLines][kThreads * 4];
  __shared__ float warp_constants[kLines][kWarps];
  float4* const factors = reinterpret_cast<float4*>(cells);
  const int inputs = fold.inputs, outputs = fold.outputs, first = blockIdx.x * kLines;
  const T* const weights = static_cast<const T*>(kept.weights);
  const auto mean_of = [&](int k) {
    return widen(static_cast<T*>(kept.shift)[k]) + kept.offsets[k];
  };
  const auto four_weights = [&](const T* at) {
    const uint2 words = *reinterpret_cast<const uint2*>(at);
    const float2 low = unpack<T>(words.x), high = unpack<T>(words.y);
    return float4{low.x, low.y, high.x, high.y};
  };
  sign(receipt);

  // A tiny gamma or a wide input would leave each line of `scaled` below fp16's normal numbers.
  float units[kLines] = {1, 1, 1, 1};
  if constexpr (std::is_same_v<T, __half>) {
    __shared__ unsigned largest[kLines];  // as bits, which have the order of the values
    if (threadIdx.x < kLines) largest[threadIdx.x] = 0;
    __syncthreads();
    float own[kLines] = {};
    for (int n = threadIdx.x; n < outputs; n += kThreads) {
      const Entry whole = read_entry(moments, outputs, n);
      const float scale = float(read(layer.weight, n, 1)) *
                          rsqrtf(float(whole.second) / float(whole.count) + float(layer.eps));
      const float4 four = four_weights(current + n * inputs + first);
      const float weight[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        own[line] = fmaxf(own[line], fabsf(scale * weight[line]));
      }
    }
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const float most = largest_in_warp(own[line]);
      if (threadIdx.x % 32 == 0) atomicMax(&largest[line], __float_as_uint(most));
    }
    __syncthreads();
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      units[line] = power_of_two_below(__uint_as_float(largest[line]));
    }
  }

  float constants[kLines] = {};
  for (int n = threadIdx.x; n < outputs; n += kThreads) {
    const Entry whole = read_entry(moments, outputs, n), total = read_entry(sums, outputs, n);
    const float count = total.count,
                inverse = rsqrtf(float(whole.second) / count + float(layer.eps));
    const float scale = float(read(layer.weight, n, 1)) * inverse;
    const float per_deviation = scale * inverse * inverse * float(total.second) / count;
    const float apart = per_deviation * float(kept.means[n] - whole.first);
    const float surplus = products[outputs * inputs + n] - fold.rows / total.count * total.first;
    const float dbias = scale * surplus - fold.rows * apart;
    if (first == 0) write(dbiases, n, dbias);

    const int at = n * inputs + first;
    const float4 own = four_weights(current + at), product = load_four(products + at);
    float4 gradient{}, factor{};
    add(gradient, scale, product);
    add(gradient, -per_deviation, load_four(kept.scatter + at));
    add(factor, -per_deviation, own);
    factors[n] = factor;
    const float weight[] = {own.x, own.y, own.z, own.w};
    const float centred[] = {gradient.x, gradient.y, gradient.z, gradient.w};
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      write(dweights, at + line, fmaf(dbias, mean_of(first + line), centred[line]));
      // Constants come from the rounded operands, so that what should cancel does.
      const T scaled = narrow<T>(scale * weight[line] / units[line]);
      static_cast<T*>(operands.scaled)[(first + line) * outputs + n] = scaled;
      constants[line] -=
          float(total.first) / count * widen(scaled) * units[line] + apart * weight[line];
    }
  }
#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    const float constant = sum_over_warp(constants[line]);
    if (threadIdx.x % 32 == 0) warp_constants[line][threadIdx.x / 32] = constant;
  }
  __syncthreads();

  const Groups groups(inputs);
  float4 square[kLines] = {};
#pragma unroll 16
  for (int n = groups.first(outputs); n < outputs; n += groups.count) {
    const float4 row = four_weights(weights + n * inputs + groups.column), factor = factors[n];
    add(square[0], factor.x, row), add(square[1], factor.y, row);
    add(square[2], factor.z, row), add(square[3], factor.w, row);
  }
  __syncthreads();
#pragma unroll
  for (int line = 0; line < kLines; ++line) groups.put(cells[line], square[line]);
  __syncthreads();

  const int line = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (line >= kLines) return;
  float largest = 0;
  for (int k = lane; k < inputs; k += 32) {
    largest = fmaxf(largest, fabsf(cells[line][k] = groups.total(cells[line], k)));
  }
  // These values are far too small for fp16, so each line is scaled by a power of two.
  const float factor = power_of_two_below(largest_in_warp(largest));
  float constant = lane < kWarps ? warp_constants[line][lane] : 0;
  for (int k = lane; k < inputs; k += 32) {
    const T value = narrow<T>(cells[line][k] / factor);
    static_cast<T*>(operands.square)[(first + line) * inputs + k] = value;
    constant -= widen(value) * factor * mean_of(k);
  }
  constant = sum_over_warp(constant);
  if (lane) return;
  const float unit = line == 0 ? units[0] : line == 1 ? units[1] : line == 2 ? units[2] : units[3];
  operands.factors[first + line] = factor / unit, operands.units[first + line] = unit;
  operands.constants[first + line] = constant;
}

}  // namespace

void fold_moments(const Fold& fold, const Parts& parts, float* totals, PerChannel weights,
                  PerChannel biases, const Kept& kept, double tag, double* moments) {
  add_input_parts_kernel<<<fold.inputs, kThreads, 0, fold.stream>>>(fold, parts, totals,
                                                                    kept.offsets);
  with_half_type(fold.dtype, [&](auto element) {
    fold_moments_kernel<decltype(element)><<<fold.outputs / kLines, kThreads, 0, fold.stream>>>(
        fold, totals, weights, biases, kept, tag, moments);
  });
}

void fold_gradient_sums(const Fold& fold, const Layer& layer, const Kept& kept, const Parts& parts,
                        const double* moments, float* products, double* sums, PerChannel dweight,
                        PerChannel dbias) {
  with_half_type(fold.dtype, [&](auto element) {
    fold_gradient_sums_kernel<decltype(element)><<<fold.outputs, kThreads, 0, fold.stream>>>(
        fold, layer, kept, parts, moments, products, sums, dweight, dbias);
  });
}

void fold_weight_gradient(const Fold& fold, const Layer& layer, const Kept& kept, const void* current,
                          const double* moments, const double* sums, const float* products,
                          PerChannel dweights, PerChannel dbiases, const GradientOperands& operands,
                          int* receipt) {
  with_half_type(fold.dtype, [&](auto element) {
    using T = decltype(element);
    fold_weight_gradient_kernel<T><<<fold.inputs / kLines, kThreads, 0, fold.stream>>>(
        fold, layer, kept, static_cast<const T*>(current), moments, sums, products, dweights,
        dbiases, operands, receipt);
  });
}

}  // namespace trainops::batchnorm
