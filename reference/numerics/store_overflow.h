#pragma once

#include "reference/numerics/dtype.h"
#include "reference/numerics/minifloat.h"

namespace lanecheck {

// How an operator converts an out-of-range value when it stores to a tensor of `type`.
constexpr Overflow get_store_overflow(DType type) {
  return is_quantized(type) ? Overflow::saturate : Overflow::ieee;
}

}  // namespace lanecheck
