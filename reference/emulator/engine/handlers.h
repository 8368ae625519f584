// The handlers that both front ends emit.
#pragma once

#include "reference/emulator/engine/warp.h"

namespace lanecheck::emulator::engine {

// Copies the source to the destination, between any widths. `immediate` is 1 to extend the sign.
LANECHECK_SIMD void execute_copy(Warp& warp, const Instruction& instruction, WarpMask lanes);
// Whether the source equals `immediate`.
LANECHECK_SIMD void execute_test_equal(Warp& warp, const Instruction& instruction, WarpMask lanes);
void execute_read_clock(Warp& warp, const Instruction& instruction, WarpMask lanes);
// To the instruction whose index is `immediate`.
void execute_branch(Warp& warp, const Instruction& instruction, WarpMask lanes);
void execute_exit(Warp& warp, const Instruction& instruction, WarpMask lanes);
void execute_trap(Warp& warp, const Instruction& instruction, WarpMask lanes);
void execute_yield(Warp& warp, const Instruction& instruction, WarpMask lanes);
// `immediate` is a FenceScope.
void execute_fence(Warp& warp, const Instruction& instruction, WarpMask lanes);

// The address is sources[0] plus `immediate`, and the details are an AccessRequest. A load has a destination
// for each element. A store's elements are its further sources: 1, 2, 4 or 8, or 3 of 32 bits.
Handler get_load_handler(int element_bits, bool is_signed);
Handler get_store_handler(int element_bits, size_t element_count);

}  // namespace lanecheck::emulator::engine
