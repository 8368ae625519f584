#include "reference/emulator/engine/lanewise.h"

namespace lanecheck::emulator::engine {
namespace {

template <class T>
[[gnu::always_inline]] inline void execute_and_restore(Warp& warp, const Instruction& instruction,
                                                       WarpMask lanes, Handler handler) {
  const Row<T> previous_values = warp.get_row<T>(instruction.destinations[0]);
  handler(warp, instruction, kFullMask);
  warp.write_row(instruction.destinations[0], previous_values, ~lanes);
}

}  // namespace

LANECHECK_SIMD [[gnu::noinline]] void execute_masked(Warp& warp, const Instruction& instruction,
                                                     WarpMask lanes, Handler handler) {
  if (instruction.destinations[0].bits == 64) {
    execute_and_restore<uint64_t>(warp, instruction, lanes, handler);
  } else {
    execute_and_restore<uint32_t>(warp, instruction, lanes, handler);
  }
}

void execute_lane_function(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const auto& function = instruction.get_details<LaneFunction>();
  const auto read_source = [&](size_t source, int index) {
    return source < instruction.sources.size() ? warp.read_lane(instruction.sources[source], index) : 0;
  };
  for (; lanes != 0; lanes &= lanes - 1) {
    const int index = std::countr_zero(lanes);
    Lane lane{read_source(0, index), read_source(1, index), read_source(2, index), read_source(3, index)};
    warp.write_lane(instruction.destinations[0], index, function(lane));
    if (instruction.destinations.size() == 2) {
      warp.write_lane(instruction.destinations[1], index, lane.second_result);
    }
  }
}

}  // namespace lanecheck::emulator::engine
