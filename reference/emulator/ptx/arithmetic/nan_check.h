// For instructions whose NaN results ptxas decides, as it swaps operands, or merges and removes instructions.
#pragma once

#include "reference/emulator/ptx/arithmetic/lanewise.h"

namespace lanecheck::emulator::ptx::arithmetic {

// Lowers the launch's evidence if the destination holds a NaN in one of `lanes`.
LANECHECK_SIMD void check_nan_result(Warp& warp, const Instruction& instruction, WarpMask lanes,
                                     int element_bits);

template <int ElementBits, Handler Execute = execute_lane_function>
void execute_with_nan_check(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  Execute(warp, instruction, lanes);
  check_nan_result(warp, instruction, lanes, ElementBits);
}

template <int ElementBits, class Function>
Handler vectorise_with_nan_check(Function /*function*/) {
  return execute_with_nan_check<ElementBits, vectorise(Function{})>;
}

// The handler of a LaneFunction.
Handler get_nan_checking_handler(int element_bits);

}  // namespace lanecheck::emulator::ptx::arithmetic
