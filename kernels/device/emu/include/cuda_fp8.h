#pragma once

#include <cuda_bf16.h>

#include "kernels/device/emu/fp8_types.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

namespace lanecheck::device {

struct CudaFp8Converter {
  template <class Format>
  static uint8_t narrow(double value, bool saturate) {
    return round_to_code<Format::kFormat>(value, saturate ? Overflow::saturate : Overflow::ieee);
  }
  template <class Format>
  static uint16_t narrow_pair(float2 pair, bool saturate) {
    return pack_fp8_codes(narrow<Format>(pair.x, saturate), narrow<Format>(pair.y, saturate));
  }
  template <class Format>
  static float widen(uint8_t code) {
    return lanecheck::widen(Format{code});
  }
};

template <class Visitor>
auto visit_fp8_format(__nv_fp8_interpretation_t format, Visitor visitor) {
  return format == __NV_E4M3 ? visitor(E4M3FN{}) : visitor(E5M2{});
}

}  // namespace lanecheck::device

LANECHECK_FP8_CONVERSIONS(__nv_, lanecheck::device::CudaFp8Converter)
LANECHECK_FP8_TYPES(__nv_, e4m3, E4M3FN, lanecheck::device::CudaFp8Converter)
LANECHECK_FP8_TYPES(__nv_, e5m2, E5M2, lanecheck::device::CudaFp8Converter)
// NOLINTEND(bugprone-reserved-identifier)
