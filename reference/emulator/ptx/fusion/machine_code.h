// Reads ptxas's choices from machine code in which each PTX statement has a line number of its own.
#pragma once

#include <deque>
#include <map>

#include "reference/emulator/ptx/fusion/candidates.h"
#include "reference/emulator/ptx/module.h"

namespace lanecheck::emulator::ptx {

// The module without its other kernels. The statements of `functions` are lines 1, 2, ... of a new file.
std::string number_statements(const ModuleSyntax& module, const std::deque<Function>& functions);

// Nothing if ptxas or nvdisasm fails.
std::optional<std::string> disassemble_ptx(const std::string& text, const std::string& architecture,
                                           const ModuleOptions& options);

class MachineCode {
 public:
  explicit MachineCode(std::string_view disassembly);

  // Nothing if the code does not show it. `first_line` is that of the function's first statement.
  std::optional<FusedOperand> find_fused_operand(const Addition& addition, size_t first_line) const;

 private:
  struct MachineInstruction {
    size_t line;
    std::string opcode;
    std::vector<std::string> operands;  // The destination first. Registers have no modifiers.
  };

  enum class Role { none, add, multiply, fused };

  static Role classify_instruction(const MachineInstruction& instruction, Type type);
  std::optional<size_t> find_addend_line(size_t instruction_index) const;
  bool has_multiply(size_t line, Type type) const;
  std::optional<FusedOperand> identify_product(size_t instruction_index, const Addition& addition,
                                               size_t first_line) const;

  std::vector<MachineInstruction> instructions_;
  std::multimap<size_t, size_t> indices_by_line_;
};

}  // namespace lanecheck::emulator::ptx
