#include "reference/emulator/amdgcn/analysis/control_flow.h"

#include <algorithm>
#include <ranges>

namespace lanecheck::emulator::amdgcn {
namespace {

constexpr uint64_t kScalarEncodingBytes = 4;

// A branch beyond 128 KiB is s_getpc_b64, the addition of a literal, and s_setpc_b64.
std::optional<uint64_t> find_long_branch_address(std::span<const Statement> earlier_statements) {
  constexpr int kMaxSequenceLength = 8;
  std::optional<int32_t> offset;
  for (const Statement& statement :
       earlier_statements | std::views::reverse | std::views::take(kMaxSequenceLength)) {
    if (statement.mnemonic == "s_getpc_b64" && offset)
      return statement.address + kScalarEncodingBytes + *offset;
    if ((statement.mnemonic == "s_add_u32" || statement.mnemonic == "s_add_co_u32") &&
        statement.operands.back().kind == Operand::Kind::integer)
      offset = static_cast<int32_t>(statement.operands.back().integer);
  }
  return std::nullopt;
}

}  // namespace

ControlFlow::ControlFlow(std::span<const Statement> statements, size_t entry)
    : nodes_(statements.size()), entry_(entry) {
  for (const auto& [index, statement] : std::views::enumerate(statements)) {
    const std::string_view mnemonic = statement.mnemonic;
    std::optional<uint64_t> address;
    if (mnemonic == "s_branch" || mnemonic.starts_with("s_cbranch_"))
      address =
          statement.address + kScalarEncodingBytes * (1 + static_cast<int16_t>(statement.immediate_field));
    if (mnemonic == "s_setpc_b64") address = find_long_branch_address(statements.first(index));
    Node& node = nodes_[index];
    if (address) node.target = find_statement(statements, *address);
    if (node.target) nodes_[*node.target].is_target = true;
    node.falls_through =
        mnemonic != "s_branch" && mnemonic != "s_setpc_b64" && mnemonic != "s_endpgm" && mnemonic != "s_trap";
  }
}

std::optional<size_t> find_statement(std::span<const Statement> statements, uint64_t address) {
  const auto statement = std::ranges::lower_bound(statements, address, {}, &Statement::address);
  if (statement == statements.end() || statement->address != address) return std::nullopt;
  return statement - statements.begin();
}

}  // namespace lanecheck::emulator::amdgcn
