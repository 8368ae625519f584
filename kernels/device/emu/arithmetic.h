// The GPU's conversion and special-function instructions, as reference/numerics models them.
#pragma once

#include "kernels/device/cuda_compat.h"
#include "kernels/plugin.h"
#include "reference/numerics/minifloat.h"
#include "reference/numerics/special_functions.h"

namespace lanecheck::device {

inline float f16_to_float(uint16_t bits) { return widen(F16{bits}); }
inline float bf16_to_float(uint16_t bits) { return widen(BF16{bits}); }

inline uint32_t pack_f16x2(float low, float high) {
  return narrow<F16>(low).bits | uint32_t{narrow<F16>(high).bits} << 16;
}

inline uint32_t pack_bf16x2(float low, float high) {
  return narrow<BF16>(low).bits | uint32_t{narrow<BF16>(high).bits} << 16;
}

// As on the H100, so that the FNUZ formats run the kernels' own software conversion.
template <lc_dtype Format>
constexpr bool kNativeFp8 = Format == LC_E4M3FN || Format == LC_E5M2;

template <lc_dtype Format>
using NativeFp8 = std::conditional_t<Format == LC_E4M3FN, E4M3FN, E5M2>;

template <lc_dtype Format>
uint16_t native_pack_fp8x2(float low, float high) {
  using T = NativeFp8<Format>;
  return narrow<T>(low, Overflow::saturate).bits | narrow<T>(high, Overflow::saturate).bits << 8;
}

template <lc_dtype Format>
float2 native_unpack_fp8x2(uint16_t pair) {
  using T = NativeFp8<Format>;
  return {widen(T{static_cast<uint8_t>(pair)}), widen(T{static_cast<uint8_t>(pair >> 8)})};
}

template <lc_dtype Format>
uint32_t native_fp8x2_to_f16x2(uint16_t pair) {
  const float2 values = native_unpack_fp8x2<Format>(pair);
  return pack_f16x2(values.x, values.y);
}

// f32 has over twice the precision of f16, so double rounding does not occur.
inline uint32_t subtract_f16x2(uint32_t a, uint32_t b) {
  return pack_f16x2(f16_to_float(a) - f16_to_float(b), f16_to_float(a >> 16) - f16_to_float(b >> 16));
}

using lanecheck::approximate_ex2;
using lanecheck::approximate_rcp;
using lanecheck::approximate_rsqrt;

}  // namespace lanecheck::device
