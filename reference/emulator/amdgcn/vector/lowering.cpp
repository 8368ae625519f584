#include "reference/emulator/amdgcn/vector/lowering.h"

namespace lanecheck::emulator::amdgcn {

void add_opcodes(OpcodeTable& table, const std::vector<std::string>& names, const DecodeFunction& decode) {
  for (const std::string& name : names) table["v_" + name] = {decode};
}

void LanewiseForm::operator()(Decoder& decoder) const {
  const std::vector<Register> sources = decode_sources(decoder, source_types);
  decoder.emit_instruction(handler, {decoder.decode_destination(0, result_type)}, sources, flow, immediate);
}

void ScalarForm::operator()(Decoder& decoder) const {
  const std::vector<Register> sources = decode_sources(decoder, source_types);
  emit_lane_function(decoder, decoder.decode_destination(0, result_type), sources, function, flow);
}

std::vector<Register> decode_sources(Decoder& decoder, const std::vector<OperandType>& types) {
  std::vector<Register> sources;
  sources.reserve(types.size());
  for (const OperandType type : types) sources.push_back(decoder.decode_source(sources.size(), type));
  return sources;
}

Register decode_unmodified_source(Decoder& decoder, size_t index, OperandType type, int word) {
  const Operand& source = decoder.get_source(index);
  decoder.require_supported(!source.is_absolute && !source.is_negated,
                            "abs and neg are not implemented for this operand");
  return decoder.decode_raw_source(index, type, word);
}

uint32_t take_bit_list(Decoder& decoder, std::string_view name) {
  return static_cast<uint32_t>(decoder.take_integer(name).value_or(0));
}

void emit_lane_function(Decoder& decoder, Register destination, const std::vector<Register>& sources,
                        LaneFunction function, DataFlow flow) {
  decoder.emit_instruction(execute_lane_function, {destination}, sources, std::move(flow)).details =
      std::make_shared<const LaneFunction>(std::move(function));
}

void emit_partial_write(Decoder& decoder, Register field, uint32_t byte_offset, uint32_t byte_count) {
  const Register base = decoder.read_operand(decoder.get_destination(0));
  emit_insertion(decoder, decoder.decode_raw_destination(0), base, field, {8 * byte_offset, 8 * byte_count});
}

void emit_pack(Decoder& decoder, Register destination, Register low, Register high) {
  emit_insertion(decoder, destination, low, high, {16, 16});
}

void add_vector_opcodes(OpcodeTable& table) {
  add_bit_opcodes(table);
  add_comparison_opcodes(table);
  add_conversion_opcodes(table);
  add_dot_product_opcodes(table);
  add_float_opcodes(table);
  add_integer_opcodes(table);
  add_move_opcodes(table);
  add_small_float_opcodes(table);
  add_special_function_opcodes(table);
}

}  // namespace lanecheck::emulator::amdgcn
