#include "reference/emulator/ptx/analysis/definitions.h"

#include <algorithm>
#include <array>

namespace lanecheck::emulator::ptx {

bool has_destination(const Statement& statement) {
  if (statement.operands.empty() || statement.operands[0].kind == Operand::Kind::address) return false;
  if (statement.mnemonic == "bar" || statement.mnemonic == "barrier") return statement.has_modifier("red");
  return !std::ranges::contains(std::to_array<std::string_view>({"bra", "brx", "nanosleep"}),
                                statement.mnemonic);
}

std::vector<const Statement*> find_sole_definitions(const Function& function) {
  std::vector<const Statement*> definitions(function.symbols.size());
  std::vector<bool> is_defined(function.symbols.size());
  std::fill_n(is_defined.begin(), function.result_count + function.parameter_count, true);
  for (const Statement& statement : function.statements) {
    if (!has_destination(statement)) continue;
    for_each_symbol(statement.operands[0], [&](int symbol) {
      definitions[symbol] = is_defined[symbol] || statement.guard ? nullptr : &statement;
      is_defined[symbol] = true;
    });
  }
  return definitions;
}

std::vector<int> count_uses(const Function& function) {
  std::vector<int> counts(function.symbols.size());
  std::fill_n(counts.begin(), function.result_count, 1);
  for (const Statement& statement : function.statements) {
    for (const Operand& operand : get_sources(statement))
      for_each_symbol(operand, [&](int symbol) { ++counts[symbol]; });
  }
  return counts;
}

std::span<const Operand> get_sources(const Statement& statement) {
  const bool is_destination_read = statement.mnemonic == "wgmma";
  return std::span(statement.operands).subspan(has_destination(statement) && !is_destination_read ? 1 : 0);
}

const Operand& follow_copies(const std::vector<const Statement*>& definitions, const Operand& operand) {
  constexpr int kMaxChainLength = 16;  // Movs can form a cycle.
  const Operand* source = &operand;
  for (int length = 0;
       length < kMaxChainLength && source->symbol != Operand::kNoSymbol && !source->is_negated; ++length) {
    const Statement* definition = definitions[source->symbol];
    if (definition == nullptr || definition->mnemonic != "mov" || definition->operands.size() != 2 ||
        definition->operands[0].kind != Operand::Kind::name)
      break;
    source = &definition->operands[1];
  }
  return *source;
}

}  // namespace lanecheck::emulator::ptx
