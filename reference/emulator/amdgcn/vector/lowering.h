// What the families of the vector ALU share.
#pragma once

#include <fmt/format.h>

#include <string>
#include <vector>

#include "reference/emulator/amdgcn/decoder.h"
#include "reference/emulator/amdgcn/instructions/instructions.h"
#include "reference/emulator/engine/lane_functions.h"

namespace lanecheck::emulator::amdgcn {

using DecodeFunction = std::function<void(Decoder& decoder)>;

// Registers `decode` for "v_" followed by each of `names`.
[[gnu::cold, gnu::noinline]] void add_opcodes(OpcodeTable& table, const std::vector<std::string>& names,
                                              const DecodeFunction& decode);

// One instruction, whose operands are the statement's in their order.
struct LanewiseForm {
  OperandType result_type;
  std::vector<OperandType> source_types;
  Handler handler;
  DataFlow flow{};
  uint64_t immediate = 0;

  void operator()(Decoder& decoder) const;
};

// The same with the scalar handler, for rare instructions.
struct ScalarForm {
  OperandType result_type;
  std::vector<OperandType> source_types;
  LaneFunction function;
  DataFlow flow{};

  void operator()(Decoder& decoder) const;
};

// The statement's first sources.
std::vector<Register> decode_sources(Decoder& decoder, const std::vector<OperandType>& types);
// Rejects the statement if the source has abs or neg. The caller interprets op_sel.
Register decode_unmodified_source(Decoder& decoder, size_t index, OperandType type, int word = 0);
// 0 if the modifier is absent.
uint32_t take_bit_list(Decoder& decoder, std::string_view name);

void emit_lane_function(Decoder& decoder, Register destination, const std::vector<Register>& sources,
                        LaneFunction function, DataFlow flow = {});
// Replaces `byte_count` bytes of the statement's destination by the low bytes of `field`.
void emit_partial_write(Decoder& decoder, Register field, uint32_t byte_offset, uint32_t byte_count);
// The low halves of `low` and `high`.
void emit_pack(Decoder& decoder, Register destination, Register low, Register high);

// The value of `bit_count` bits of `word`, from bit `index` * `bit_count`. `bit_count` is at most 32.
inline int64_t extract_integer(uint64_t word, int index, int bit_count, bool is_signed) {
  const uint64_t aligned = word << (64 - (index + 1) * bit_count);
  return is_signed ? static_cast<int64_t>(aligned) >> (64 - bit_count)
                   : static_cast<int64_t>(aligned >> (64 - bit_count));
}

// The low `bit_count` bits of `value`, which first saturates if `saturates`.
inline uint64_t encode_integer(int64_t value, int bit_count, bool is_signed, bool saturates) {
  const int64_t mask = (int64_t{1} << bit_count) - 1;
  const int64_t min = is_signed ? -mask / 2 - 1 : 0;
  return (saturates ? std::clamp(value, min, min + mask) : value) & mask;
}

// They run once, and optimising them for speed would only lengthen the build.
[[gnu::cold]] void add_bit_opcodes(OpcodeTable& table);
[[gnu::cold]] void add_comparison_opcodes(OpcodeTable& table);
[[gnu::cold]] void add_conversion_opcodes(OpcodeTable& table);
[[gnu::cold]] void add_dot_product_opcodes(OpcodeTable& table);
[[gnu::cold]] void add_float_opcodes(OpcodeTable& table);
[[gnu::cold]] void add_integer_opcodes(OpcodeTable& table);
[[gnu::cold]] void add_move_opcodes(OpcodeTable& table);
[[gnu::cold]] void add_small_float_opcodes(OpcodeTable& table);
[[gnu::cold]] void add_special_function_opcodes(OpcodeTable& table);

}  // namespace lanecheck::emulator::amdgcn
