// The arithmetic of one channel, shared by forward and backward so that both see the same values.
#pragma once

#include "activation.cuh"

namespace trainops::batchnorm {

// A value on its way. A thread stalls only where it converts one, so several loads can overlap.
class Loaded {
 public:
  __device__ Loaded(PerChannel values, int64_t channel)
      : dtype_(values.dtype), is_present_(values.data) {
    if (!is_present_) return;
    if (dtype_ == Dtype::kFloat) {
      low_ = static_cast<const unsigned*>(values.data)[channel];
    } else if (dtype_ == Dtype::kDouble) {
      const uint2 words = static_cast<const uint2*>(values.data)[channel];
      low_ = words.x, high_ = words.y;
    } else {
      low_ = static_cast<const uint16_t*>(values.data)[channel];
    }
  }

  __device__ double or_else(double if_absent) const {
    if (!is_present_) return if_absent;
    if (dtype_ == Dtype::kDouble) return __hiloint2double(high_, low_);
    if (dtype_ == Dtype::kHalf) return widen(__ushort_as_half(low_));
    return __uint_as_float(dtype_ == Dtype::kFloat ? low_ : low_ << 16);
  }

 private:
  unsigned low_ = 0, high_ = 0;
  Dtype dtype_;
  bool is_present_;
};

__device__ inline double read(PerChannel values, int64_t channel, double if_absent) {
  return Loaded(values, channel).or_else(if_absent);
}

__device__ inline void write(PerChannel values, int64_t channel, double value) {
  if (!values.data) return;
  const auto as = [&](auto element) {
    using T = decltype(element);
    static_cast<T*>(values.data)[channel] = narrow<T>(Wide<T>(value));
  };
  switch (values.dtype) {
    case Dtype::kHalf: return as(__half{});
    case Dtype::kBFloat16: return as(__nv_bfloat16{});
    case Dtype::kFloat: return as(float{});
    default: return as(double{});
  }
}

__device__ inline void sign(int* receipt) {
  if (receipt && blockIdx.x == 0 && threadIdx.x == 0) *receipt = 1;
}

// One channel's entries in a row of statistics (see stages.h).
struct Entry {
  double count, first, second;
};

__device__ inline Entry read_entry(const double* row, int64_t channels, int64_t channel) {
  return {row[0], row[1 + channel], row[1 + channels + channel]};
}

__device__ inline void write_entry(double* row, int64_t channels, int64_t channel, Entry entry) {
  if (channel == 0) row[0] = entry.count;
  row[1 + channel] = entry.first;
  row[1 + channels + channel] = entry.second;
}

// z = (x - center) * scale + shift. `center` is the mean rounded to A, and `shift` makes up for
// the rounding, so a mean far above the deviation costs no accuracy.
template <typename A>
struct Affine {
  A center, scale, shift;
  A slope;  // of PReLU

  __device__ A operator()(A x) const { return fma(x - center, scale, shift); }
};

// From the one thread of forward that has the channel.
__device__ inline void keep_applied(const Layer& layer, int64_t channels, int64_t channel,
                                    double weight, double bias) {
  if (layer.applied) layer.applied[channel] = weight, layer.applied[channels + channel] = bias;
}

__host__ __device__ inline Layer as_applied(Layer layer, int64_t channels) {
  if (!layer.applied) return layer;
  layer.weight = {layer.applied, Dtype::kDouble};
  layer.bias = {layer.applied + channels, Dtype::kDouble};
  return layer;
}

template <typename A>
struct Normaliser {
  double weight, bias, inverse_deviation, rounding;
  Affine<A> affine;

  __device__ Normaliser(Entry moments, double weight, double bias, double eps)
      : weight(weight), bias(bias) {
    inverse_deviation = rsqrt(moments.second / fmax(moments.count, 1.0) + eps);
    const double scale = weight * inverse_deviation;
    rounding = moments.first - A(moments.first);
    affine = {A(moments.first), A(scale), A(bias - rounding * scale)};
  }

  __device__ Normaliser(Entry moments, const Layer& layer, int64_t channel)
      : Normaliser(moments, {layer.weight, channel}, {layer.bias, channel}, {layer.slopes, channel},
                   layer.eps) {}

 private:
  __device__ Normaliser(Entry moments, Loaded weight, Loaded bias, Loaded slope, double eps)
      : Normaliser(moments, weight.or_else(1), bias.or_else(0), eps) {
    affine.slope = A(slope.or_else(0));
  }
};

// Of another layer whose output is added, or else the identity.
template <typename A>
__device__ Affine<A> affine_of(const Residual& residual, int64_t channels, int64_t channel) {
  if (!residual.moments) return {0, 1, 0};
  const Entry moments = read_entry(residual.moments, channels, channel);
  return Normaliser<A>(moments, residual.layer, channel).affine;
}

// dx = g * scale + (x - center) * per_deviation + constant
template <typename A>
struct GradientTerms {
  Affine<A> affine;
  A scale, per_deviation, constant;

  __device__ A operator()(A g, A centered) const {
    return fma(g, scale, fma(centered, per_deviation, constant));
  }
};

// As in torch, `weight` is the one that the layer has now.
template <typename A>
__device__ GradientTerms<A> gradient_terms(const Normaliser<A>& n, double weight, Entry sums) {
  const double scale = weight * n.inverse_deviation, factor = -scale / fmax(sums.count, 1.0);
  const double per_deviation = factor * sums.second * n.inverse_deviation * n.inverse_deviation;
  const double constant = fma(-per_deviation, n.rounding, factor * sums.first);
  return {n.affine, A(scale), A(per_deviation), A(constant)};
}

template <typename A>
__device__ GradientTerms<A> gradient_terms(const Layer& layer, const InputGradientData& data,
                                           int64_t channels, int64_t channel) {
  const Loaded weight(layer.weight, channel);
  const Entry sums = data.sums ? read_entry(data.sums, channels, channel) : Entry{};
  const Entry moments = read_entry(data.moments, channels, channel);
  const Normaliser<A> normaliser(moments, as_applied(layer, channels), channel);
  return gradient_terms(normaliser, weight.or_else(1), sums);
}

// An activation's numbers as the kernels use them.
template <Family kFamily, typename A>
struct Shape {
  A slope, ceiling;

  __device__ explicit Shape(const Activation& activation)
      : slope(A(activation.slope)), ceiling(A(activation.ceiling)) {}

  template <typename Chosen>
  __device__ Point<A> at(Chosen, A z, const Affine<A>& affine = {}) const {
    return point_on<Chosen::value>(z, kFamily == Family::kPrelu ? affine.slope : slope, ceiling);
  }

  // What the layer normalises.
  template <typename Chosen>
  __device__ A input(Chosen curve, A x) const {
    return kFamily == Family::kFirst ? at(curve, x).value : x;
  }
};

}  // namespace trainops::batchnorm
