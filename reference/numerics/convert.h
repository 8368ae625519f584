#pragma once

// Conversions of one value to and from a type chosen at run time: any float type, or int8.
// Other types are refused. int8 rounds to nearest even, clamps to [-128, 127] and turns NaN into 0.

#include <cstdint>

#include "reference/numerics/dtype.h"
#include "reference/numerics/minifloat.h"

namespace lanecheck {

// Bits above the type's width are ignored.
float widen_bits(DType type, uint32_t bits);

// Bits above the type's width are zero. f32 keeps the bits of a NaN.
uint32_t narrow_bits(DType type, float value, Overflow overflow = Overflow::ieee);

// The type's nearest value, ties to even, in one rounding.
double round_to(DType type, double value, Overflow overflow = Overflow::ieee);

double get_max_finite(DType type);

// The gap between the type's values in the binade of |value|, so at a power of two the gap above it.
// In a float type it goes on growing past the largest value, and is infinite at infinity and NaN.
double get_ulp(DType type, double value);

}  // namespace lanecheck
