#pragma once

// The datapath of the H100's special functions, and the most common ones. They are inline and free of
// branches so that loops over them vectorise. Other callers use special_functions.h.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "reference/numerics/minifloat.h"
#include "reference/numerics/special_function_tables.h"

namespace lanecheck::special_function_unit {

inline constexpr int kFractionBits = kF32Format.fraction_bits;
inline constexpr int32_t kOne = 1 << kFractionBits;
inline constexpr int kOffsetBits = 17;
inline constexpr float kNan = std::bit_cast<float>(kF32Format.get_nan_code());
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kMinNormal = std::numeric_limits<float>::min();
inline constexpr float kSubnormalScale = 0x1p24F;

inline bool is_below_normal(float x) { return std::abs(x) < kMinNormal; }

// Half the sum of those partial products of a 17-bit square that weigh at least 2^18, in that unit.
inline int32_t compute_truncated_square(int32_t offset) {
  const int32_t high = offset >> 9;
  const int32_t low = offset & 0x1ff;
  const auto get_cross_term = [=](int bit) { return -(high >> bit & 1) & low >> (9 - bit); };
  return (high * high >> 1) + get_cross_term(1) + get_cross_term(2) + get_cross_term(3) + get_cross_term(4) +
         get_cross_term(5) + get_cross_term(6) + get_cross_term(7);
}

using Squarer = int32_t (*)(int32_t offset);

// The bits of `argument` above `OffsetBits` select the segment.
template <int OffsetBits = kOffsetBits, Squarer Square = compute_truncated_square>
int64_t evaluate_quadratic(const Quadratic* segments, int32_t argument, int32_t square_scale = 1) {
  const int32_t index = argument >> OffsetBits;
  const int32_t offset = argument & ((1 << OffsetBits) - 1);
  const int32_t square = square_scale * Square(offset << (kOffsetBits - OffsetBits));
  return segments[index].c0 + int64_t{segments[index].c1} * offset + int64_t{segments[index].c2 * square};
}

inline int32_t get_exponent(float x) {
  return static_cast<int32_t>(std::bit_cast<uint32_t>(x) >> kFractionBits & 0xff) - kF32Format.bias;
}

inline int32_t get_fraction(float x) { return std::bit_cast<int32_t>(x) & (kOne - 1); }

// The lesser of |x| and `limit`, which a NaN exceeds.
inline float clamp_magnitude(float x, float limit) {
  return std::bit_cast<float>(std::min(std::bit_cast<int32_t>(std::abs(x)), std::bit_cast<int32_t>(limit)));
}

// With a selection instead, the compiler would make the table's loads conditional, and not vectorise them.
inline float merge_nan(int32_t bits, bool is_nan) {
  const int32_t nan_bits = is_nan ? std::bit_cast<int32_t>(kNan) : 0;
  return std::bit_cast<float>((bits | nan_bits) & ~(nan_bits << 31));
}

// significand * 2^(exponent - 23), for a significand in [2^23, 2^24] and a result that does not overflow.
inline float pack_float(int64_t significand, int32_t exponent) {
  const int32_t bits = (exponent + kF32Format.bias - 1) * kOne + static_cast<int32_t>(significand);
  return std::bit_cast<float>(bits < kOne ? 0 : bits);
}

// In fixed point, truncated toward zero. The unit negates in one's complement unless the input is whole.
inline int32_t convert_ex2_argument(float x) {
  const auto fixed = static_cast<int32_t>(x * kOne);
  return fixed + ((fixed & (kOne - 1)) != 0 ? fixed >> 31 : 0);
}

template <Squarer Square = compute_truncated_square>
float evaluate_ex2(float x) {
  // The limits give infinity and 0.
  const int32_t fixed = convert_ex2_argument(std::copysign(clamp_magnitude(x, 128), x));
  const int64_t sum = evaluate_quadratic<kOffsetBits, Square>(kEx2Segments.data(), fixed & (kOne - 1));
  return merge_nan(std::bit_cast<int32_t>(pack_float(sum >> 15, fixed >> kFractionBits)), std::isnan(x));
}

inline float evaluate_rcp(float x) {
  const int64_t sum = evaluate_quadratic<kOffsetBits - 1>(kRcpSegments.data(), get_fraction(x));
  const float magnitude = pack_float(sum >> 15, -get_exponent(x) - 1);
  return std::isnan(x) ? kNan : std::copysign(is_below_normal(x) ? kInfinity : magnitude, x);
}

// The tables of roots span two binades, [1, 4).
inline int32_t get_root_argument(float x) { return get_fraction(x) + (get_exponent(x) & 1) * kOne; }

inline float evaluate_rsqrt(float x) {
  const int32_t argument = get_root_argument(x);
  const int64_t sum = evaluate_quadratic(kRsqrtSegments.data(), argument, 4);
  const auto significand = static_cast<int32_t>(sum >> 16);
  const float result = pack_float(argument == 0 ? 2 * kOne : significand, -(get_exponent(x) >> 1) - 1);
  if (is_below_normal(x)) return std::copysign(kInfinity, x);
  return x == kInfinity ? 0 : x > 0 ? result : kNan;
}

// Toward zero, for `value` in [0, 2^44).
inline float truncate_to_f32(int64_t value) {
  const float high = static_cast<float>(static_cast<int32_t>(value >> 20)) * 0x1p20F;
  const auto low = static_cast<float>(static_cast<int32_t>(value) & 0xfffff);
  const float nearest = high + low;
  return std::bit_cast<float>(std::bit_cast<int32_t>(nearest) - (nearest - high > low ? 1 : 0));
}

// sin(|x| + quadrant_offset * pi / 2), with the sign bit flipped by `sign`.
inline float evaluate_sine(float x, int32_t quadrant_offset, int32_t sign) {
  constexpr float kTurnsPerRadian = 0.15915494F;
  // The product is rounded toward zero. At the clamp, a count of turns is whole.
  const float radians = clamp_magnitude(x, 0x1p30F);
  const auto product_bits = std::bit_cast<uint64_t>(double{radians} * kTurnsPerRadian);
  const auto turns = static_cast<float>(std::bit_cast<double>(product_bits >> 29 << 29));
  // In fixed point, with two bits for the quadrant. Odd quadrants run backward.
  const int32_t angle =
      static_cast<int32_t>((turns - static_cast<float>(static_cast<int32_t>(turns))) * 4 * kOne) +
      quadrant_offset * kOne;
  const int32_t argument = (angle ^ angle << 8 >> 31) & (kOne - 1);
  const float magnitude = truncate_to_f32(evaluate_quadratic(kSinSegments.data(), argument)) * 0x1p-37F;
  const int32_t bits = std::bit_cast<int32_t>(magnitude) | ((angle << 7 ^ sign) & INT32_MIN);
  return merge_nan(bits, !std::isfinite(x));
}

inline float evaluate_sin(float x) { return evaluate_sine(x, 0, std::bit_cast<int32_t>(x)); }
inline float evaluate_cos(float x) { return evaluate_sine(x, 1, 0); }

// tanh has segments for each binade from 2^-8 to 8.
struct TanhBinade {
  int first_segment;
  int dropped_fraction_bits;
  float result_scale;
};

inline constexpr int kMinTanhExponent = -8;
inline constexpr std::array<TanhBinade, 11> kTanhBinades{{{0, 6, 0x1p-45F},
                                                          {1, 6, 0x1p-44F},
                                                          {2, 6, 0x1p-43F},
                                                          {3, 5, 0x1p-42F},
                                                          {5, 5, 0x1p-41F},
                                                          {7, 4, 0x1p-40F},
                                                          {11, 4, 0x1p-39F},
                                                          {15, 4, 0x1p-38F},
                                                          {19, 3, 0x1p-37F},
                                                          {27, 2, 0x1p-39F},
                                                          {43, 3, 0x1p-39F}}};

inline float evaluate_tanh(float x) {
  const int32_t binade_index = get_exponent(x) - kMinTanhExponent;
  const int32_t clamped_index = std::min<int32_t>(std::max(binade_index, 0), kTanhBinades.size() - 1);
  const TanhBinade& binade = kTanhBinades[clamped_index];
  const int32_t argument =
      (binade.first_segment << kOffsetBits) + (get_fraction(x) >> binade.dropped_fraction_bits);
  const float magnitude =
      truncate_to_f32(evaluate_quadratic(kTanhSegments.data(), argument)) * binade.result_scale;
  // Outside the table, the result is x or 1.
  const int32_t table_mask = binade_index == clamped_index ? -1 : 0;
  const int32_t bits = (std::bit_cast<int32_t>(magnitude) & table_mask) |
                       (std::bit_cast<int32_t>(clamp_magnitude(x, 1)) & ~table_mask);
  return merge_nan(bits | (std::bit_cast<int32_t>(x) & INT32_MIN), std::isnan(x));
}

// Without .ftz, ptxas scales a subnormal operand or result before and after the unit.

inline float evaluate_ex2_with_subnormals(float x) {
  const bool is_subnormal_result = x < -126;
  const float power = evaluate_ex2(is_subnormal_result ? x / 2 : x);
  return is_subnormal_result ? power * power : power;
}

inline float evaluate_rsqrt_with_subnormals(float x) {
  const bool is_scaled = is_below_normal(x);
  const float root = evaluate_rsqrt(x * (is_scaled ? kSubnormalScale : 1)) * (is_scaled ? 0x1p12F : 1);
  return std::isnan(root) ? kNan : root;
}

}  // namespace lanecheck::special_function_unit
