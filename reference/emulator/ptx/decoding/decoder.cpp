#include "reference/emulator/ptx/decoder.h"

#include <algorithm>

#include "reference/emulator/ptx/decoding/data_flow.h"
#include "reference/emulator/ptx/decoding/program_builder.h"
#include "reference/emulator/ptx/instructions/instructions.h"
#include "reference/error.h"

namespace lanecheck::emulator::ptx {
namespace {

const Operand& unwrap_scalar(const Operand& operand) {
  const bool is_wrapped = operand.kind == Operand::Kind::vector || operand.kind == Operand::Kind::list;
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): operands belong to the syntax tree.
  return is_wrapped && operand.elements.size() == 1 ? operand.elements[0] : operand;
}

}  // namespace

Decoder::Decoder(ProgramBuilder& builder, const Statement& statement)
    : builder_(builder),
      statement_(statement),
      remaining_modifiers_(statement.modifiers.begin(), statement.modifiers.end()) {}

const Target& Decoder::get_target() const { return builder_.get_target(); }

bool Decoder::take_modifier(std::string_view modifier) { return take_choice({modifier}).has_value(); }

std::optional<size_t> Decoder::take_choice(std::initializer_list<std::string_view> choices) {
  const auto modifier = std::ranges::find_first_of(remaining_modifiers_, choices);
  if (modifier == remaining_modifiers_.end()) return std::nullopt;
  const size_t index = std::ranges::find(choices, *modifier) - choices.begin();
  remaining_modifiers_.erase(modifier);
  return index;
}

size_t Decoder::take_required_choice(std::initializer_list<std::string_view> choices) {
  const std::optional<size_t> choice = take_choice(choices);
  if (!choice) reject_statement("it needs a modifier such as ." + std::string(*choices.begin()));
  return *choice;
}

std::optional<std::string_view> Decoder::take_prefixed(std::string_view prefix) {
  for (const std::string_view modifier : remaining_modifiers_) {
    if (!modifier.starts_with(prefix)) continue;
    take_modifier(modifier);
    return modifier;
  }
  return std::nullopt;
}

Type Decoder::take_type() {
  for (const std::string_view modifier : remaining_modifiers_) {
    if (const std::optional<Type> type = find_type(modifier)) {
      take_modifier(modifier);
      return *type;
    }
  }
  reject_statement("it has no supported type");
}

StateSpace Decoder::take_state_space() {
  using enum StateSpace;
  constexpr std::array kSpaces{global,   shared,    shared,    shared,   local,
                               constant, parameter, parameter, parameter};
  const std::optional<size_t> index = take_choice({"global", "shared", "shared::cta", "shared::cluster",
                                                   "local", "const", "param", "param::entry", "param::func"});
  return index ? kSpaces.at(*index) : generic;
}

const Operand& Decoder::get_operand(size_t index) {
  require_supported(index < count_operands(), "it has too few operands");
  used_operand_count_ = std::max(used_operand_count_, index + 1);
  return statement_.operands[index];
}

Register Decoder::decode_source(const Operand& wrapped_operand, Type type) {
  const Operand& operand = unwrap_scalar(wrapped_operand);
  require_supported(type.bits <= 64, "128-bit operands are not supported");
  if (operand.is_literal()) return make_constant(convert_literal(operand, type), type.bits);
  require_supported(operand.kind == Operand::Kind::name, "a source is not a register or a constant");
  const Register row = builder_.resolve_name(*this, operand, type.bits);
  const bool is_special_predicate = operand.name == "%is_explicit_cluster";
  require_supported(
      std::cmp_greater_equal(row.bits, type.bits) && (type.bits > 1 || row.bits == 1 || is_special_predicate),
      "a source register has the wrong type");
  require_supported(!operand.is_negated || type.bits == 1, "a negated operand is not a predicate");
  if (!operand.is_negated && (row.bits < 64 || type.bits == 64)) return row;
  const Register converted = allocate_temporary(type.bits);
  if (operand.is_negated) {
    emit_instruction(execute_test_equal, {converted}, {row}, 0);
  } else {
    emit_instruction(execute_copy, {converted}, {row});
  }
  return converted;
}

