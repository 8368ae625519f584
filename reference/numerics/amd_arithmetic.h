#pragma once

// AMD's division helpers and special functions. docs/numerics.md states the rules. All are branch-free or
// inlined, so that loops over lanes vectorise.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#include "reference/numerics/rounded_arithmetic.h"

namespace lanecheck::amd_arithmetic {

template <class Real>
inline constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1;
template <class Real>
inline constexpr int kBias = std::numeric_limits<Real>::max_exponent - 1;
// The result of an invalid operation.
template <class Real>
inline constexpr Real kDefaultNan = std::bit_cast<Real>(~FloatBits<Real>{0} << (kFractionBits<Real> - 1));

template <class Real>
[[gnu::always_inline]] inline int get_exponent_field(Real value) {
  return static_cast<int>(std::bit_cast<FloatBits<Real>>(value) << 1 >> (kFractionBits<Real> + 1));
}

// What v_div_scale multiplies by, and v_div_fmas undoes.
template <class Real>
inline constexpr Real kDivisionScale = sizeof(Real) == 4 ? 0x1p64 : 0x1p128;

// Whether the quotient is so large or small that v_div_scale scales it: the instruction's lane mask.
template <class Real>
[[gnu::always_inline]] inline bool is_quotient_scaled(Real divisor, Real dividend) {
  constexpr int kLimit = sizeof(Real) == 4 ? 96 : 768;
  return std::abs(get_exponent_field(dividend) - get_exponent_field(divisor)) >= kLimit;
}

// v_div_scale. `operand` is the divisor or the dividend.
template <class Real>
[[gnu::always_inline]] inline Real scale_division_operand(Real operand, Real divisor, Real dividend) {
  constexpr Real kUp = kDivisionScale<Real>;
  constexpr Real kDown = 1 / kUp;
  const int divisor_field = get_exponent_field(divisor);
  const int dividend_field = get_exponent_field(dividend);
  const bool is_divisor_huge = divisor_field >= 2 * kBias<Real> - 1;
  const bool is_operand_tiny = (divisor_field == 0) | (dividend_field <= kFractionBits<Real> + 1);
  const Real common_scale = is_divisor_huge ? kDown : is_operand_tiny ? kUp : 1;

  const bool is_quotient_huge = dividend_field > divisor_field;
  const Real divisor_scale = is_quotient_huge ? kUp : is_divisor_huge ? kDown : 1;
  const Real dividend_scale = is_quotient_huge | is_divisor_huge ? 1 : kUp;
  const Real own_scale = operand == divisor ? divisor_scale : dividend_scale;
  const Real scaled = operand * (is_quotient_scaled(divisor, dividend) ? own_scale : common_scale);
  return (divisor == 0) | (dividend == 0) ? kDefaultNan<Real> : scaled;
}

// The factor by which v_div_fmas multiplies a * b + `addend` before its one rounding, if the lane mask is
// set.
template <class Real>
[[gnu::always_inline]] inline Real get_quotient_scale(Real addend) {
  return get_exponent_field(addend) > kBias<Real> ? kDivisionScale<Real> : 1 / kDivisionScale<Real>;
}

// v_div_fixup, when rounding to nearest.
template <class Real>
[[gnu::always_inline]] inline Real fix_up_quotient(Real quotient, Real divisor, Real dividend) {
  constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
  const bool is_zero = (dividend == 0) | (std::abs(divisor) == kInfinity);
  const bool is_infinite = (divisor == 0) | (std::abs(dividend) == kInfinity);
  const bool underflows =
      get_exponent_field(dividend) - get_exponent_field(divisor) < -(kBias<Real> + kFractionBits<Real>);
  Real magnitude = std::abs(quotient) < kInfinity ? quotient : kInfinity;
  magnitude = is_zero | underflows ? 0 : magnitude;
  magnitude = is_infinite ? kInfinity : magnitude;
  const auto sign = std::bit_cast<FloatBits<Real>>(divisor) ^ std::bit_cast<FloatBits<Real>>(dividend);
  const Real result =
      is_zero & is_infinite ? kDefaultNan<Real> : std::copysign(magnitude, std::bit_cast<Real>(sign));
  return std::isunordered(divisor, dividend) ? dividend + divisor : result;
}

// The special functions are documented to 1 ULP. These are accurate enough in f64 to round to the nearest f32
// in all but rare cases.

[[gnu::always_inline]] inline double compute_exp2(double x) {
  const double limited = x > -200 ? (x < 200 ? x : 200) : -200;
  const double integral = std::nearbyint(limited);
  const double exponent = (limited - integral) * std::numbers::ln2;
  // Taylor's series. The first omitted term is below 2^-41.
  double sum = 1.0 / 3628800;
#pragma GCC unroll 10
  for (const double factorial : {362880, 40320, 5040, 720, 120, 24, 6, 2, 1, 1})
    sum = std::fma(sum, exponent, 1 / factorial);
  // The addition leaves the biased exponent in the low bits.
  const auto scale =
      std::bit_cast<double>(std::bit_cast<uint64_t>(integral + (0x1p52 + kBias<double>)) << 52);
  return std::isnan(x) ? x : sum * scale;
}

// sin(2 pi `turns`), exactly zero at multiples of one half.
inline double compute_sine_of_turns(double turns) {
  const double reduced = std::remainder(turns, 1.0);
  const double folded = std::abs(reduced) > 0.25 ? std::copysign(0.5, reduced) - reduced : reduced;
  return turns == 0 ? turns : std::sin(2 * std::numbers::pi * folded) + 0.0;
}

inline double compute_cosine_of_turns(double turns) {
  return compute_sine_of_turns(0.25 - std::abs(std::remainder(turns, 1.0)));
}

}  // namespace lanecheck::amd_arithmetic
