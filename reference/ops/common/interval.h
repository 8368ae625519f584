#pragma once

#include "reference/ops/operator.h"

namespace lanecheck {

// The parameter with which a call declares that its kernel converts to bf16 by truncation.
ParameterSpec make_bf16_rounding_spec();
// False too for an operator without that parameter.
bool declares_truncation(const ValidatedCall& call);

// A conversion to a narrower type. It rounds to nearest unless the call declares truncation.
struct Narrowing {
  DType type;
  bool may_truncate = false;
  bool is_unrounded = false;  // See Call::is_unrounded. Saturation still applies.

  Narrowing(DType target_type) : type(target_type) {}
  Narrowing(DType target_type, std::string_view bf16_rounding, const ValidatedCall& call)
      : type(target_type),
        may_truncate(target_type == DType::bf16 && bf16_rounding == "truncate"),
        is_unrounded(call.is_unrounded()) {}

  // A conversion of the same run to another type.
  Narrowing convert_to(DType other_type) const {
    Narrowing narrowing(other_type);
    narrowing.is_unrounded = is_unrounded;
    return narrowing;
  }
  // Whether the result is an f32 value, not a code.
  bool keeps_f32() const { return is_unrounded && (is_fp8(type) || get_traits(type).bit_width == 16); }
};

// An exact value, and the range of results that the allowed arithmetic can compute for it. Rounding is
// monotonic, so rounding both endpoints is exact, and the range widens only if some allowed evaluation gives
// a different result. See docs/bounds.md.
struct Interval {
  double value;
  double low;  // NaN if every evaluation gives NaN
  double high;
  bool may_be_nan;  // whether any evaluation gives NaN

  static Interval make_exact(double value);

  // After an operation in f32 whose relative error is at most `ulps` units of 2^-23 beyond its rounding.
  // Subnormal results may be flushed.
  Interval round_to_f32(double ulps = 0) const;
  // The interval after an optional rounding.
  Interval allow_rounding_to(Narrowing narrowing) const;
  // FP8 and INT8 saturate.
  Bound make_store_bound(Narrowing narrowing) const;
};

Interval operator+(const Interval& a, const Interval& b);
Interval operator-(const Interval& a, const Interval& b);
Interval operator*(const Interval& a, const Interval& b);
Interval operator/(const Interval& a, const Interval& b);  // b does not straddle zero

// The code in a cache of type `cache_type` for y / scale, by a division or by a product with an approximate
// reciprocal. Both y and the quotient may be rounded to the activation type.
Bound make_quantized_bound(const Interval& input, Narrowing activation, const Interval& scale,
                           DType cache_type);

}  // namespace lanecheck
