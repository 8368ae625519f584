// Which statements define and use a function's registers.
#pragma once

#include <span>
#include <vector>

#include "reference/emulator/ptx/syntax/syntax.h"

namespace lanecheck::emulator::ptx {

// Whether the statement writes the registers of its first operand.
bool has_destination(const Statement& statement);

std::span<const Operand> get_sources(const Statement& statement);

template <class Visitor>
void for_each_symbol(const Operand& operand, const Visitor& visitor) {
  if (operand.symbol != Operand::kNoSymbol) visitor(operand.symbol);
  for (const Operand& element : operand.elements) for_each_symbol(element, visitor);
}

// By symbol: the statement that defines it, if there is exactly one and it has no guard; else null.
std::vector<const Statement*> find_sole_definitions(const Function& function);

// By symbol: how often statements read it. A function's results count as read.
std::vector<int> count_uses(const Function& function);

// Follows scalar movs that are sole definitions. A register that it returns may have changed since the mov.
const Operand& follow_copies(const std::vector<const Statement*>& definitions, const Operand& operand);

}  // namespace lanecheck::emulator::ptx
