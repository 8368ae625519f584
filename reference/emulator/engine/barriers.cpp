#include "reference/emulator/engine/barriers.h"

#include <algorithm>

#include "reference/emulator/engine/group_executor.h"

namespace lanecheck::emulator::engine {
namespace {

// These never equal the shared address of an mbarrier.
SyncObject get_barrier_object(const Block& block, size_t barrier_index) {
  return SyncObject{1} << 63 | static_cast<SyncObject>(block.group_rank) << 8 | barrier_index;
}

SyncObject get_cluster_object(const Cluster& cluster) {
  return get_barrier_object(*cluster.blocks[0], kBarrierCount);
}

const Instruction& get_program_instruction(const Warp& warp, const Instruction& instruction) {
  return warp.executor.program.instructions[instruction.index];
}

void emit_barrier_events(GroupExecutor& executor, NamedBarrier& barrier, SyncObject object) {
  std::vector<Warp*>& warps = barrier.waiting_warps;
  std::ranges::sort(warps, {}, &Warp::index);
  std::vector<WaveEvent> arrivals;
  arrivals.reserve(warps.size());
  for (const Warp* warp : warps)
    arrivals.push_back(warp->make_event(*warp->awaited_barrier, warp->get_live_wave_lanes()));
  // Only a barrier without a count also waits for the warps that exit.
  const bool orders_whole_block = barrier.expected_warp_count == 0
                                      ? std::cmp_equal(warps.size(), executor.count_live_warps())
                                      : std::cmp_equal(warps.size(), executor.context.get_waves_per_block());
  if (orders_whole_block && executor.blocks.size() == 1) return executor.context.emit_barrier(arrivals);
  for (const WaveEvent& arrival : arrivals) executor.context.emit_release(arrival, object);
  executor.context.emit_phase_completion(object);
  for (const WaveEvent& arrival : arrivals) executor.context.emit_acquire(arrival, object);
}

void release_if_complete(GroupExecutor& executor, Block& block, size_t barrier_index) {
  NamedBarrier& barrier = block.barriers.at(barrier_index);
  const int expected_count =
      barrier.expected_warp_count != 0 ? barrier.expected_warp_count : block.live_warp_count;
  if (barrier.arrived_warp_count == 0 || barrier.arrived_warp_count < expected_count) return;
  if (executor.kernel.is_checked && !barrier.waiting_warps.empty())
    emit_barrier_events(executor, barrier, get_barrier_object(block, barrier_index));
  for (Warp* warp : barrier.waiting_warps) {
    const Instruction& instruction = *std::exchange(warp->awaited_barrier, nullptr);
    if (instruction.destinations.empty()) continue;
    const auto mode = static_cast<BarrierMode>(instruction.immediate);
    const uint32_t result = mode == BarrierMode::count ? barrier.true_count
                            : mode == BarrierMode::all ? barrier.true_count == barrier.thread_count
                                                       : barrier.true_count != 0;
    for_each_lane(warp->live_lanes,
                  [&](int lane) { warp->write_lane(instruction.destinations[0], lane, result); });
  }
  barrier.waiting_warps.clear();
  barrier.arrived_warp_count = 0;
  barrier.thread_count = barrier.true_count = 0;
}

// The scheduler forces a barrier that some live lanes never reach.
bool check_whole_warp(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  if (lanes == warp.live_lanes) return true;
  warp.report_violation(instruction, FindingKind::divergent_barrier, lanes,
                        fmt::format("divergent barrier: lane {} of this warp never reaches it",
                                    find_first_lane(warp.live_lanes & ~lanes)));
  warp.executor.stop_launch();
  return false;
}

void complete_cluster_phase(Warp& warp) {
  Cluster& cluster = *warp.block.cluster;
  int live_warp_count = 0;
  for (const Block* block : cluster.blocks) live_warp_count += block->live_warp_count;
  if (cluster.arrived_warp_count == 0 || cluster.arrived_warp_count < live_warp_count) return;
  warp.executor.context.emit_phase_completion(get_cluster_object(cluster));
  cluster.arrived_warp_count = 0;
  ++cluster.phase;
  warp.executor.record_progress();
}

}  // namespace

void execute_barrier(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  if (!check_whole_warp(warp, instruction, lanes)) return;
  const uint64_t barrier_index = warp.read_lane(instruction.sources[0], find_first_lane(lanes));
  const uint64_t thread_count = warp.read_lane(instruction.sources[1], find_first_lane(lanes));
  if (barrier_index >= kBarrierCount || thread_count % kLaneCount != 0) {
    warp.report_violation(
        instruction, FindingKind::invalid_operand, lanes,
        fmt::format("barrier {} with {} threads: the index must be below {} and the count a multiple of {}",
                    barrier_index, thread_count, kBarrierCount, kLaneCount));
    return warp.executor.stop_launch();
  }
  NamedBarrier& barrier = warp.block.barriers.at(barrier_index);
  barrier.expected_warp_count = static_cast<int>(thread_count / kLaneCount);
  ++barrier.arrived_warp_count;
  if (instruction.sources.size() > 2) {
    barrier.thread_count += std::popcount(lanes);
    barrier.true_count += std::popcount(warp.read_predicate(instruction.sources[2]) & lanes);
  }
  if (static_cast<BarrierMode>(instruction.immediate) == BarrierMode::arrive) {
    warp.executor.context.emit_release(warp.make_event(instruction, lanes),
                                       get_barrier_object(warp.block, barrier_index));
  } else {
    warp.awaited_barrier = &get_program_instruction(warp, instruction);
    barrier.waiting_warps.push_back(&warp);
  }
  release_if_complete(warp.executor, warp.block, barrier_index);
}

void execute_cluster_arrive(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  if (!check_whole_warp(warp, instruction, lanes)) return;
  Cluster& cluster = *warp.block.cluster;
  warp.executor.context.emit_release(warp.make_event(instruction, lanes), get_cluster_object(cluster));
  if (std::exchange(warp.awaited_cluster_phase, cluster.phase) != cluster.phase) ++cluster.arrived_warp_count;
  complete_cluster_phase(warp);
}

void execute_cluster_wait(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const Cluster& cluster = *warp.block.cluster;
  if (warp.awaited_cluster_phase.value_or(cluster.phase) == cluster.phase)
    return warp.move_lanes(lanes, instruction.index, LaneGroup::State::yielded);
  warp.executor.context.emit_acquire(warp.make_event(instruction, lanes), get_cluster_object(cluster));
}

void leave_barriers(Warp& warp, const Instruction& instruction) {
  if (warp.executor.blocks.size() > 1) {
    for (const SyncObject object :
         {get_barrier_object(warp.block, 0), get_cluster_object(*warp.block.cluster)})
      warp.executor.context.emit_release(warp.make_event(instruction, kFullMask), object);
  }
  for (size_t index = 0; index < kBarrierCount; ++index)
    release_if_complete(warp.executor, warp.block, index);
  Cluster& cluster = *warp.block.cluster;
  if (warp.awaited_cluster_phase == cluster.phase) --cluster.arrived_warp_count;
  complete_cluster_phase(warp);
}

}  // namespace lanecheck::emulator::engine
