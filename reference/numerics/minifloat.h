#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace lanecheck {

// What a value becomes if it is infinite, or beyond the largest finite one after rounding.
enum class Overflow {
  ieee,      // infinity, or NaN in a format that has none
  saturate,  // the largest finite value of its sign
};

enum class Rounding { nearest_even, toward_zero, down, up, nearest_away };

// The layout of a binary floating-point format. A "code" is a value's raw bits.
struct FloatFormat {
  enum class Specials {
    ieee,  // the top exponent holds the infinities and NaNs
    fn,    // no infinity; the largest magnitude is NaN
    fnuz,  // no infinity; the code of -0 is NaN
  };

  int exponent_bits;
  int fraction_bits;
  int bias;
  Specials specials;

  constexpr int get_width() const { return 1 + exponent_bits + fraction_bits; }
  constexpr int get_min_exponent() const { return 1 - bias; }
  constexpr bool has_infinity() const { return specials == Specials::ieee; }
  constexpr bool has_negative_zero() const { return specials != Specials::fnuz; }

  constexpr uint32_t get_sign_mask() const { return 1U << (get_width() - 1); }
  constexpr uint32_t get_magnitude_mask() const { return get_sign_mask() - 1; }
  constexpr uint32_t get_fraction_mask() const { return (1U << fraction_bits) - 1; }
  constexpr uint32_t get_exponent_mask() const { return get_magnitude_mask() - get_fraction_mask(); }

  // The NaN that conversions and arithmetic produce.
  constexpr uint32_t get_nan_code() const {
    return has_negative_zero() ? get_magnitude_mask() : get_sign_mask();
  }

  // The next code up is what Overflow::ieee gives, in every format.
  constexpr uint32_t get_max_code() const {
    return (has_infinity() ? get_exponent_mask() : get_nan_code()) - 1;
  }

  constexpr bool is_nan(uint32_t code) const {
    if (!has_negative_zero()) return code == get_nan_code();
    return (code & get_magnitude_mask()) > get_max_code() + (has_infinity() ? 1 : 0);
  }

  bool operator==(const FloatFormat&) const = default;
};

inline constexpr FloatFormat kF32Format{8, 23, 127, FloatFormat::Specials::ieee};

template <FloatFormat Format>
struct Minifloat {
  static constexpr FloatFormat kFormat = Format;
  using Bits = std::conditional_t<Format.get_width() == 8, uint8_t, uint16_t>;

  Bits bits;
};

using F16 = Minifloat<FloatFormat{5, 10, 15, FloatFormat::Specials::ieee}>;
using BF16 = Minifloat<FloatFormat{8, 7, 127, FloatFormat::Specials::ieee}>;
using E4M3FN = Minifloat<FloatFormat{4, 3, 7, FloatFormat::Specials::fn}>;
using E5M2 = Minifloat<FloatFormat{5, 2, 15, FloatFormat::Specials::ieee}>;
using E4M3FNUZ = Minifloat<FloatFormat{4, 3, 8, FloatFormat::Specials::fnuz}>;
using E5M2FNUZ = Minifloat<FloatFormat{5, 2, 16, FloatFormat::Specials::fnuz}>;

