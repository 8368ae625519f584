// The 16-bit types of cuda_fp16.h and cuda_bf16.h, which HIP shares, with their intrinsics.
#pragma once

#include <compare>
#include <utility>

#include "kernels/device/cuda_compat.h"
#include "kernels/device/emu/fast_math.h"
#include "reference/emulator/source/amd_api.h"
#include "reference/numerics/minifloat.h"

namespace lanecheck::device {

// Rounding to odd avoids double rounding when the sum is narrowed.
inline double add_round_to_odd(double a, double b) {
  const double sum = a + b;
  const double b_part = sum - a;
  const double error = (a - (sum - b_part)) + (b - b_part);
  if (!std::isfinite(sum) || error == 0 || std::bit_cast<uint64_t>(sum) % 2 == 1) return sum;
  return std::nextafter(sum, std::copysign(HUGE_VAL, error));
}

// Exact up to 32 bits, and rounded to odd above that.
template <std::integral Integer>
constexpr double convert_to_double(Integer value) {
  if constexpr (sizeof(Integer) <= 4) {
    return value;
  } else {
    const Integer low_bits = value & 0xffffffff;
    return add_round_to_odd(static_cast<double>(value - low_bits), static_cast<double>(low_bits));
  }
}

// Rounds toward zero. CUDA's conversions of 16-bit floats saturate. HIP's are plain casts, which AMD's GPUs
// compute in a wider integer, so an 8-bit or 16-bit result wraps.
template <std::integral Integer>
Integer convert_to_integer(float value) {
  if constexpr (sizeof(Integer) < 4) {
    if (emulator::is_amd_target()) return static_cast<Integer>(convert_saturating<int>(value));
  }
  return convert_saturating<Integer>(value);
}

template <class Format>
struct RawHalf {
  unsigned short x;
};

template <class Format>
struct alignas(4) RawHalf2 {
  unsigned short x, y;
};

// An f32 has over twice their precision, so computing + - * and / in f32 causes no double rounding.
template <class Format>
class Half {
 public:
  Half() = default;
  constexpr Half(RawHalf<Format> raw) : bits_(raw.x) {}
  constexpr Half(float value) : bits_(narrow<Format>(value).bits) {}
  constexpr Half(double value) : bits_(round_to_code<Format::kFormat>(value, Overflow::ieee)) {}
  template <std::integral Integer>
  constexpr Half(Integer value) : Half(convert_to_double(value)) {}

  constexpr operator float() const { return widen(Format{bits_}); }
  constexpr operator RawHalf<Format>() const { return {bits_}; }
  template <std::integral Integer>
    requires(!std::same_as<Integer, bool>)
  operator Integer() const {
    return convert_to_integer<Integer>(float{*this});
  }

  friend Half operator+(Half a, Half b) { return float{a} + float{b}; }
  friend Half operator-(Half a, Half b) { return float{a} - float{b}; }
  friend Half operator*(Half a, Half b) { return float{a} * float{b}; }
  friend Half operator/(Half a, Half b) { return float{a} / float{b}; }
  friend Half operator-(Half a) { return -float{a}; }
  friend Half& operator+=(Half& a, Half b) { return a = a + b; }
  friend Half& operator-=(Half& a, Half b) { return a = a - b; }
  friend Half& operator*=(Half& a, Half b) { return a = a * b; }
  friend Half& operator/=(Half& a, Half b) { return a = a / b; }

 private:
  unsigned short bits_;
};

// The conversions to integers would make the built-in comparisons ambiguous.
template <class Format>
std::partial_ordering operator<=>(Half<Format> a, Half<Format> b) {
  return float{a} <=> float{b};
}
template <class Format>
bool operator==(Half<Format> a, Half<Format> b) {
  return float{a} == float{b};
}

template <class Format>
struct alignas(4) Half2 {
  Half<Format> x, y;

  Half2() = default;
  constexpr Half2(Half<Format> low, Half<Format> high) : x(low), y(high) {}
  constexpr Half2(RawHalf2<Format> raw) : x(RawHalf<Format>{raw.x}), y(RawHalf<Format>{raw.y}) {}
  constexpr operator RawHalf2<Format>() const { return std::bit_cast<RawHalf2<Format>>(*this); }

