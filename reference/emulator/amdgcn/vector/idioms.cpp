#include "reference/emulator/amdgcn/vector/idioms.h"

#include <algorithm>

namespace lanecheck::emulator::amdgcn {
namespace {

// In statements. The compiler's scheduler interleaves many sequences.
constexpr size_t kMaxSearchDistance = 512;

bool contains_register(std::span<const Operand> operands, const Operand& target) {
  return std::ranges::any_of(operands, [&](const Operand& operand) {
    return operand.is_register() && operand.kind == target.kind &&
           operand.first_register <= target.first_register &&
           target.first_register < operand.first_register + operand.register_count;
  });
}

bool has_constant(std::span<const Operand> operands, uint32_t value) {
  return std::ranges::any_of(operands, [=](const Operand& operand) {
    return operand.kind == Operand::Kind::integer && static_cast<uint32_t>(operand.integer) == value;
  });
}

std::span<const Operand> list_sources(const Statement& statement) {
  return std::span(statement.operands).subspan(statement.destination_count);
}

// A memory instruction declares no destination, so its first operand counts as one.
bool may_write(const Statement& statement, const Operand& target) {
  const size_t count = std::min(statement.operands.size(), std::max<size_t>(statement.destination_count, 1));
  return contains_register(std::span(statement.operands).first(count), target);
}

// The nearest earlier statement that writes a source of the current one.
const Statement* find_definition(const Decoder& decoder, size_t source_index) {
  const Operand& source = decoder.get_source(source_index);
  const size_t index = decoder.get_statement_index();
  for (size_t distance = 1; source.is_register() && distance <= std::min(index, kMaxSearchDistance);
       ++distance) {
    const Statement& statement = decoder.list_statements()[index - distance];
    if (may_write(statement, source)) return &statement;
  }
  return nullptr;
}

// Whether a later statement reads the current one's result, and satisfies `predicate`.
bool has_reader(const Decoder& decoder, bool (*predicate)(const Statement&)) {
  const Operand& result = decoder.get_destination(0);
  const auto later_statements = decoder.list_statements().subspan(decoder.get_statement_index() + 1);
  for (const Statement& statement :
       later_statements.first(std::min(later_statements.size(), kMaxSearchDistance))) {
    if (contains_register(list_sources(statement), result) && predicate(statement)) return true;
    if (may_write(statement, result)) break;
  }
  return false;
}

}  // namespace

bool is_reciprocal_corrected(const Decoder& decoder) {
  if (decoder.get_statement().mnemonic == "v_rcp_iflag_f32") return true;
  const Statement* definition = find_definition(decoder, 0);
  if (definition != nullptr && definition->mnemonic.starts_with("v_div_scale_")) return true;
  // Integer divisions scale the estimate by slightly less than 2^32 or 2^64.
  return has_reader(decoder, [](const Statement& reader) {
    return has_constant(reader.operands, 0x4f7ffffe) || has_constant(reader.operands, 0x5f7ffffc);
  });
}

bool is_square_root_corrected(const Decoder& decoder) {
  return has_reader(decoder, [](const Statement& reader) {
    return reader.mnemonic.contains("_add_") && !reader.mnemonic.ends_with("_f32") &&
           has_constant(reader.operands, ~0U);
  });
}

std::optional<size_t> find_bf16_rounding_source(const Decoder& decoder) {
  constexpr uint32_t kBias = 0x7fff;
  const std::span<const Operand> sources = list_sources(decoder.get_statement());
  // CDNA has no literal in this encoding, so it keeps the bias in a register.
  const bool has_literal_bias = has_constant(sources, kBias);
  if (!has_literal_bias && std::ranges::any_of(sources, &Operand::is_constant)) return std::nullopt;
  for (size_t parity_index = 0; parity_index < sources.size(); ++parity_index) {
    const Statement* definition = find_definition(decoder, parity_index);
    if (definition == nullptr) continue;
    const std::span<const Operand> inputs = list_sources(*definition);
    const bool is_and = definition->mnemonic == "v_and_b32";
    const bool extracts_bit =
        (definition->mnemonic == "v_bfe_u32" && has_constant(inputs.subspan(1, 1), 16) &&
         has_constant(inputs.subspan(2), 1)) ||
        (is_and && definition->encoding == Statement::Encoding::sdwa);
    // With true 16-bit instructions, the upper half is moved first.
    const bool masks_bit = is_and && has_literal_bias && has_constant(inputs, 1);
    for (size_t index = 0; index < sources.size(); ++index) {
      if (index == parity_index || !sources[index].is_register()) continue;
      if (masks_bit || (extracts_bit && contains_register(inputs, sources[index]))) return index;
    }
  }
  return std::nullopt;
}

}  // namespace lanecheck::emulator::amdgcn
