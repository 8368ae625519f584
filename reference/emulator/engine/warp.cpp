#include "reference/emulator/engine/warp.h"

#include <algorithm>

#include "reference/emulator/engine/group_executor.h"

namespace lanecheck::emulator::engine {

Warp::Warp(GroupExecutor& owner, Block& parent, int index_in_group, int index_in_block)
    : executor(owner),
      block(parent),
      index(index_in_group),
      block_warp_index(index_in_block),
      launched_lanes(make_lane_mask(
          std::min(owner.context.get_thread_count() - index_in_block * owner.context.get_wave_size(),
                   owner.context.get_wave_size()))) {}

void Warp::exit_lanes(WarpMask lanes) {
  running_lanes &= ~lanes;
  live_lanes &= ~lanes;
  executor.record_progress();
  if (live_lanes == 0) --block.live_warp_count;
}

WaveEvent Warp::make_event(const Instruction& instruction, LaneMask lanes) const {
  return {index, lanes << instruction.first_lane, executor.kernel.get_location(instruction.index)};
}

LaneMask Warp::get_live_wave_lanes() const {
  return executor.program.has_uniform_control_flow ? launched_lanes : live_lanes;
}

void Warp::emit_collective(const Instruction& instruction, CollectiveKind kind, LaneMask lanes,
                           LaneMask member_mask, const LaneMask* source_lanes) {
  if ((!executor.kernel.is_checked && !is_recorded()) || is_replaying) return;
  Collective collective{{index, lanes, executor.kernel.get_location(instruction.index)},
                        kind,
                        instruction.statement->mnemonic.c_str(),
                        member_mask,
                        get_live_wave_lanes(),
                        source_lanes};
  WaitPoint wait_point{};
  const LaneMask absent_lanes = member_mask & live_lanes & ~lanes;
  for (const LaneGroup& group : groups) {
    if (group.state != LaneGroup::State::converging || (group.lanes & absent_lanes & -absent_lanes) == 0)
      continue;
    const Instruction& other = executor.program.instructions[group.next_instruction];
    const bool has_mask = other.convergence == Convergence::member_mask;
    wait_point = {other.statement->mnemonic.c_str(),
                  has_mask ? read_lane(other.sources.back(), find_first_lane(absent_lanes)) : 0,
                  executor.kernel.get_location(other.index)};
    collective.absent_lane = &wait_point;
  }
  executor.context.emit_collective(collective);
}

void Warp::report_violation(const Instruction& instruction, FindingKind kind, LaneMask lanes,
                            const std::string& message) {
  if (is_replaying) return;
  executor.context.report_violation(kind, make_event(instruction, lanes), [&] { return message; });
}

void Warp::report_index_overflow(const Instruction& access, WarpMask lanes, const Instruction& cause,
                                 int64_t exact_value, Address address) {
  BlockContext& context = executor.context;
  const MappedTensor* tensor = executor.origins[access.index];
  const WaveEvent access_event = make_event(access, lanes);
  const WaveEvent event{index, access_event.lanes, executor.kernel.get_location(cause.index)};
  Finding* finding = context.report_violation(FindingKind::index_overflow, event, [&] {
    return fmt::format("32-bit overflow: offset {} wraps to {} and reaches the address of {} at {}",
                       exact_value, static_cast<int32_t>(exact_value),
                       tensor != nullptr ? "an access to " + tensor->name : "an access",
                       context.format_location(access_event.location));
  });
  if (finding != nullptr && tensor != nullptr) finding->element = tensor->locate_element(address);
}

bool Warp::is_recorded() const { return executor.context.is_recorded(); }

AsyncId Warp::create_async_id() { return ++executor.last_async_id; }

void Warp::enqueue_async(AsyncQueue queue, AsyncId id, WarpMask lanes) {
  if (!executor.kernel.is_checked) return;
  AsyncState& state = async_states.at(std::to_underlying(queue));
  // Only a loop that never waits for its groups gets this far.
  constexpr size_t kMaxPendingCount = 1 << 18;
  if (state.operations.size() == kMaxPendingCount)
    state.operations.erase(state.operations.begin(), state.operations.begin() + kMaxPendingCount / 2);
  state.operations.push_back({id, lanes, lanes, state.commit_counts});
}

void Warp::commit_async_group(AsyncQueue queue, WarpMask lanes) {
  Row<uint32_t>& counts = async_states.at(std::to_underlying(queue)).commit_counts;
  for (int lane = 0; lane < kLaneCount; ++lane) counts[lane] += lanes >> lane & 1;
}

void Warp::wait_for_async_groups(const Instruction& instruction, AsyncQueue queue, uint64_t max_pending_count,
                                 WarpMask lanes) {
  AsyncState& state = async_states.at(std::to_underlying(queue));
  for (AsyncOperation& operation : state.operations) {
    WarpMask completed_lanes = 0;
    for_each_lane(operation.lanes & lanes, [&](int lane) {
      const uint32_t age = state.commit_counts[lane] - operation.group_numbers[lane];
      completed_lanes |= WarpMask{age > max_pending_count} << lane;
    });
    if (completed_lanes == 0) continue;
    executor.context.emit_async_completion(make_event(instruction, completed_lanes), operation.id);
    operation.lanes &= ~completed_lanes;
  }
  std::erase_if(state.operations, [](const AsyncOperation& operation) { return operation.lanes == 0; });
}

}  // namespace lanecheck::emulator::engine
