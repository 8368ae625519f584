// Decides when the lanes that wait at collective instructions may execute them.
#pragma once

#include "reference/emulator/engine/warp.h"

namespace lanecheck::emulator::engine {

// Follows a program's rows. It holds the operands of lanes that meet from different instructions.
constexpr uint32_t kMaxGatheredOperandCount = 8;
constexpr uint32_t kConvergenceScratchBytes = kMaxGatheredOperandCount * sizeof(Row<uint64_t>);

// Those of `lanes`, which are at `instruction`, whose live members are all in `arrived_lanes`.
WarpMask find_ready_lanes(const Warp& warp, const Instruction& instruction, WarpMask lanes,
                          WarpMask arrived_lanes);

// Executes one collective whose members have all arrived, or with `is_forced` any. Returns false if there is
// none.
bool execute_converged_lanes(Warp& warp, bool is_forced);

}  // namespace lanecheck::emulator::engine
