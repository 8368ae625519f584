#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/device/cuda_compat.h"
#include "kernels/plugin.h"

namespace lanecheck::device {

__device__ __forceinline__ float f16_to_float(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

__device__ __forceinline__ float bf16_to_float(uint16_t bits) {
  return __uint_as_float(uint32_t{bits} << 16);
}

__device__ __forceinline__ uint32_t pack_f16x2(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ __forceinline__ uint32_t pack_bf16x2(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

template <lc_dtype Format>
constexpr bool kNativeFp8 =
#if __CUDA_ARCH__ >= 890
    Format == LC_E4M3FN || Format == LC_E5M2;
#else
    false;
#endif

template <lc_dtype Format>
__device__ __forceinline__ uint16_t native_pack_fp8x2(float low, float high) {
  uint16_t pair;
  if constexpr (Format == LC_E4M3FN) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <lc_dtype Format>
__device__ __forceinline__ uint32_t native_fp8x2_to_f16x2(uint16_t pair) {
  uint32_t halves;
  if constexpr (Format == LC_E4M3FN) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(pair));
  }
  return halves;
}

template <lc_dtype Format>
__device__ __forceinline__ float2 native_unpack_fp8x2(uint16_t pair) {
  const uint32_t halves = native_fp8x2_to_f16x2<Format>(pair);
  return __half22float2(reinterpret_cast<const __half2&>(halves));
}

__device__ __forceinline__ uint32_t subtract_f16x2(uint32_t a, uint32_t b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ __forceinline__ float approximate_ex2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float approximate_rcp(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float approximate_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace lanecheck::device
