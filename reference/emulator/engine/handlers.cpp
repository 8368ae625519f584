#include "reference/emulator/engine/handlers.h"

#include "reference/emulator/engine/barriers.h"
#include "reference/emulator/engine/group_executor.h"

namespace lanecheck::emulator::engine {
namespace {

template <class T>
LANECHECK_SIMD void execute_load(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const auto& request = instruction.get_details<AccessRequest>();
  Row<std::byte*> pointers;
  warp.resolve_access(instruction, request, lanes,
                      warp.compute_addresses({instruction.sources[0], instruction.immediate}), pointers);
  size_t offset = 0;
  for (const Register destination : instruction.destinations) {
    auto& row = warp.get_row<RowElement<T>>(destination);
    const auto load_lane = [&](int lane) {
      T value;
      std::memcpy(&value, pointers[lane] + offset, sizeof value);
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): ld.s8 extends the sign.
      row[lane] = static_cast<RowElement<T>>(value);
    };
    if (lanes == kFullMask) {
#pragma GCC unroll 8
      for (int lane = 0; lane < kLaneCount; ++lane) load_lane(lane);
    } else {
      for_each_lane(lanes, load_lane);
    }
    offset += sizeof(T);
  }
  if (instruction.changes_control_flow) warp.yield_lanes(instruction);
}

template <class T, size_t Count>
LANECHECK_SIMD void execute_store(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  Row<std::array<T, Count>> values;
  for (size_t element = 0; element < Count; ++element) {
    const auto& row = warp.get_row<RowElement<T>>(instruction.sources[element + 1]);
    for (int lane = 0; lane < kLaneCount; ++lane) values[lane][element] = static_cast<T>(row[lane]);
  }
  AccessRequest request = instruction.get_details<AccessRequest>();
  request.stored_values = reinterpret_cast<const std::byte*>(values.data());
  Row<std::byte*> pointers;
  warp.resolve_access(instruction, request, lanes,
                      warp.compute_addresses({instruction.sources[0], instruction.immediate}), pointers);
  for_each_lane(lanes, [&](int lane) { std::memcpy(pointers[lane], &values[lane], sizeof values[lane]); });
}

template <class T>
Handler select_store(size_t count) {
  return std::array{execute_store<T, 1>, execute_store<T, 2>, execute_store<T, 4>, execute_store<T, 8>}.at(
      std::countr_zero(count));
}

}  // namespace

LANECHECK_SIMD void execute_copy(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const Register source = instruction.sources[0];
  const Register destination = instruction.destinations[0];
  if (source.bits == 64 && destination.bits == 64)
    return warp.write_row(destination, warp.get_row<uint64_t>(source), lanes);
  if (source.bits != 64 && destination.bits != 64)
    return warp.write_row(destination, warp.get_row(source), lanes);
  if (source.bits == 64) {
    Row<uint32_t> values;
    for (int lane = 0; lane < kLaneCount; ++lane) values[lane] = warp.get_row<uint64_t>(source)[lane];
    return warp.write_row(destination, values, lanes);
  }
  const uint64_t kept_bits = instruction.immediate != 0 ? UINT64_MAX : UINT32_MAX;
  Row<uint64_t> values;
  for (int lane = 0; lane < kLaneCount; ++lane)
    values[lane] = int64_t{static_cast<int32_t>(warp.get_row(source)[lane])} & kept_bits;
  warp.write_row(destination, values, lanes);
}

LANECHECK_SIMD void execute_test_equal(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const Row<uint32_t>& source = warp.get_row(instruction.sources[0]);
  const auto expected = static_cast<uint32_t>(instruction.immediate);
  Row<uint32_t> results;
  for (int lane = 0; lane < kLaneCount; ++lane) results[lane] = source[lane] == expected;
  warp.write_row(instruction.destinations[0], results, lanes);
}

// It advances with the instructions executed, so that a run is repeatable.
void execute_read_clock(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const uint64_t time = warp.executor.lane_instruction_count + instruction.index;
  for_each_lane(lanes, [&](int lane) { warp.write_lane(instruction.destinations[0], lane, time); });
}

void execute_branch(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  warp.move_lanes(lanes, static_cast<uint32_t>(instruction.immediate), LaneGroup::State::runnable);
}

void execute_exit(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  warp.exit_lanes(lanes);
  if (warp.live_lanes == 0) leave_barriers(warp, instruction);
}

void execute_trap(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  warp.report_violation(instruction, FindingKind::assertion_failed, lanes,
                        fmt::format("{} aborts the kernel", instruction.statement->mnemonic));
  warp.executor.stop_launch();
}

void execute_yield(Warp& warp, const Instruction& instruction, WarpMask /*lanes*/) {
  warp.yield_lanes(instruction);
}

void execute_fence(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  warp.executor.context.emit_fence(warp.make_event(instruction, lanes),
                                   static_cast<FenceScope>(instruction.immediate));
}

Handler get_load_handler(int element_bits, bool is_signed) {
  if (element_bits == 8) return is_signed ? execute_load<int8_t> : execute_load<uint8_t>;
  if (element_bits == 16) return is_signed ? execute_load<int16_t> : execute_load<uint16_t>;
  return element_bits == 32 ? execute_load<uint32_t> : execute_load<uint64_t>;
}

Handler get_store_handler(int element_bits, size_t element_count) {
  if (element_bits == 32 && element_count == 3) return execute_store<uint32_t, 3>;
  return std::array{select_store<uint8_t>, select_store<uint16_t>, select_store<uint32_t>,
                    select_store<uint64_t>}
      .at(std::countr_zero(element_bits / 8U))(element_count);
}

}  // namespace lanecheck::emulator::engine
