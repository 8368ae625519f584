// Integers of any width, held exactly in 128 bits.
#pragma once

#include <algorithm>
#include <cstdint>

#include "reference/emulator/engine/lane_functions.h"
#include "reference/emulator/ptx/syntax/syntax.h"

namespace lanecheck::emulator::ptx::arithmetic {

using Int128 = __int128;
using Uint128 = unsigned __int128;

// `bit_count` is at most 64.
constexpr uint64_t make_low_mask(uint64_t bit_count) {
  return static_cast<uint64_t>((Uint128{1} << bit_count) - 1);
}

struct IntegerFormat {
  IntegerFormat(int bit_count, bool has_sign) : bits(bit_count), is_signed(has_sign) {}
  explicit IntegerFormat(Type type) : IntegerFormat(type.bits, type.is_signed()) {}

  Int128 get_min() const { return is_signed ? -(Int128{1} << (bits - 1)) : 0; }
  Int128 get_max() const { return make_low_mask(is_signed ? bits - 1 : bits); }
  Int128 saturate(Int128 value) const { return std::clamp(value, get_min(), get_max()); }

  // The value of the low `bits` bits of `word`.
  Int128 extend(uint64_t word) const {
    const Int128 value = word & make_low_mask(bits);
    return value > get_max() ? value + 2 * get_min() : value;
  }

  int bits;
  bool is_signed;
};

// Returns `function(T{})` for the T that holds `type` in a row.
template <class Function>
auto visit_integer_type(Type type, Function function) {
  if (type.bits == 64) return type.is_signed() ? function(int64_t{}) : function(uint64_t{});
  return type.is_signed() ? function(int32_t{}) : function(uint32_t{});
}

// The same where signedness does not matter.
template <class Function>
auto visit_word_type(Type type, Function function) {
  return type.bits == 64 ? function(uint64_t{}) : function(uint32_t{});
}

}  // namespace lanecheck::emulator::ptx::arithmetic
