#include "reference/ops/common/interval.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <functional>

#include "reference/numerics/convert.h"
#include "reference/numerics/store_overflow.h"

namespace lanecheck {
namespace {

constexpr const char* kBf16RoundingName = "bf16_rounding";

void extend_interval(Interval& interval, double result) {
  if (std::isnan(result)) {
    interval.may_be_nan = true;
    return;
  }
  if (!(interval.low <= result)) interval.low = result;
  if (!(interval.high >= result)) interval.high = result;
}

// The operations are monotonic in each operand, so their extremes lie at the corners.
template <class Operation>
Interval combine_intervals(const Interval& a, const Interval& b, Operation operation) {
  Interval result{operation(a.value, b.value), NAN, NAN, a.may_be_nan || b.may_be_nan};
  for (const double x : {a.low, a.high}) {
    for (const double input : {b.low, b.high}) extend_interval(result, operation(x, input));
  }
  return result;
}

Interval narrow_interval(const Interval& x, Narrowing narrowing) {
  const Overflow overflow = get_store_overflow(narrowing.type);
  if (narrowing.keeps_f32()) {
    if (overflow == Overflow::ieee) return x.round_to_f32();
    // The last bit of an unrounded FP8 value is lost.
    const Interval wide = x.round_to_f32(1);
    const double limit = get_max_finite(narrowing.type);
    return {std::clamp(x.value, -limit, limit), std::clamp(wide.low, -limit, limit),
            std::clamp(wide.high, -limit, limit), x.may_be_nan};
  }
  Interval result{round_to(narrowing.type, x.value, overflow), NAN, NAN, x.may_be_nan};
  for (const double endpoint : {x.low, x.high}) {
    const bool is_value = std::bit_cast<uint64_t>(endpoint) == std::bit_cast<uint64_t>(x.value);
    extend_interval(result, is_value ? result.value : round_to(narrowing.type, endpoint, overflow));
    if (narrowing.may_truncate)
      extend_interval(result,
                      widen_bits(DType::bf16, narrow_bits(DType::f32, static_cast<float>(endpoint)) >> 16));
  }
  return result;
}

bool is_power_of_two(const Interval& x) {
  int exponent = 0;
  return x.low == x.high && std::frexp(x.low, &exponent) == 0.5 && std::abs(exponent) < FLT_MAX_EXP - 2;
}

}  // namespace

ParameterSpec make_bf16_rounding_spec() {
  return ParameterSpec::make_choice(kBf16RoundingName, {"nearest", "truncate"},
                                    "truncate widens the bound to allow truncation")
      .mark_as_declaration();
}

bool declares_truncation(const ValidatedCall& call) {
  const Params& params = call.get_params();
  return params.contains(kBf16RoundingName) && params.get_string(kBf16RoundingName) == "truncate";
}

Interval Interval::make_exact(double value) { return {value, value, value, std::isnan(value)}; }

Interval Interval::round_to_f32(double ulps) const {
  const double relative_error = ulps * FLT_EPSILON;
  Interval result = *this;
  for (const double endpoint : {low, high}) {
    const bool is_exact = relative_error == 0 && static_cast<float>(endpoint) == endpoint;
    for (const double sign : {-1.0, 1.0}) {
      // DBL_EPSILON, since the oracle's own rounding could have moved the end across an f32 midpoint.
      if (!is_exact)
        extend_interval(result, static_cast<float>(endpoint * (1 + sign * (relative_error + DBL_EPSILON))));
    }
    if (std::abs(endpoint) < FLT_MIN) extend_interval(result, 0);
  }
  return result;
}

Interval Interval::allow_rounding_to(Narrowing narrowing) const {
  const Interval rounded = narrow_interval(*this, narrowing);
  Interval result = *this;
  extend_interval(result, rounded.low);
  extend_interval(result, rounded.high);
  return result;
}

Bound Interval::make_store_bound(Narrowing narrowing) const {
  const Interval stored = narrow_interval(*this, narrowing);
  const double systematic_error = (stored.low + stored.high - 2 * stored.value) * std::copysign(1.0, value);
  return {value, static_cast<float>(stored.low), static_cast<float>(stored.high),
          static_cast<float>(systematic_error), may_be_nan};
}

Interval operator+(const Interval& a, const Interval& b) { return combine_intervals(a, b, std::plus()); }
Interval operator-(const Interval& a, const Interval& b) { return combine_intervals(a, b, std::minus()); }
Interval operator*(const Interval& a, const Interval& b) {
  return combine_intervals(a, b, std::multiplies());
}
Interval operator/(const Interval& a, const Interval& b) { return combine_intervals(a, b, std::divides()); }

Bound make_quantized_bound(const Interval& input, Narrowing activation, const Interval& scale,
                           DType cache_type) {
  // CUDA's fast division is within 2 ulp, and so is a product with a 1-ulp reciprocal. Both are exact for a
  // power of two, where ties must then go to even.
  constexpr double kDivisionUlps = 2;
  return (input.allow_rounding_to(activation) / scale)
      .round_to_f32(is_power_of_two(scale) ? 0 : kDivisionUlps)
      .allow_rounding_to(activation)
      .make_store_bound(activation.convert_to(cache_type));
}

}  // namespace lanecheck
