#pragma once

#include "kernels/device/cuda_compat.h"
#include "kernels/device/opaque.h"
#include "kernels/device/software_fp8.h"
#include "kernels/plugin.h"

namespace lanecheck::device {

__device__ __forceinline__ float f16_to_float(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

__device__ __forceinline__ float bf16_to_float(uint16_t bits) {
  return __uint_as_float(uint32_t{bits} << 16);
}

// A cast rounds to nearest even on every target.
template <class Narrow>
__device__ __forceinline__ uint32_t pack_by_cast(float low, float high) {
  using Pair = Narrow __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(uint32_t, Pair{static_cast<Narrow>(low), static_cast<Narrow>(high)});
}

// clang would fold a product and its narrowing into v_fma_mixlo_f16 with an addend of +0, which loses the
// sign of a zero.
__device__ __forceinline__ uint32_t pack_f16x2(float low, float high) {
  return pack_by_cast<_Float16>(opaque(low), opaque(high));
}

__device__ __forceinline__ uint32_t pack_bf16x2(float low, float high) {
  return pack_by_cast<__bf16>(low, high);
}

// The same instructions mean FNUZ on one target and OCP on others.
template <lc_dtype Format>
constexpr bool kNativeFp8 =
#if defined(__gfx942__)
    Format == LC_E4M3FNUZ || Format == LC_E5M2FNUZ;
#elif defined(__gfx950__) || defined(__gfx1200__) || defined(__gfx1201__)
    Format == LC_E4M3FN || Format == LC_E5M2;
#else
    false;
#endif

// The instruction does not saturate, and AMD's manuals do not specify it for results that are
// subnormal, -0 or just above the maximum. So it receives only magnitudes in the normal range, which it is
// documented to round to nearest even. The clamp turns NaN into a number; encode_fp8 restores it.
template <lc_dtype Format>
__device__ __forceinline__ uint16_t native_pack_fp8x2(float low, float high) {
  using Layout = Fp8Layout<Format>;
  const auto clamp_to_normal = [](float x) {
    return __builtin_amdgcn_fmed3f(
        fabsf(x), __uint_as_float(Layout::kMinNormal),
        __uint_as_float((Layout::kMaxCode << Layout::kDroppedBits) + Layout::kRebias));
  };
  const uint32_t codes =
      Layout::kFractionBits == 3
          ? __builtin_amdgcn_cvt_pk_fp8_f32(clamp_to_normal(low), clamp_to_normal(high), 0, false)
          : __builtin_amdgcn_cvt_pk_bf8_f32(clamp_to_normal(low), clamp_to_normal(high), 0, false);
  return encode_fp8<Format>(low, [=](uint32_t) { return codes & 0xff; }) |
         encode_fp8<Format>(high, [=](uint32_t) { return codes >> 8 & 0xff; }) << 8;
}

// Exact, since f32 holds every FP8 value.
template <lc_dtype Format>
__device__ __forceinline__ float2 native_unpack_fp8x2(uint16_t pair) {
  const auto values = Fp8Layout<Format>::kFractionBits == 3 ? __builtin_amdgcn_cvt_pk_f32_fp8(pair, false)
                                                            : __builtin_amdgcn_cvt_pk_f32_bf8(pair, false);
  return make_float2(values[0], values[1]);
}

// Within 1 ULP, with subnormals flushed. Their bits are not published, and need not be the H100's.
__device__ __forceinline__ float approximate_ex2(float x) { return __builtin_amdgcn_exp2f(x); }
__device__ __forceinline__ float approximate_rcp(float x) { return __builtin_amdgcn_rcpf(x); }
__device__ __forceinline__ float approximate_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }

}  // namespace lanecheck::device
