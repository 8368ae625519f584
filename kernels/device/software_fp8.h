// FP8 conversions for GPUs that lack the instruction or the format. They share nothing with
// reference/numerics, with which the tests compare them.
#pragma once

#include "kernels/device/cuda_compat.h"
#include "kernels/plugin.h"

namespace lanecheck::device {

template <lc_dtype Format>
struct Fp8Layout {
  static_assert(Format >= LC_E4M3FN && Format <= LC_E5M2FNUZ, "not an FP8 format");
  static constexpr bool kFnuz = Format == LC_E4M3FNUZ || Format == LC_E5M2FNUZ;
  static constexpr uint32_t kFractionBits = Format == LC_E4M3FN || Format == LC_E4M3FNUZ ? 3 : 2;
  static constexpr uint32_t kBias = (kFractionBits == 3 ? 7 : 15) + (kFnuz ? 1 : 0);
  static constexpr uint32_t kSign = 0x80;
  static constexpr uint32_t kMaxCode = kFnuz ? 0x7f : Format == LC_E4M3FN ? 0x7e : 0x7b;
  static constexpr uint32_t kNan = kFnuz ? 0x80 : 0x7f;

  // Bit patterns in f32.
  static constexpr uint32_t kDroppedBits = 23 - kFractionBits;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  static constexpr uint32_t kMinNormal = kRebias + (1U << 23);
  static constexpr uint32_t kInfinity = 0x7f800000;
  // The power of two whose ulp is the format's minimum subnormal.
  static constexpr uint32_t kSubnormalAnchor = kMinNormal + (kDroppedBits << 23);
};

// The code of `value`. encode_normal(bits) encodes a magnitude that is not below the format's normal
// range.
template <lc_dtype Format, class NormalCode>
__device__ __forceinline__ uint32_t encode_fp8(float value, NormalCode encode_normal) {
  using Layout = Fp8Layout<Format>;
  const uint32_t sign = (__float_as_uint(value) >> 24) & Layout::kSign;
  const uint32_t magnitude = __float_as_uint(fabsf(value));
  // Both are computed, since selects are cheaper than divergent branches.
  const uint32_t subnormal_code =
      __float_as_uint(fabsf(value) + __uint_as_float(Layout::kSubnormalAnchor)) - Layout::kSubnormalAnchor;
  const uint32_t normal_code = encode_normal(magnitude);
  const uint32_t code = magnitude < Layout::kMinNormal ? subnormal_code : normal_code;
  const uint32_t signed_code = Layout::kFnuz && code == 0 ? 0 : sign | code;
  return magnitude > Layout::kInfinity ? Layout::kNan : signed_code;
}

// Rounds to nearest even. Infinities and finite values that are too large saturate; NaN stays NaN.
template <lc_dtype Format>
__device__ __forceinline__ uint32_t software_narrow_fp8(float value) {
  using Layout = Fp8Layout<Format>;
  return encode_fp8<Format>(value, [](uint32_t magnitude) {
    const uint32_t lowest_kept_bit = (magnitude >> Layout::kDroppedBits) & 1;
    const uint32_t rounding_bias = (1U << (Layout::kDroppedBits - 1)) - 1;
    return min((magnitude - Layout::kRebias + rounding_bias + lowest_kept_bit) >> Layout::kDroppedBits,
               uint32_t{Layout::kMaxCode});
  });
}

template <lc_dtype Format>
__device__ __forceinline__ float software_widen_fp8(uint32_t code) {
  using Layout = Fp8Layout<Format>;
  const uint32_t sign = (code & Layout::kSign) << 24;
  const uint32_t magnitude = code & (Layout::kSign - 1);
  if (Format == LC_E5M2 && magnitude == Layout::kMaxCode + 1)
    return __uint_as_float(sign | Layout::kInfinity);
  if (code == Layout::kNan || magnitude > Layout::kMaxCode) return __uint_as_float(0x7fffffff);

  if (magnitude >> Layout::kFractionBits != 0) {
    return __uint_as_float(sign | ((magnitude << Layout::kDroppedBits) + Layout::kRebias));
  }
  const float subnormal =
      __uint_as_float(Layout::kSubnormalAnchor + magnitude) - __uint_as_float(Layout::kSubnormalAnchor);
  return __uint_as_float(sign | __float_as_uint(subnormal));
}

}  // namespace lanecheck::device
