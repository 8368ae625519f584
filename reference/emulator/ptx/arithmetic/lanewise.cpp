#include "reference/emulator/ptx/arithmetic/lanewise.h"

#include <algorithm>

namespace lanecheck::emulator::ptx {
namespace arithmetic {

Operands decode_operands(Decoder& decoder, Type destination_type, std::initializer_list<Type> source_types) {
  Operands operands;
  for (const Type type : source_types) {
    operands.sources.push_back(decoder.decode_source(operands.sources.size() + 1, type));
  }
  operands.destinations.push_back(decoder.decode_destination(0, destination_type));
  return operands;
}

Operands decode_operands(Decoder& decoder, Type type, size_t source_count) {
  if (source_count == 1) return decode_operands(decoder, type, {type});
  if (source_count == 2) return decode_operands(decoder, type, {type, type});
  return decode_operands(decoder, type, {type, type, type});
}

bool emit_vector(Decoder& decoder, const Operands& operands, Handler handler, uint64_t immediate) {
  decoder.emit_instruction(handler, operands.destinations, operands.sources, immediate);
  return true;
}

bool emit_scalar(Decoder& decoder, const Operands& operands, LaneFunction function, Handler handler) {
  decoder.emit_instruction(handler, operands.destinations, operands.sources).details =
      std::make_shared<const LaneFunction>(std::move(function));
  return true;
}

Type take_type_among(Decoder& decoder, std::initializer_list<std::string_view> names) {
  const Type type = decoder.take_type();
  decoder.require_supported(std::ranges::contains(names, type.name), "it does not apply to this type");
  return type;
}

bool has_float_type(const Statement& statement) {
  return std::ranges::any_of(statement.modifiers, [](const std::string& modifier) {
    const std::optional<Type> type = find_type(modifier);
    return type && type->is_float();
  });
}

}  // namespace arithmetic

void add_arithmetic_opcodes(OpcodeTable& table) {
  arithmetic::add_approximate_opcodes(table);
  arithmetic::add_bit_opcodes(table);
  arithmetic::add_comparison_opcodes(table);
  arithmetic::add_conversion_opcodes(table);
  arithmetic::add_float_opcodes(table);
  arithmetic::add_integer_opcodes(table);
  arithmetic::add_move_opcodes(table);
}

}  // namespace lanecheck::emulator::ptx
