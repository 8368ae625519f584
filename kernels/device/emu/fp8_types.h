// The FP8 types and conversion functions of cuda_fp8.h and hip_fp8.h. A vendor's `Converter` supplies
// narrow<Format>(float or double, saturate), narrow_pair<Format>(float2, saturate) and widen<Format>(code).
#pragma once

#include "kernels/device/emu/half.h"

namespace lanecheck::device {

inline uint16_t pack_fp8_codes(uint8_t low, uint8_t high) { return low | high << 8; }

// NOLINTBEGIN(bugprone-reserved-identifier): the member is CUDA's.
template <class Format, class Converter>
struct Fp8 {
  uint8_t __x;

  Fp8() = default;
  explicit Fp8(double value) : __x(Converter::template narrow<Format>(value, /*saturate=*/true)) {}
  explicit operator float() const { return Converter::template widen<Format>(__x); }
  template <class WideFormat>
  explicit operator Half<WideFormat>() const {
    return static_cast<float>(*this);
  }
};

template <class Format, class Converter>
struct Fp8x2 {
  uint16_t __x;

  Fp8x2() = default;
  explicit Fp8x2(float2 pair) : __x(Converter::template narrow_pair<Format>(pair, /*saturate=*/true)) {}
  explicit Fp8x2(double2 pair) : __x(pack_fp8_codes(Scalar(pair.x).__x, Scalar(pair.y).__x)) {}
  template <class WideFormat>
  explicit Fp8x2(Half2<WideFormat> pair) : Fp8x2(float2{pair.x, pair.y}) {}
  explicit operator float2() const { return {widen_element(0), widen_element(1)}; }
  explicit operator Half2<F16>() const { return {widen_element(0), widen_element(1)}; }

 private:
  using Scalar = Fp8<Format, Converter>;
  float widen_element(int index) const { return Converter::template widen<Format>(__x >> 8 * index); }
};

template <class Format, class Converter>
struct Fp8x4 {
  uint32_t __x;

  Fp8x4() = default;
  // HIP converts these one at a time, so they saturate although its pairs do not.
  explicit Fp8x4(float4 values)
      : __x(pack_fp8_codes(Scalar(values.x).__x, Scalar(values.y).__x) |
            uint32_t{pack_fp8_codes(Scalar(values.z).__x, Scalar(values.w).__x)} << 16) {}
  explicit operator float4() const {
    return {widen_element(0), widen_element(1), widen_element(2), widen_element(3)};
  }

 private:
  using Scalar = Fp8<Format, Converter>;
  float widen_element(int index) const { return Converter::template widen<Format>(__x >> 8 * index); }
};
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace lanecheck::device

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names and types.
// `expression` may use Format, `value` and `saturate`.
#define LANECHECK_FP8_NARROWING(prefix, Result, name, Source, expression)                                   \
  inline Result prefix##cvt_##name(Source value, prefix##saturation_t saturation,                           \
                                   prefix##fp8_interpretation_t format) {                                   \
    const bool saturate = static_cast<bool>(saturation);                                                    \
    return lanecheck::device::visit_fp8_format(format,                                                      \
                                               [&]<class Format>(Format) -> Result { return expression; }); \
  }

#define LANECHECK_FP8_CONVERSIONS(prefix, Converter)                                                        \
  using prefix##fp8_storage_t = unsigned char;                                                              \
  using prefix##fp8x2_storage_t = unsigned short;                                                           \
  using prefix##fp8x4_storage_t = unsigned;                                                                 \
  LANECHECK_FP8_NARROWING(prefix, uint8_t, double_to_fp8, double,                                           \
                          Converter::narrow<Format>(value, saturate))                                       \
  LANECHECK_FP8_NARROWING(prefix, uint8_t, float_to_fp8, float, Converter::narrow<Format>(value, saturate)) \
  LANECHECK_FP8_NARROWING(prefix, uint8_t, halfraw_to_fp8, __half_raw,                                      \
                          Converter::narrow<Format>(__half2float(value), saturate))                         \
  LANECHECK_FP8_NARROWING(prefix, uint8_t, bfloat16raw_to_fp8, prefix##bfloat16_raw,                        \
                          Converter::narrow<Format>(__bfloat162float(value), saturate))                     \
  LANECHECK_FP8_NARROWING(prefix, uint16_t, double2_to_fp8x2, double2,                                      \
                          lanecheck::device::pack_fp8_codes(Converter::narrow<Format>(value.x, saturate),   \
                                                            Converter::narrow<Format>(value.y, saturate)))  \
  LANECHECK_FP8_NARROWING(prefix, uint16_t, float2_to_fp8x2, float2,                                        \
                          Converter::narrow_pair<Format>(value, saturate))                                  \
  LANECHECK_FP8_NARROWING(prefix, uint16_t, halfraw2_to_fp8x2, __half2_raw,                                 \
                          Converter::narrow_pair<Format>(__half22float2(value), saturate))                  \
  LANECHECK_FP8_NARROWING(prefix, uint16_t, bfloat16raw2_to_fp8x2, prefix##bfloat162_raw,                   \
                          Converter::narrow_pair<Format>(__bfloat1622float2(value), saturate))              \
  inline __half_raw prefix##cvt_fp8_to_halfraw(uint8_t code, prefix##fp8_interpretation_t format) {         \
    return __half(lanecheck::device::visit_fp8_format(                                                      \
        format, [&]<class Format>(Format) { return Converter::widen<Format>(code); }));                     \
  }                                                                                                         \
  inline __half2_raw prefix##cvt_fp8x2_to_halfraw2(uint16_t pair, prefix##fp8_interpretation_t format) {    \
    return {prefix##cvt_fp8_to_halfraw(pair & 0xff, format).x,                                              \
            prefix##cvt_fp8_to_halfraw(pair >> 8, format).x};                                               \
  }

#define LANECHECK_FP8_TYPES(prefix, name, Format, Converter)                           \
  using prefix##fp8_##name = lanecheck::device::Fp8<lanecheck::Format, Converter>;     \
  using prefix##fp8x2_##name = lanecheck::device::Fp8x2<lanecheck::Format, Converter>; \
  using prefix##fp8x4_##name = lanecheck::device::Fp8x4<lanecheck::Format, Converter>;
// NOLINTEND(bugprone-macro-parentheses)
