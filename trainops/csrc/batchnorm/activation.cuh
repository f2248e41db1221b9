// The activations and their derivatives. All let NaN through, so that a gradient scaler sees it.
#pragma once

#include "../vectors.cuh"
#include "stages.h"

namespace trainops::batchnorm {

// Each has kernels of its own. Within one, the curve is a branch around a whole vector.
enum class Family { kLinear, kCurved, kPrelu, kFirst };

inline Family family_of(const Activation& activation) {
  if (activation.comes_first) return Family::kFirst;
  if (activation.curve == Curve::kPrelu) return Family::kPrelu;
  return activation.curve == Curve::kLinear ? Family::kLinear : Family::kCurved;
}

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

template <typename Launch>
void with_family(const Activation& activation, Launch launch) {
  switch (family_of(activation)) {
    case Family::kLinear: return launch(Constant<Family::kLinear>{});
    case Family::kCurved: return launch(Constant<Family::kCurved>{});
    case Family::kPrelu: return launch(Constant<Family::kPrelu>{});
    case Family::kFirst: return launch(Constant<Family::kFirst>{});
  }
}

// In float, these err by a few units in the last place of the activation's input.
__device__ inline float exponential(float z) { return __expf(z); }
__device__ inline double exponential(double z) { return exp(z); }
__device__ inline float ratio(float a, float b) { return __fdividef(a, b); }
__device__ inline double ratio(double a, double b) { return a / b; }

// The normal distribution's integral up to z, given exp(-z^2 / 2). Abramowitz and Stegun, 7.1.26:
// erff takes twice as many instructions, which would bound the kernels.
__device__ inline float normal_integral(float z, float bell) {
  const float t = ratio(1.f, fmaf(fabsf(z), 0.231641888f, 1.f));
  float tail = 0.5307027145f;
  for (const float term : {-0.7265760135f, 0.7107068705f, -0.142248368f, 0.127414796f}) {
    tail = fmaf(tail, t, term);
  }
  tail *= t * bell;
  return z < 0 ? tail : 1 - tail;
}
__device__ inline double normal_integral(double z, double) { return normcdf(z); }

template <typename A>
struct Point {
  A value, derivative;  // the compiler drops the one that is not used
};

template <Curve kCurve, typename A>
__device__ inline Point<A> point_on(A z, A slope, A ceiling) {
  if constexpr (kCurve == Curve::kLinear) {
    const A below = slope == 0 ? 0 : z * slope;
    return {z < 0 ? below : z > ceiling ? ceiling : z, z <= 0 ? slope : A(!(z >= ceiling))};
  } else if constexpr (kCurve == Curve::kPrelu) {
    return {z > 0 ? z : z * slope, z > 0 ? 1 : slope};
  } else if constexpr (kCurve == Curve::kSilu) {
    const A s = ratio(A(1), 1 + exponential(-z));
    return {z * s, s * (1 + z * (1 - s))};
  } else if constexpr (kCurve == Curve::kGeluTanh) {  // (1 + tanh(u)) / 2 is sigmoid(2 u)
    const A linear = 1.5957691216057308, cubic = 1.5957691216057308 * 0.044715;
    const A s = ratio(A(1), 1 + exponential(-z * (linear + cubic * z * z)));
    return {z * s, s * (1 + z * (1 - s) * (linear + 3 * cubic * z * z))};
  } else if constexpr (kCurve == Curve::kGelu) {
    const A bell = exponential(z * z * A(-0.5)), integral = normal_integral(z, bell);
    return {z * integral, integral + z * bell * A(0.3989422804014327)};
  } else if constexpr (kCurve == Curve::kHardswish) {
    const A ramp = z * A(1.0 / 6) + A(0.5);
    return {z * fmin(fmax(ramp, A(0)), A(1)), z <= -3 ? 0 : z >= 3 ? 1 : 2 * ramp - A(0.5)};
  } else if constexpr (kCurve == Curve::kElu) {
    const A e = slope * exponential(z);
    return {z > 0 ? z : e - slope, z > 0 ? 1 : e};
  } else {  // Mish: tanh(softplus(z)) is n / (n + 2), and 1 to the last digit from z = 20 on
    const A e = exponential(fmin(z, A(20))), n = e * (e + 2), r = ratio(A(1), n + 2);
    return {z * n * r, n * r + (z > 20 ? 0 : 4 * z * r * e * r * (e + 1))};
  }
}

// A gradient of inf or NaN stops where the activation is flat, as in torch.
template <Curve kCurve, typename A>
__device__ inline A through(A dy, A derivative) {
  constexpr bool kIsFlatSomewhere = kCurve == Curve::kLinear || kCurve == Curve::kHardswish;
  return kIsFlatSomewhere && derivative == 0 ? 0 : dy * derivative;
}

// Calls use(Constant<curve>).
template <Family kFamily, typename Use>
__device__ inline void with_curve(Curve curve, Use use) {
  if constexpr (kFamily == Family::kLinear) {
    use(Constant<Curve::kLinear>{});
  } else if constexpr (kFamily == Family::kPrelu) {
    use(Constant<Curve::kPrelu>{});
  } else {
    if constexpr (kFamily == Family::kFirst) {
      if (curve == Curve::kLinear) return use(Constant<Curve::kLinear>{});
    }
    if (curve == Curve::kSilu) return use(Constant<Curve::kSilu>{});
    if (curve == Curve::kHardswish) return use(Constant<Curve::kHardswish>{});
    if (curve == Curve::kGelu) return use(Constant<Curve::kGelu>{});
    if (curve == Curve::kGeluTanh) return use(Constant<Curve::kGeluTanh>{});
    if (curve == Curve::kElu) return use(Constant<Curve::kElu>{});
    use(Constant<Curve::kMish>{});
  }
}

}  // namespace trainops::batchnorm
