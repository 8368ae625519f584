#include "reference/emulator/engine/instruction.h"

#include <algorithm>

namespace lanecheck::emulator::engine {

bool Opcode::has_modifier(std::string_view modifier) const {
  return std::ranges::contains(modifiers, modifier);
}

std::string Opcode::format_opcode() const {
  std::string opcode = mnemonic;
  for (const std::string& modifier : modifiers) opcode += "." + modifier;
  return opcode;
}

}  // namespace lanecheck::emulator::engine
