// Moves, selections and byte permutations.
#include "reference/emulator/amdgcn/vector/lowering.h"

namespace lanecheck::emulator::amdgcn {
namespace {

// The floating-point types give abs and neg their meaning.
DecodeFunction make_move_decoder(OperandType type) {
  return [=](Decoder& decoder) {
    const Register source = decoder.decode_source(0, type);
    decoder.emit_move(decoder.decode_destination(0, type), source);
  };
}

DecodeFunction make_selection_decoder(OperandType type) {
  return [=](Decoder& decoder) {
    std::vector<Register> sources = decode_sources(decoder, {type, type});
    sources.insert(sources.end(), {decoder.decode_mask_source(2), decoder.get_lane_bits()});
    const Handler handler =
        vectorise([](uint32_t if_clear, uint32_t if_set, uint32_t mask, uint32_t lane_bit) {
          return (mask & lane_bit) == 0 ? if_clear : if_set;
        });
    decoder.emit_instruction(handler, {decoder.decode_destination(0, type)}, sources,
                             {.kind = FlowKind::select, .control_sources = 0b1100});
  };
}

void decode_wide_move(Decoder& decoder) {
  for (int word = 0; word < 2; ++word) {
    const Register source = decode_unmodified_source(decoder, 0, OperandType::b64, word);
    decoder.emit_move(decoder.decode_raw_destination(0, word), source);
  }
}

// op_sel alone selects the word of each source.
void decode_packed_move(Decoder& decoder) {
  decoder.take_integer("op_sel_hi");
  for (int word = 0; word < 2; ++word) {
    const Register source = decoder.decode_f32_element(word, 0);
    decoder.emit_move(decoder.decode_raw_destination(0, word), source);
  }
}

void decode_swap(Decoder& decoder) {
  const std::array operands{decoder.get_operand(0), decoder.get_operand(1)};
  const auto get_field = [](const Operand& operand) {
    return BitField{operand.part == Operand::Part::high ? 16U : 0,
                    operand.part == Operand::Part::whole ? 32U : 16};
  };
  const bool is_same_register = operands[0].first_register == operands[1].first_register;
  const std::array results{decoder.allocate_temporary(), decoder.allocate_temporary()};
  for (size_t index = 0; index < 2; ++index) {
    const Operand& other = operands[1 - index];
    const Register value = emit_extraction(decoder, decoder.read_operand(other), get_field(other), false);
    const Register base = index == 1 && is_same_register ? results[0] : decoder.read_operand(operands[index]);
    emit_insertion(decoder, results[index], base, value, get_field(operands[index]));
  }
  for (size_t index = 0; index < 2; ++index)
    decoder.emit_move(decoder.write_operand(operands[index]), results[index]);
}

// Selectors 0 to 7 are bytes of high:low, 8 to 11 the signs of its odd bytes, 12 is zero, and the rest 0xff.
uint32_t permute_bytes(uint32_t high, uint32_t low, uint32_t selectors) {
  const auto select_byte = [=](int index) {
    const uint32_t selector = selectors >> (8 * index) & 0xff;
    const uint32_t source = selector < 8 ? selector : 2 * selector + 1;
    const auto aligned = static_cast<int32_t>(((source & 4) == 0 ? low : high) << (~source << 3 & 24));
    const auto byte = static_cast<uint32_t>(aligned >> (selector < 8 ? 24 : 31)) & 0xff;
    return (selector < 12 ? byte : selector == 12 ? 0 : 0xff) << (8 * index);
  };
  return select_byte(0) | select_byte(1) | select_byte(2) | select_byte(3);
}

}  // namespace

void add_move_opcodes(OpcodeTable& table) {
  using enum OperandType;
  add_opcodes(table, {"mov_b32", "accvgpr_read_b32", "accvgpr_write_b32", "accvgpr_mov_b32"},
              make_move_decoder(f32));
  add_opcodes(table, {"mov_b16"}, make_move_decoder(f16));
  add_opcodes(table, {"mov_b64"}, decode_wide_move);
  add_opcodes(table, {"pk_mov_b32"}, decode_packed_move);
  add_opcodes(table, {"cndmask_b32"}, make_selection_decoder(f32));
  add_opcodes(table, {"cndmask_b16"}, make_selection_decoder(f16));
  add_opcodes(table, {"swap_b32", "swap_b16"}, decode_swap);
  add_opcodes(table, {"pack_b32_f16"}, [](Decoder& decoder) {
    const std::vector<Register> halves = decode_sources(decoder, {f16, f16});
    emit_pack(decoder, decoder.decode_destination(0, b32), halves[0], halves[1]);
  });
  const Handler permute = vectorise(
      [](uint32_t high, uint32_t low, uint32_t selectors) { return permute_bytes(high, low, selectors); });
  add_opcodes(table, {"perm_b32"}, LanewiseForm{b32, {b32, b32, b32}, permute, make_move_flow(0b100)});
}

}  // namespace lanecheck::emulator::amdgcn
