#pragma once

#include "reference/numerics/rows.h"
#include "reference/ops/common/row_math.h"
#include "reference/tensor/tensor.h"

namespace lanecheck {

// Stores `count` f32 values at `index`: rounded to the activation type and, if `destination` is quantised,
// divided by the scale and converted with saturation. Overwrites `values`.
inline void store_row(float* values, int64_t count, DType activation, float scale, const Tensor& destination,
                      int64_t index) {
  if (destination.get_dtype() == activation)
    return narrow_row(activation, values, destination.get_address(index), count);
  round_row(activation, values, count);
  divide_row(values, scale, count);
  narrow_row(destination.get_dtype(), values, destination.get_address(index), count, Overflow::saturate);
}

}  // namespace lanecheck
