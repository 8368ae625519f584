#include "reference/emulator/ptx/decoding/variables.h"

#include <bit>
#include <cstring>
#include <ranges>

#include "reference/error.h"

namespace lanecheck::emulator::ptx {
namespace {

constexpr uint64_t kMaxModuleBytes = uint64_t{1} << 30;
// Unused, so that a small overrun does not reach another variable.
constexpr uint64_t kVariableMarginBytes = 256;

bool has_storage(const Symbol& symbol) {
  return symbol.space == StateSpace::global || symbol.space == StateSpace::constant;
}

}  // namespace

uint64_t convert_literal(const Operand& literal, Type type) {
  if (literal.kind == Operand::Kind::f64_bits && type.bits == 32)
    return std::bit_cast<uint32_t>(static_cast<float>(std::bit_cast<double>(literal.value)));
  if (literal.kind == Operand::Kind::f32_bits && type == "f64")
    return std::bit_cast<uint64_t>(double{std::bit_cast<float>(static_cast<uint32_t>(literal.value))});
  if (type.bits == 1) return literal.value != 0;
  return type.bits >= 64 ? literal.value : literal.value & ((uint64_t{1} << type.bits) - 1);
}

VariableStore::VariableStore(const ModuleSyntax& module) {
  for (const auto& [name, symbol] : module.variables) {
    if (has_storage(symbol)) allocate_variable(name, symbol);
  }
  for (const auto& [name, symbol] : module.variables) {
    if (has_storage(symbol)) initialize_variable(symbol, variables_.at(name));
  }
}

const std::span<std::byte>* VariableStore::find_variable(std::string_view name) const {
  const auto variable = variables_.find(name);
  return variable != variables_.end() ? &variable->second : nullptr;
}

std::span<std::byte> VariableStore::add_variable(const std::string& name, const Symbol& symbol) {
  if (const auto* existing = find_variable(name)) return *existing;
  const std::span<std::byte> memory = allocate_variable(name, symbol);
  initialize_variable(symbol, memory);
  return memory;
}

std::span<std::byte> VariableStore::allocate_variable(const std::string& name, const Symbol& symbol) {
  const uint64_t bytes = symbol.bytes + symbol.alignment + kVariableMarginBytes;
  allocated_bytes_ += bytes;
  require(allocated_bytes_ <= kMaxModuleBytes, "with {}, the PTX module's variables exceed 1 GiB", name);
  std::byte* begin = allocations_.emplace_back(bytes).data();
  begin += -reinterpret_cast<Address>(begin) % symbol.alignment;
  (symbol.space == StateSpace::constant ? regions_.constants : regions_.variables)
      .push_back({reinterpret_cast<Address>(begin), symbol.bytes});
  return variables_[name] = {begin, symbol.bytes};
}

void VariableStore::initialize_variable(const Symbol& symbol, std::span<std::byte> memory) const {
  const size_t element_bytes = (symbol.type.bits + 7) / 8;
  require(symbol.initializer.size() * element_bytes <= memory.size(),
          "the initializer of PTX variable {} has too many elements", symbol.name);
  for (const auto& [index, element] : std::views::enumerate(symbol.initializer)) {
    uint64_t value = convert_literal(element, symbol.type);
    // A function's address stays null, since indirect calls are refused.
    if (const auto* variable = element.kind == Operand::Kind::name ? find_variable(element.name) : nullptr)
      value += reinterpret_cast<Address>(variable->data());
    std::memcpy(&memory[index * element_bytes], &value, std::min(element_bytes, sizeof value));
  }
}

}  // namespace lanecheck::emulator::ptx
