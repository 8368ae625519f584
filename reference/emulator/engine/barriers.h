// The barriers of a block and of a cluster. They count warps, as the hardware does.
#pragma once

#include "reference/emulator/engine/warp.h"

namespace lanecheck::emulator::engine {

enum class BarrierMode { sync, arrive, count, all, any };

// The sources are the barrier's index, its thread count or 0, and the predicate of a reduction. `immediate`
// is a BarrierMode.
void execute_barrier(Warp& warp, const Instruction& instruction, WarpMask lanes);
void execute_cluster_arrive(Warp& warp, const Instruction& instruction, WarpMask lanes);
void execute_cluster_wait(Warp& warp, const Instruction& instruction, WarpMask lanes);
// The warp has exited, so barriers no longer wait for it.
void leave_barriers(Warp& warp, const Instruction& instruction);

}  // namespace lanecheck::emulator::engine