Register Decoder::decode_destination(const Operand& wrapped_operand, Type type) {
  const Operand& operand = unwrap_scalar(wrapped_operand);
  require_supported(type.bits <= 64, "128-bit operands are not supported");
  if (operand.kind == Operand::Kind::sink) return allocate_temporary(type.bits);
  const Binding* binding = builder_.find_binding(operand);
  require_supported(binding != nullptr && binding->space == StateSpace::registers,
                    "a destination is not a register");
  const Register row = binding->row;
  require_supported(std::cmp_greater_equal(row.bits, type.bits) && (type.bits > 1 || row.bits == 1),
                    "a destination register has the wrong type");
  if (row.bits < 64 || type.bits == 64) return row;
  return extensions_.emplace_back(row, allocate_temporary(32), type.is_signed()).source;
}

std::vector<Register> Decoder::decode_sources(size_t index, Type type, size_t count) {
  std::vector<Register> rows;
  for (const Operand& element : get_elements(index, count)) rows.push_back(decode_source(element, type));
  return rows;
}

std::vector<Register> Decoder::decode_destinations(size_t index, Type type, size_t count) {
  std::vector<Register> rows;
  for (const Operand& element : get_elements(index, count)) rows.push_back(decode_destination(element, type));
  return rows;
}

std::span<const Operand> Decoder::get_elements(size_t index, size_t count) {
  const Operand& operand = get_operand(index);
  const auto elements =
      operand.kind == Operand::Kind::vector ? std::span(operand.elements) : std::span(&operand, 1);
  require_supported(elements.size() == count, "a vector has the wrong number of elements");
  return elements;
}

AddressOperand Decoder::decode_address(size_t index) {
  const Operand& operand = get_operand(index);
  require_supported(operand.kind == Operand::Kind::address, "an address is not in brackets");
  const Operand& base = operand.elements[0];
  if (base.is_literal()) return {make_constant(base.value, 64)};
  require_supported(base.kind == Operand::Kind::name, "an address has no base");
  return {builder_.resolve_name(*this, base, 64), operand.value};
}

uint64_t Decoder::decode_integer(size_t index) {
  const Operand& operand = get_operand(index);
  require_supported(operand.kind == Operand::Kind::integer, "an operand is not an integer literal");
  return operand.value;
}

std::optional<uint64_t> Decoder::find_constant(const Operand& operand, Type type) {
  const Operand& source = builder_.find_copied_operand(unwrap_scalar(operand));
  return source.is_literal() ? std::optional(convert_literal(source, type)) : std::nullopt;
}

Register Decoder::allocate_temporary(int bits) { return builder_.allocate_row(bits); }

Register Decoder::get_carry_flag() { return builder_.get_carry_flag(); }

Register Decoder::make_constant(uint64_t value, int bits) {
  return builder_.make_constant(ConstantRow::Kind::literal, value, get_untyped(bits));
}

Instruction& Decoder::emit_instruction(Handler handler, const std::vector<Register>& destinations,
                                       const std::vector<Register>& sources, uint64_t immediate) {
  Instruction& instruction = builder_.append_instruction(handler, destinations, sources, immediate);
  instruction.flow = describe_data_flow(statement_, instruction);
  return instruction;
}

void Decoder::lower_evidence(Evidence evidence) {
  builder_.get_program().info.lower_evidence(evidence, statement_.format_opcode());
}

void Decoder::reject_statement(std::string_view reason) const {
  const SourceLocation location = builder_.locate_statement(statement_);
  throw_invalid_input("{}: the emulator does not support {} in kernel {}{}{}", location.format_full(),
                      statement_.format_opcode(), builder_.get_program().name, reason.empty() ? "" : ": ",
                      reason);
}

void Decoder::finish_statement() {
  if (!remaining_modifiers_.empty())
    reject_statement(fmt::format("modifier .{} is not implemented", remaining_modifiers_.front()));
  require_supported(used_operand_count_ == count_operands(), "it has too many operands");
  for (const auto& [destination, source, is_signed] : extensions_)
    emit_instruction(execute_copy, {destination}, {source}, is_signed);
}

}  // namespace lanecheck::emulator::ptx
