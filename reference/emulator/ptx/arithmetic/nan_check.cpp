#include "reference/emulator/ptx/arithmetic/nan_check.h"

#include <cmath>

#include "reference/emulator/engine/group_executor.h"
#include "reference/emulator/ptx/arithmetic/integer_format.h"

namespace lanecheck::emulator::ptx::arithmetic {
namespace {

template <class T, class Predicate>
[[gnu::always_inline]] inline WarpMask find_matching_lanes(const Row<T>& row, Predicate is_match) {
  WarpMask lanes = 0;
  for (uint32_t lane = 0; lane < kLaneCount; ++lane) lanes |= WarpMask{is_match(row[lane])} << lane;
  return lanes;
}

}  // namespace

LANECHECK_SIMD void check_nan_result(Warp& warp, const Instruction& instruction, WarpMask lanes,
                                     int element_bits) {
  const Register result = instruction.destinations[0];
  WarpMask nan_lanes = 0;
  if (element_bits == 64) {
    nan_lanes = find_matching_lanes(warp.get_row<uint64_t>(result),
                                    [](uint64_t word) { return std::isnan(std::bit_cast<double>(word)); });
  } else {
    // A narrower NaN result is the largest positive code.
    const uint32_t low_mask = make_low_mask(element_bits);
    const uint32_t high_mask = make_low_mask(result.bits) & ~low_mask;
    nan_lanes = find_matching_lanes(warp.get_row(result), [=](uint32_t word) {
      return (word & low_mask) == low_mask >> 1 || (word & high_mask) == 0x7fff0000;
    });
  }
  if ((nan_lanes & lanes) != 0) warp.executor.kernel.report_unspecified_result(*instruction.statement);
}

Handler get_nan_checking_handler(int element_bits) {
  if (element_bits == 16) return execute_with_nan_check<16>;
  return element_bits == 32 ? execute_with_nan_check<32> : execute_with_nan_check<64>;
}

}  // namespace lanecheck::emulator::ptx::arithmetic
