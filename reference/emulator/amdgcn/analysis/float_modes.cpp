#include "reference/emulator/amdgcn/analysis/float_modes.h"

#include <algorithm>

#include "reference/error.h"

namespace lanecheck::emulator::amdgcn {

HardwareField decode_hardware_field(const Statement& statement) {
  const uint32_t field = statement.immediate_field;
  const uint32_t shift = field >> 6 & 31;
  return {field & 63, shift, UINT32_MAX >> (31 - (field >> 11)) << shift};
}

std::optional<ModeUpdate> find_mode_update(const Statement& statement) {
  if (statement.mnemonic == "s_round_mode") return ModeUpdate{0xf, statement.immediate_field & 0xfU};
  if (statement.mnemonic == "s_denorm_mode") return ModeUpdate{0xf0, (statement.immediate_field & 0xfU) << 4};
  const HardwareField field = decode_hardware_field(statement);
  if (statement.mnemonic != "s_setreg_imm32_b32" || field.register_id != kModeRegisterId ||
      statement.operands.back().kind != Operand::Kind::integer)
    return std::nullopt;
  return ModeUpdate{field.mask,
                    static_cast<uint32_t>(statement.operands.back().integer) << field.shift & field.mask};
}

std::vector<std::vector<uint32_t>> find_possible_modes(std::span<const Statement> statements,
                                                       const ControlFlow& control_flow,
                                                       uint32_t initial_mode) {
  constexpr size_t kMaxModeCount = 64;
  using ModeSet = std::set<uint32_t>;
  std::vector<std::vector<uint32_t>> modes(statements.size());
  control_flow.propagate_states(
      ModeSet{initial_mode},
      [&](ModeSet& state, size_t index) {
        require(state.size() <= kMaxModeCount,
                "more than {} floating-point modes reach the instruction at {:#x}", kMaxModeCount,
                statements[index].address);
        modes[index].assign(state.begin(), state.end());
        if (const std::optional<ModeUpdate> update = find_mode_update(statements[index])) {
          state.clear();
          for (const uint32_t mode : modes[index]) state.insert((mode & ~update->mask) | update->bits);
        }
      },
      [](ModeSet& state, const ModeSet& other) {
        const size_t previous_count = state.size();
        state.insert(other.begin(), other.end());
        return state.size() != previous_count;
      });
  return modes;
}

}  // namespace lanecheck::emulator::amdgcn
