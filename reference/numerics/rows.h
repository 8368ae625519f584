#pragma once

// Vectorised conversions of n contiguous values, at any alignment, with the types and bits of convert.h.
// `in` and `out` must not overlap.

#include <cstdint>

#include "reference/numerics/dtype.h"
#include "reference/numerics/minifloat.h"

namespace lanecheck {

void widen_row(DType type, const void* in, float* out, int64_t n);
void narrow_row(DType type, const float* in, void* out, int64_t n, Overflow overflow = Overflow::ieee);

// Narrows under Overflow::ieee and widens again, in place.
void round_row(DType type, float* values, int64_t n);

}  // namespace lanecheck
