#pragma once

// IEEE 754 arithmetic with the rounding mode as an argument. The host's mode must be to nearest.

#include <bit>
#include <cmath>
#include <cstdint>

#include "reference/numerics/minifloat.h"

namespace lanecheck {

template <class Real>
using FloatBits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

// `nearest` + `error`, truncated, with the last bit set if that is inexact. The error of a value that is not
// finite may be NaN.
template <class Real>
[[gnu::always_inline]] inline Real round_to_odd(Real nearest, Real error) {
  const auto bits = std::bit_cast<FloatBits<Real>>(nearest);
  const auto truncated = bits - ((bits ^ std::bit_cast<FloatBits<Real>>(error)) >> (8 * sizeof(Real) - 1));
  return std::abs(error) > 0 ? std::bit_cast<Real>(truncated | 1) : nearest;
}

// a + b, with the last bit set if the sum is inexact. round_to_code then rounds it correctly to any format of
// at most 51 bits. `rounding` only decides the sign of a zero sum.
[[gnu::always_inline]] inline double add_rounding_to_odd(double a, double b, Rounding rounding) {
  const double sum = rounding == Rounding::down ? -(-a - b) : a + b;
  const double rounded_b = sum - a;
  return round_to_odd(sum, (a - (sum - rounded_b)) + (b - rounded_b));
}

// a * b + c for values of f16 or bf16, in a form that round_to_code rounds correctly to those formats. Where
// the result is near a tie, its error is exact when the larger term is taken first.
[[gnu::always_inline]] inline float multiply_add_rounding_to_odd(float a, float b, float c) {
  const float sum = std::fma(a, b, c);
  const float error = std::abs(a * b) < std::abs(c) ? std::fma(a, b, c - sum) : std::fma(a, b, -sum) + c;
  return round_to_odd(sum, error);
}

template <class Real>
[[gnu::always_inline]] inline Real round_to_integral(Real value, Rounding rounding) {
  switch (rounding) {
    case Rounding::toward_zero:
      return std::trunc(value);
    case Rounding::down:
      return std::floor(value);
    case Rounding::up:
      return std::ceil(value);
    case Rounding::nearest_away:
      return std::round(value);
    default:
      return std::nearbyint(value);
  }
}

// Replaces a result by a zero of its sign if it would be below the normal range of `format` after rounding
// with an unbounded exponent. `doubled` is twice the exact result, rounded to `format`.
template <class Real>
[[gnu::always_inline]] inline Real flush_tiny_result(Real value, Real doubled,
                                                     FloatFormat format = kF32Format) {
  const Real min_normal = widen_code(format, format.get_fraction_mask() + 1);
  return std::abs(doubled) < 2 * min_normal ? std::copysign(Real{0}, value) : value;
}

// Replaces a value below the normal range of `format` by a zero of its sign.
template <class Real>
[[gnu::always_inline]] inline Real flush_subnormal(Real value, FloatFormat format = kF32Format) {
  const Real min_normal = widen_code(format, format.get_fraction_mask() + 1);
  return std::abs(value) < min_normal ? std::copysign(Real{0}, value) : value;
}

// IEEE 754's minimumNumber and maximumNumber: -0 is less than +0, and a NaN operand is ignored.
template <class Real>
[[gnu::always_inline]] inline Real select_minimum(Real a, Real b) {
  using Word = FloatBits<Real>;
  const Real tie = std::bit_cast<Real>(std::bit_cast<Word>(a) | std::bit_cast<Word>(b));
  const Real unequal = std::isnan(b) ? a : a < b ? a : b;
  return a == b ? tie : unequal;
}

template <class Real>
[[gnu::always_inline]] inline Real select_maximum(Real a, Real b) {
  return -select_minimum(-a, -b);
}

// Correctly rounded to f64. They do not support Rounding::nearest_away.
double multiply_f64(double a, double b, Rounding rounding);
double multiply_add_f64(double a, double b, double c, Rounding rounding);
double divide_f64(double a, double b, Rounding rounding);
double compute_sqrt_f64(double a, Rounding rounding);

}  // namespace lanecheck
