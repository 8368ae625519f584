// All four FP8 formats on every target. device.h includes this after the backend, which supplies
// kNativeFp8, native_pack_fp8x2 and native_unpack_fp8x2.
#pragma once

#include "kernels/device/software_fp8.h"

namespace lanecheck::device {

// Rounds to nearest even. Infinities and finite values that are too large saturate; NaN stays NaN.
template <lc_dtype Format>
__device__ __forceinline__ uint16_t pack_fp8x2(float low, float high) {
  if constexpr (kNativeFp8<Format>) {
    return native_pack_fp8x2<Format>(low, high);
  } else {
    return software_narrow_fp8<Format>(low) | software_narrow_fp8<Format>(high) << 8;
  }
}

// x is the low byte.
template <lc_dtype Format>
__device__ __forceinline__ float2 unpack_fp8x2(uint16_t pair) {
  if constexpr (kNativeFp8<Format>) {
    return native_unpack_fp8x2<Format>(pair);
  } else {
    return make_float2(software_widen_fp8<Format>(pair & 0xff), software_widen_fp8<Format>(pair >> 8));
  }
}

// `format` must be one of the four.
__device__ __forceinline__ uint16_t pack_fp8x2(lc_dtype format, float low, float high) {
  if (format == LC_E4M3FN) return pack_fp8x2<LC_E4M3FN>(low, high);
  if (format == LC_E5M2) return pack_fp8x2<LC_E5M2>(low, high);
  if (format == LC_E4M3FNUZ) return pack_fp8x2<LC_E4M3FNUZ>(low, high);
  return pack_fp8x2<LC_E5M2FNUZ>(low, high);
}

__device__ __forceinline__ float2 unpack_fp8x2(lc_dtype format, uint16_t pair) {
  if (format == LC_E4M3FN) return unpack_fp8x2<LC_E4M3FN>(pair);
  if (format == LC_E5M2) return unpack_fp8x2<LC_E5M2>(pair);
  if (format == LC_E4M3FNUZ) return unpack_fp8x2<LC_E4M3FNUZ>(pair);
  return unpack_fp8x2<LC_E5M2FNUZ>(pair);
}

}  // namespace lanecheck::device