  friend Half2 operator+(Half2 a, Half2 b) { return {a.x + b.x, a.y + b.y}; }
  friend Half2 operator-(Half2 a, Half2 b) { return {a.x - b.x, a.y - b.y}; }
  friend Half2 operator*(Half2 a, Half2 b) { return {a.x * b.x, a.y * b.y}; }
  friend Half2 operator/(Half2 a, Half2 b) { return {a.x / b.x, a.y / b.y}; }
  friend Half2 operator-(Half2 a) { return {-a.x, -a.y}; }
  friend Half2& operator+=(Half2& a, Half2 b) { return a = a + b; }
  friend Half2& operator-=(Half2& a, Half2 b) { return a = a - b; }
  friend Half2& operator*=(Half2& a, Half2 b) { return a = a * b; }
  friend Half2& operator/=(Half2& a, Half2 b) { return a = a / b; }
};

template <class Format>
Half<Format> narrow_toward_zero(float value) {
  const Half<Format> nearest = value;
  RawHalf<Format> raw = nearest;
  if (std::abs(float{nearest}) > std::abs(value)) --raw.x;
  return raw;
}

// HIP's intrinsics for f16 truncate, whichever rounding mode their name has.
template <std::integral Integer, class Format>
Integer round_to_integer(Half<Format> value, float (*round)(float)) {
  const bool ignores_mode = std::is_same_v<Format, F16> && emulator::is_amd_target();
  return convert_to_integer<Integer>(ignores_mode ? float{value} : round(value));
}

}  // namespace lanecheck::device

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses): these are CUDA's names.
// H is the type and H2 its pair. `name` is how the intrinsics spell the first.
#define LANECHECK_HALF_INTRINSICS(Format, H, H2, name)                                               \
  inline H __float2##name(float x) { return x; }                                                     \
  inline H __float2##name##_rn(float x) { return x; }                                                \
  inline H __float2##name##_rz(float x) { return lanecheck::device::narrow_toward_zero<Format>(x); } \
  inline H __double2##name(double x) { return x; }                                                   \
  inline float __##name##2float(H x) { return x; }                                                   \
  LANECHECK_HALF_INTEGER(H, name, short, short)                                                      \
  LANECHECK_HALF_INTEGER(H, name, ushort, unsigned short)                                            \
  LANECHECK_HALF_INTEGER(H, name, int, int)                                                          \
  LANECHECK_HALF_INTEGER(H, name, uint, unsigned)                                                    \
  LANECHECK_HALF_INTEGER(H, name, ll, long long)                                                     \
  LANECHECK_HALF_INTEGER(H, name, ull, unsigned long long)                                           \
  inline signed char __##name##2char_rz(H x) { return x; }                                           \
  inline unsigned char __##name##2uchar_rz(H x) { return x; }                                        \
  inline unsigned short __##name##_as_ushort(H x) { return std::bit_cast<unsigned short>(x); }       \
  inline short __##name##_as_short(H x) { return std::bit_cast<short>(x); }                          \
  inline H __ushort_as_##name(unsigned short x) { return std::bit_cast<H>(x); }                      \
  inline H __short_as_##name(short x) { return std::bit_cast<H>(x); }                                \
  inline H2 make_##name##2(H low, H high) { return {low, high}; }                                    \
  inline H2 __halves2##name##2(H low, H high) { return {low, high}; }                                \
  inline H2 __##name##2##name##2(H x) { return {x, x}; }                                             \
  inline H2 __float2##name##2_rn(float x) { return {x, x}; }                                         \
  inline H2 __floats2##name##2_rn(float low, float high) { return {low, high}; }                     \
  inline H2 __float22##name##2_rn(float2 pair) { return {pair.x, pair.y}; }                          \
  inline float2 __##name##22float2(H2 pair) { return {pair.x, pair.y}; }                             \
  inline H __low2##name(H2 pair) { return pair.x; }                                                  \
  inline H __high2##name(H2 pair) { return pair.y; }                                                 \
  inline float __low2float(H2 pair) { return pair.x; }                                               \
  inline float __high2float(H2 pair) { return pair.y; }                                              \
  inline H2 __low2##name##2(H2 pair) { return {pair.x, pair.x}; }                                    \
  inline H2 __high2##name##2(H2 pair) { return {pair.y, pair.y}; }                                   \
  inline H2 __lows2##name##2(H2 a, H2 b) { return {a.x, b.x}; }                                      \
  inline H2 __highs2##name##2(H2 a, H2 b) { return {a.y, b.y}; }                                     \
  inline H2 __lowhigh2highlow(H2 pair) { return {pair.y, pair.x}; }                                  \
  LANECHECK_HALF_BINARY(H, H2, hadd, , a + b)                                                        \
  LANECHECK_HALF_BINARY(H, H2, hsub, , a - b)                                                        \
  LANECHECK_HALF_BINARY(H, H2, hmul, , a* b)                                                         \
  LANECHECK_HALF_BINARY(H, H2, hadd, _rn, a + b)                                                     \
  LANECHECK_HALF_BINARY(H, H2, hsub, _rn, a - b)                                                     \
  LANECHECK_HALF_BINARY(H, H2, hmul, _rn, a* b)                                                      \
  LANECHECK_HALF_BINARY(H, H2, hmax, , fmaxf(a, b))                                                  \
  LANECHECK_HALF_BINARY(H, H2, hmin, , fminf(a, b))                                                  \
  inline H __hdiv(H a, H b) { return a / b; }                                                        \
  inline H2 __h2div(H2 a, H2 b) { return a / b; }                                                    \
  inline H __hfma(H a, H b, H c) {                                                                   \
    return lanecheck::device::add_round_to_odd(double{float{a}} * float{b}, float{c});               \
  }                                                                                                  \
  inline H2 __hfma2(H2 a, H2 b, H2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }     \
  inline H __hneg(H x) { return -x; }                                                                \
  inline H2 __hneg2(H2 x) { return -x; }                                                             \
  inline H __habs(H x) { return fabsf(x); }                                                          \
  inline H2 __habs2(H2 pair) { return {__habs(pair.x), __habs(pair.y)}; }                            \
  inline bool __heq(H a, H b) { return a == b; }                                                     \
  inline bool __hne(H a, H b) { return a < b || a > b; }                                             \
  inline bool __hlt(H a, H b) { return a < b; }                                                      \
  inline bool __hle(H a, H b) { return a <= b; }                                                     \
  inline bool __hgt(H a, H b) { return a > b; }                                                      \
  inline bool __hge(H a, H b) { return a >= b; }                                                     \
  inline bool __hisnan(H x) { return std::isnan(float{x}); }                                         \
  inline H hsqrt(H x) { return sqrtf(x); }                                                           \
  inline H hrsqrt(H x) { return rsqrtf(x); }                                                         \
  inline H hrcp(H x) { return 1 / float{x}; }                                                        \
  inline H hexp(H x) { return expf(x); }                                                             \
  inline H hexp2(H x) { return exp2f(x); }

#define LANECHECK_HALF_INTEGER(H, name, integer_name, Integer)      \
  inline H __##integer_name##2##name##_rn(Integer x) { return x; }  \
  inline Integer __##name##2##integer_name##_rz(H x) { return x; }  \
  inline Integer __##name##2##integer_name##_rn(H x) {              \
    return lanecheck::device::round_to_integer<Integer>(x, rintf);  \
  }                                                                 \
  inline Integer __##name##2##integer_name##_rd(H x) {              \
    return lanecheck::device::round_to_integer<Integer>(x, floorf); \
  }                                                                 \
  inline Integer __##name##2##integer_name##_ru(H x) {              \
    return lanecheck::device::round_to_integer<Integer>(x, ceilf);  \
  }

#define LANECHECK_HALF_BINARY(H, H2, name, suffix, result)           \
  inline H __##name##suffix(H a, H b) { return result; }             \
  inline H2 __##name##2##suffix(H2 a, H2 b) {                        \
    return {__##name##suffix(a.x, b.x), __##name##suffix(a.y, b.y)}; \
  }
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses)
