#pragma once

#include <cstdint>

#include "reference/numerics/dtype.h"
#include "reference/numerics/minifloat.h"

namespace lanecheck {

[[noreturn]] void throw_unsupported_conversion(DType type);

// Calls `visitor` with a zero of the C++ type that stores `type`: a Minifloat, float or int8_t.
template <class Visitor>
decltype(auto) visit_type(DType type, Visitor&& visitor) {
  switch (type) {
    case DType::f16:
      return visitor(F16{});
    case DType::bf16:
      return visitor(BF16{});
    case DType::f32:
      return visitor(float{});
    case DType::e4m3fn:
      return visitor(E4M3FN{});
    case DType::e5m2:
      return visitor(E5M2{});
    case DType::e4m3fnuz:
      return visitor(E4M3FNUZ{});
    case DType::e5m2fnuz:
      return visitor(E5M2FNUZ{});
    case DType::int8:
      return visitor(int8_t{});
    default:
      throw_unsupported_conversion(type);
  }
}

}  // namespace lanecheck