// Rounds a float or double to `format`, which must have fewer fraction bits than `Real`. Always inlined, so
// that constant arguments fold and loops vectorise.
template <class Real>
[[gnu::always_inline]] constexpr uint32_t round_to_code(FloatFormat format, Real value, Overflow overflow,
                                                        Rounding rounding) {
  using Word = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1;
  constexpr int kBias = std::numeric_limits<Real>::max_exponent - 1;
  constexpr auto kInfinityBits = std::bit_cast<Word>(std::numeric_limits<Real>::infinity());

  const auto bits = std::bit_cast<Word>(value);
  const Word magnitude = bits & (~Word{0} >> 1);
  const bool is_negative = bits != magnitude;
  const bool is_nearest = rounding == Rounding::nearest_even || rounding == Rounding::nearest_away;
  const bool rounds_outward = rounding == (is_negative ? Rounding::down : Rounding::up);

  // With equal biases, the fraction and the exponent field round as one integer.
  const int source_field =
      format.bias == kBias ? 1 : std::max(static_cast<int>(magnitude >> kFractionBits), 1);
  const Word significand = magnitude - (static_cast<Word>(source_field - 1) << kFractionBits);
  const int unbounded_field = source_field - kBias + format.bias;
  const int field = std::max(unbounded_field, 1);
  const int dropped_bits =
      std::min(kFractionBits - format.fraction_bits + field - unbounded_field, kFractionBits + 2);
  const Word half = Word{1} << (dropped_bits - 1);
  const Word tie_increment = rounding == Rounding::nearest_even ? (significand >> dropped_bits) & 1 : 1;
  const Word increment = is_nearest ? half - 1 + tie_increment : rounds_outward ? 2 * half - 1 : 0;
  const Word rounded = (significand + increment) >> dropped_bits;

  // The hidden bit, and any carry out of the rounding, add into the exponent field.
  const bool may_overflow =
      overflow == Overflow::ieee && (is_nearest || rounds_outward || magnitude == kInfinityBits);
  const Word limit = format.get_max_code() + (may_overflow ? 1 : 0);
  const auto code = static_cast<uint32_t>(
      std::min((static_cast<Word>(field - 1) << format.fraction_bits) + rounded, limit));
  if (magnitude > kInfinityBits) return format.get_nan_code();
  if (!format.has_infinity() && code > format.get_max_code()) return format.get_nan_code();
  if (!format.has_negative_zero() && code == 0) return 0;
  return code | (is_negative ? format.get_sign_mask() : 0);
}

// Rounds to nearest even.
template <FloatFormat Format, class Real>
constexpr uint32_t round_to_code(Real value, Overflow overflow) {
  return round_to_code(Format, value, overflow, Rounding::nearest_even);
}

// Rounds to nearest even. Every NaN becomes the format's get_nan_code().
template <class T>
constexpr T narrow(float value, Overflow overflow = Overflow::ieee) {
  return T{static_cast<typename T::Bits>(round_to_code<T::kFormat>(value, overflow))};
}

// Exact, and ignores the bits of `code` above the format's width. As on the H100, a NaN keeps its bits if the
// format has f32's exponent range, and otherwise becomes 0x7fffffff.
[[gnu::always_inline]] constexpr float widen_code(FloatFormat format, uint32_t code) {
  const int extra_bits = kF32Format.fraction_bits - format.fraction_bits;
  if (format.exponent_bits == kF32Format.exponent_bits) return std::bit_cast<float>(code << extra_bits);

  const uint32_t sign = (code & format.get_sign_mask()) << (kF32Format.get_width() - format.get_width());
  const uint32_t magnitude = code & format.get_magnitude_mask();
  const uint32_t rebias = static_cast<uint32_t>(kF32Format.bias - format.bias) << kF32Format.fraction_bits;
  const auto min_subnormal = std::bit_cast<float>(
      rebias - (static_cast<uint32_t>(format.fraction_bits - 1) << kF32Format.fraction_bits));
  const auto subnormal =
      std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * min_subnormal);
  uint32_t bits = magnitude > format.get_fraction_mask() ? (magnitude << extra_bits) + rebias : subnormal;
  if (magnitude > format.get_max_code()) bits = kF32Format.get_exponent_mask();
  const bool is_nan = format.is_nan(code & (format.get_sign_mask() | format.get_magnitude_mask()));
  return std::bit_cast<float>(is_nan ? kF32Format.get_nan_code() : sign | bits);
}

template <class T>
constexpr float widen(T value) {
  return widen_code(T::kFormat, value.bits);
}

}  // namespace lanecheck
