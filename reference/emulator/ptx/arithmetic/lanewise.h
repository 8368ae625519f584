// The operands of instructions that are functions of one lane.
#pragma once

#include "reference/emulator/engine/lanewise.h"
#include "reference/emulator/ptx/decoder.h"

namespace lanecheck::emulator::ptx::arithmetic {

struct Operands {
  std::vector<Register> destinations;
  std::vector<Register> sources;
};

// One destination, then a source for each of `source_types`.
Operands decode_operands(Decoder& decoder, Type destination_type, std::initializer_list<Type> source_types);
// One destination, then `source_count` sources, all of `type`.
Operands decode_operands(Decoder& decoder, Type type, size_t source_count);

// Both return true, which is a DecodeFunction's result.
bool emit_vector(Decoder& decoder, const Operands& operands, Handler handler, uint64_t immediate = 0);
bool emit_scalar(Decoder& decoder, const Operands& operands, LaneFunction function,
                 Handler handler = execute_lane_function);

inline constexpr Type kB16Type{"b16", Type::Kind::untyped, 16};
inline constexpr Type kB32Type{"b32", Type::Kind::untyped, 32};
inline constexpr Type kB64Type{"b64", Type::Kind::untyped, 64};

// Takes the next type, and rejects the statement unless it is one of `names`.
Type take_type_among(Decoder& decoder, std::initializer_list<std::string_view> names);
bool has_float_type(const Statement& statement);

Handler get_move_handler(int bits);

void add_approximate_opcodes(OpcodeTable& table);
void add_bit_opcodes(OpcodeTable& table);
void add_comparison_opcodes(OpcodeTable& table);
void add_conversion_opcodes(OpcodeTable& table);
void add_float_opcodes(OpcodeTable& table);
void add_integer_opcodes(OpcodeTable& table);
void add_move_opcodes(OpcodeTable& table);

}  // namespace lanecheck::emulator::ptx::arithmetic
