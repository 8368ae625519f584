// The storage of a module's variables in global and constant memory.
#pragma once

#include <span>

#include "reference/emulator/core/memory.h"
#include "reference/emulator/ptx/syntax/syntax.h"

namespace lanecheck::emulator::ptx {

// The bits of a literal as a value of `type`.
uint64_t convert_literal(const Operand& literal, Type type);

class VariableStore {
 public:
  explicit VariableStore(const ModuleSyntax& module);

  // Null if the module declares no such variable.
  const std::span<std::byte>* find_variable(std::string_view name) const;
  // For a variable of function scope. Returns the existing storage if `name` has any.
  std::span<std::byte> add_variable(const std::string& name, const Symbol& symbol);
  const KernelMemory& get_regions() const { return regions_; }

 private:
  std::span<std::byte> allocate_variable(const std::string& name, const Symbol& symbol);
  void initialize_variable(const Symbol& symbol, std::span<std::byte> memory) const;

  std::vector<std::vector<std::byte>> allocations_;
  uint64_t allocated_bytes_ = 0;
  std::map<std::string, std::span<std::byte>, std::less<>> variables_;
  KernelMemory regions_;
};

}  // namespace lanecheck::emulator::ptx
