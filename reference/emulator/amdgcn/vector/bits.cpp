// Logic, shifts and bit fields.
#include "reference/emulator/amdgcn/vector/lowering.h"

namespace lanecheck::emulator::amdgcn {
namespace {

// A step of a fused instruction. The steps are separate instructions, so that each can declare its flow.
struct BinaryStep {
  Handler handler;
  DataFlow flow;
};

// second(first(a, b), c)
DecodeFunction make_fused_decoder(const BinaryStep& first, const BinaryStep& second) {
  return [=](Decoder& decoder) {
    using enum OperandType;
    const std::vector<Register> sources = decode_sources(decoder, {b32, b32, b32});
    const Register partial = decoder.emit_temporary(first.handler, {sources[0], sources[1]}, first.flow);
    decoder.emit_instruction(second.handler, {decoder.decode_destination(0, b32)}, {partial, sources[2]},
                             second.flow);
  };
}

void add_logic_opcodes(OpcodeTable& table) {
  using enum OperandType;
  const BinaryStep and_step{vectorise([](uint32_t a, uint32_t b) { return a & b; }), {FlowKind::bitwise_and}};
  const BinaryStep or_step{vectorise([](uint32_t a, uint32_t b) { return a | b; }), {FlowKind::bitwise_or}};
  const BinaryStep xor_step{vectorise([](uint32_t a, uint32_t b) { return a ^ b; }), {FlowKind::bitwise_or}};
  const BinaryStep shift_step{vectorise([](uint32_t a, uint32_t count) { return a << count % 32; }),
                              make_move_flow(0, 0b10)};
  const Handler invert = vectorise([](uint32_t a) { return ~a; });
  const Handler look_up = vectorise([](uint32_t a, uint32_t b, uint32_t c, Immediate truth_table) {
    return apply_truth_table(a, b, c, truth_table.value);
  });
  for (const auto& [suffix, type] : {std::pair<std::string, OperandType>{"_b32", b32}, {"_b16", b16}}) {
    add_opcodes(table, {"and" + suffix}, LanewiseForm{type, {type, type}, and_step.handler, and_step.flow});
    add_opcodes(table, {"or" + suffix}, LanewiseForm{type, {type, type}, or_step.handler, or_step.flow});
    add_opcodes(table, {"xor" + suffix}, LanewiseForm{type, {type, type}, xor_step.handler, xor_step.flow});
    add_opcodes(table, {"not" + suffix}, LanewiseForm{type, {type}, invert});
    add_opcodes(table, {"bitop3" + suffix}, [=](Decoder& decoder) {
      LanewiseForm{type, {type, type, type}, look_up, {}, take_bit_list(decoder, "bitop3")}(decoder);
    });
  }
  add_opcodes(table, {"xnor_b32"},
              LanewiseForm{b32, {b32, b32}, vectorise([](uint32_t a, uint32_t b) { return ~(a ^ b); })});
  add_opcodes(table, {"and_or_b32"}, make_fused_decoder(and_step, or_step));
  add_opcodes(table, {"or3_b32"}, make_fused_decoder(or_step, or_step));
  add_opcodes(table, {"xor3_b32"}, make_fused_decoder(xor_step, xor_step));
  add_opcodes(table, {"lshl_or_b32"}, make_fused_decoder(shift_step, or_step));
  add_opcodes(table, {"bfi_b32"}, [=](Decoder& decoder) {
    const std::vector<Register> sources = decode_sources(decoder, {b32, b32, b32});
    const Register inverse = decoder.emit_temporary(invert, {sources[0]});
    const Register field = decoder.emit_temporary(and_step.handler, {sources[0], sources[1]}, and_step.flow);
    const Register base = decoder.emit_temporary(and_step.handler, {inverse, sources[2]}, and_step.flow);
    decoder.emit_instruction(or_step.handler, {decoder.decode_destination(0, b32)}, {field, base},
                             or_step.flow);
  });
}

// The count comes first. `Shift` takes a value and a count below its width, and T has the value's signedness.
template <class T, class Shift>
void add_shift_opcodes(OpcodeTable& table, const std::string& name, Shift /*shift*/) {
  using enum OperandType;
  using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  const DataFlow flow = make_move_flow(0, 0b1);
  const Handler shift_word = vectorise([](uint32_t count, T a) { return Shift{}(a, count % 32); });
  const Handler shift_wide =
      vectorise([](uint32_t count, Wide a) { return Shift{}(a, uint64_t{count % 64}); });
  const Handler shift_half =
      vectorise([](uint32_t count, T a) { return Shift{}(extend_low_half(a), count % 16); });
  const Handler shift_pair = vectorise([](uint32_t counts, T a) {
    return (static_cast<uint32_t>(Shift{}(extend_low_half(a), counts % 16)) & 0xffff) |
           static_cast<uint32_t>(Shift{}(a >> 16, (counts >> 16) % 16)) << 16;
  });
  add_opcodes(table, {name + "32"}, LanewiseForm{b32, {b32, b32}, shift_word, flow});
  add_opcodes(table, {name + "64"},
              LanewiseForm{b64, {b32, std::is_signed_v<T> ? i64 : b64}, shift_wide, flow});
  add_opcodes(table, {name + "16"}, LanewiseForm{b16, {b16, b16}, shift_half, flow});
  add_opcodes(table, {"pk_" + name + "16"}, LanewiseForm{b16x2, {b16x2, b16x2}, shift_pair});
}

template <class T>
Handler get_field_handler() {
  return vectorise([](T a, uint32_t position, uint32_t length) {
    const T field = static_cast<T>(static_cast<uint32_t>(a >> position % 32) << -length % 32) >> -length % 32;
    return length % 32 == 0 ? 0 : field;
  });
}

// With true 16-bit operands, the count is a half of a register.
DecodeFunction make_alignment_decoder(Handler handler, const DataFlow& flow) {
  return [=](Decoder& decoder) {
    using enum OperandType;
    const OperandType count_type = decoder.get_source(2).part == Operand::Part::whole ? b32 : b16;
    LanewiseForm{b32, {b32, b32, count_type}, handler, flow}(decoder);
  };
}

void add_field_opcodes(OpcodeTable& table) {
  using enum OperandType;
  const DataFlow flow = make_move_flow(0, 0b110);
  add_opcodes(table, {"bfe_u32"}, LanewiseForm{b32, {b32, b32, b32}, get_field_handler<uint32_t>(), flow});
  add_opcodes(table, {"bfe_i32"}, LanewiseForm{b32, {b32, b32, b32}, get_field_handler<int32_t>(), flow});
  const Handler make_mask = vectorise(
      [](uint32_t length, uint32_t position) { return ((1U << length % 32) - 1) << position % 32; });
  add_opcodes(table, {"bfm_b32"}, LanewiseForm{b32, {b32, b32}, make_mask});
  const Handler align_bits = vectorise(
      [](uint32_t high, uint32_t low, uint32_t count) { return shift_funnel_right(low, high, count % 32); });
  const Handler align_bytes = vectorise([](uint32_t high, uint32_t low, uint32_t count) {
    return shift_funnel_right(low, high, count % 4 * 8);
  });
  add_opcodes(table, {"alignbit_b32"}, make_alignment_decoder(align_bits, make_move_flow(0, 0b100)));
  add_opcodes(table, {"alignbyte_b32"}, make_alignment_decoder(align_bytes, make_move_flow(0b100)));
}

// All ones if `word` is zero.
uint32_t count_leading_zeros(uint32_t word) { return word == 0 ? ~0U : std::countl_zero(word); }

uint32_t reverse_bits(uint32_t word) {
  word = (word & 0x55555555) << 1 | (word >> 1 & 0x55555555);
  word = (word & 0x33333333) << 2 | (word >> 2 & 0x33333333);
  return std::byteswap((word & 0x0f0f0f0f) << 4 | (word >> 4 & 0x0f0f0f0f));
}

void add_bit_count_opcodes(OpcodeTable& table) {
  using enum OperandType;
  const auto add_function = [&](const std::vector<std::string>& names, uint32_t (*function)(uint32_t)) {
    add_opcodes(table, names, ScalarForm{b32, {b32}, [=](Lane& lane) { return function(lane.a); }});
  };
  add_function({"ffbh_u32", "clz_i32_u32"}, count_leading_zeros);
  add_function({"ffbh_i32", "cls_i32"},
               [](uint32_t a) { return count_leading_zeros(a >> 31 == 0 ? a : ~a); });
  add_function({"ffbl_b32", "ctz_i32_b32"}, [](uint32_t a) { return count_leading_zeros(reverse_bits(a)); });
  add_opcodes(table, {"bfrev_b32"},
              LanewiseForm{b32, {b32}, vectorise([](uint32_t a) { return reverse_bits(a); })});
  add_opcodes(table, {"bcnt_u32_b32"},
              ScalarForm{b32, {b32, b32}, [](Lane& lane) { return std::popcount(lane.a) + lane.b; }});
}

}  // namespace

void add_bit_opcodes(OpcodeTable& table) {
  constexpr auto shift_right = [](auto a, auto count) { return a >> count; };
  add_shift_opcodes<uint32_t>(table, "lshlrev_b", [](auto a, auto count) { return a << count; });
  add_shift_opcodes<uint32_t>(table, "lshrrev_b", shift_right);
  add_shift_opcodes<int32_t>(table, "ashrrev_i", shift_right);
  add_logic_opcodes(table);
  add_field_opcodes(table);
  add_bit_count_opcodes(table);
}

}  // namespace lanecheck::emulator::amdgcn
