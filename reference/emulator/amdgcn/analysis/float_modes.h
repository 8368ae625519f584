// The values that the MODE register can have at each statement.
#pragma once

#include "reference/emulator/amdgcn/analysis/control_flow.h"

namespace lanecheck::emulator::amdgcn {

constexpr uint32_t kModeRegisterId = 1;

// The operand of s_setreg and s_getreg.
struct HardwareField {
  uint32_t register_id;
  uint32_t shift;
  uint32_t mask;  // Shifted.
};

HardwareField decode_hardware_field(const Statement& statement);

struct ModeUpdate {
  uint32_t mask;
  uint32_t bits;
};

// Empty unless the statement writes a constant to MODE.
std::optional<ModeUpdate> find_mode_update(const Statement& statement);

// By statement. An unreachable one has none.
std::vector<std::vector<uint32_t>> find_possible_modes(std::span<const Statement> statements,
                                                       const ControlFlow& control_flow,
                                                       uint32_t initial_mode);

}  // namespace lanecheck::emulator::amdgcn
