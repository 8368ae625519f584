// Functions of one lane that both instruction sets have, written so that they vectorise.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "reference/numerics/minifloat.h"

namespace lanecheck::emulator::engine {

// A comparison operator is the set of relations for which it is true.
constexpr uint32_t kLess = 1;
constexpr uint32_t kEqual = 2;
constexpr uint32_t kGreater = 4;
constexpr uint32_t kUnordered = 8;

template <class T>
uint32_t compare_values(T a, T b, uint32_t relations) {
  static_assert(kLess == 1 && kEqual == 1 << 1 && kGreater == 1 << 2 && kUnordered == 1 << 3);
  uint32_t result = a < b ? relations & 1 : relations >> 2 & 1;
  result = a == b ? relations >> 1 & 1 : result;
  if constexpr (std::is_floating_point_v<T>) result = std::isunordered(a, b) ? relations >> 3 : result;
  return result;
}

// T is int32_t or uint32_t.
template <class T>
T extend_low_half(T word) {
  return static_cast<T>(static_cast<uint32_t>(word) << 16) >> 16;
}

// Bit 4a + 2b + c of `table` is the result for the bits a, b and c.
inline uint32_t apply_truth_table(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
  const auto select = [](uint32_t mask, uint32_t if_set, uint32_t if_clear) {
    return if_clear ^ (mask & (if_set ^ if_clear));
  };
  const auto select_by_c = [=](int index) {
    return select(c, 0 - (table >> (index + 1) & 1), 0 - (table >> index & 1));
  };
  return select(a, select(b, select_by_c(6), select_by_c(4)), select(b, select_by_c(2), select_by_c(0)));
}

// `count` is at most 32.
inline uint32_t shift_funnel_right(uint32_t low, uint32_t high, uint32_t count) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> count);
}

// NaN gives 0.
template <class Real>
Real clamp_to_unit_interval(Real value) {
  return value > 0 ? (value < 1 ? value : 1) : 0;
}

// Truncates `value` and saturates it to [min, max]. NaN gives 0.
inline int32_t saturate_to_range(float value, int32_t min, int32_t max) {
  constexpr float kLimit = 0x1p31F;
  const auto word = static_cast<int32_t>(std::abs(value) < kLimit ? value : 0);
  const int32_t clamped = std::min(std::max(word, min), max);
  return value >= kLimit ? max : value <= -kLimit ? min : clamped;
}

inline float widen_bf16(uint32_t word) { return widen_code(BF16::kFormat, word); }
inline uint32_t narrow_to_bf16(float value) { return round_to_code<BF16::kFormat>(value, Overflow::ieee); }

}  // namespace lanecheck::emulator::engine
