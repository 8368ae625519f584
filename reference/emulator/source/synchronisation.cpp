// Where lanes wait for each other, and which lane runs next.
#include <algorithm>
#include <cstring>
#include <utility>

#include "reference/emulator/source/executor.h"
#include "reference/emulator/source/fibers.h"

namespace lanecheck::emulator {
namespace {

bool is_same_site(CallSite a, CallSite b) {
  return std::bit_cast<uintptr_t>(a) == std::bit_cast<uintptr_t>(b) ||
         (a.line() == b.line() && a.column() == b.column() && std::strcmp(a.file_name(), b.file_name()) == 0);
}

bool is_same_collective(const PendingCollective& a, const PendingCollective& b) {
  return a.instruction == b.instruction && a.mask == b.mask &&
         (is_same_site(a.site, b.site) || a.instruction->kind == CollectiveKind::wave_barrier);
}

LaneMask get_expected_lanes(const Lane& lane) { return lane.pending.mask & lane.wave->live_lanes; }

LaneMask find_arrived_lanes(const Lane& lane) {
  LaneMask arrived_lanes = 0;
  for_each_lane(lane.wave->waiting_lanes & lane.pending.mask, [&](int other) {
    if (is_same_collective(lane.pending, lane.wave->lanes[other].pending))
      arrived_lanes |= get_lane_bit(other);
  });
  return arrived_lanes;
}

bool have_all_arrived(const Lane& lane) {
  const LaneMask expected_lanes = get_expected_lanes(lane);
  return (expected_lanes & ~lane.wave->waiting_lanes) == 0 && find_arrived_lanes(lane) == expected_lanes;
}

}  // namespace

void SourceExecutor::wait_for_collective(Lane& lane, const CollectiveInstruction& instruction, LaneMask mask,
                                         void* operands, CallSite site) {
  mask &= make_lane_mask(target_.wave_size);
  if (!is_lane_in_mask(mask, lane.index)) [[unlikely]] {
    block_.emit_collective(
        {make_event(lane, site), instruction.kind, instruction.name, mask, lane.wave->live_lanes});
    return;
  }
  lane.pending = {&instruction, mask, site, operands};
  lane.wave->waiting_lanes |= get_lane_bit(lane.index);
  if (have_all_arrived(lane)) {
    execute_collective(lane, get_expected_lanes(lane));
    push_ready_lanes(*lane.wave, get_expected_lanes(lane) & ~get_lane_bit(lane.index));
  } else {
    suspend_lane(lane);
  }
}

int SourceExecutor::wait_for_barrier(Lane& lane, CallSite site, bool predicate) {
  pending_barrier_count_ += predicate ? 1 : 0;
  lane.pending = {nullptr, 0, site, nullptr};
  suspend_lane(lane);
  return completed_barrier_count_;
}

// Not inlined, since it runs once per wave and its callers once per lane.
[[gnu::noinline]] void SourceExecutor::execute_collective(const Lane& lane, LaneMask lanes) {
  Wave& wave = *lane.wave;
  const CollectiveInstruction& instruction = *lane.pending.instruction;
  wave.waiting_lanes &= ~lanes;
  Collective event{{wave.index, lanes, get_location(lane.pending.site)},
                   instruction.kind,
                   instruction.name,
                   lane.pending.mask,
                   wave.live_lanes};
  event.source_lanes = instruction.execute(wave, lanes);
  WaitPoint wait_point{};
  if (const LaneMask absent_lanes = get_expected_lanes(lane) & ~lanes) {
    const PendingCollective& other = wave.lanes[find_first_lane(absent_lanes)].pending;
    wait_point = {other.instruction != nullptr ? other.instruction->name : "__syncthreads", other.mask,
                  get_location(other.site)};
    event.absent_lane = &wait_point;
  }
  block_.emit_collective(event);
}

// Returns false if no lane of the wave waits at a collective.
[[gnu::noinline]] bool SourceExecutor::release_stalled_collective(Wave& wave) {
  // Lanes that skipped a branch tend to wait at a later line, so releasing the earliest line of a deadlock
  // first keeps one fault from causing further findings.
  const Lane* selected = nullptr;
  for (LaneMask remaining = wave.waiting_lanes; remaining != 0; remaining &= remaining - 1) {
    const Lane& lane = wave.lanes[find_first_lane(remaining)];
    if (have_all_arrived(lane)) {  // The lanes that it was waiting for have exited.
      selected = &lane;
      break;
    }
    if (selected == nullptr || lane.pending.site.line() < selected->pending.site.line()) selected = &lane;
  }
  if (selected == nullptr) return false;
  const LaneMask lanes = find_arrived_lanes(*selected);
  execute_collective(*selected, lanes);
  push_ready_lanes(wave, lanes);
  return true;
}

[[gnu::noinline]] void SourceExecutor::release_barrier() {
  barrier_arrivals_.clear();
  for (const Wave& wave : waves_) {
    const Lane* group_leader = nullptr;
    for_each_lane(wave.live_lanes, [&](int index) {
      const Lane& lane = wave.lanes[index];
      if (group_leader != nullptr && is_same_site(lane.pending.site, group_leader->pending.site)) {
        barrier_arrivals_.back().lanes |= get_lane_bit(index);
      } else {
        group_leader = &lane;
        barrier_arrivals_.push_back(make_event(lane, lane.pending.site));
      }
    });
  }
  if (barrier_arrivals_.empty()) return;
  completed_barrier_count_ = std::exchange(pending_barrier_count_, 0);
  block_.emit_barrier(barrier_arrivals_);
  push_live_lanes();
}

void SourceExecutor::push_ready_lanes(const Wave& wave, LaneMask lanes) {
  for (const int lane : block_.get_schedule().lane_order) {
    if (is_lane_in_mask(lanes, lane)) ready_lanes_.push_back(&wave.lanes[lane]);
  }
}

void SourceExecutor::push_live_lanes() {
  block_.get_schedule().reorder();
  for (const int wave : block_.get_schedule().wave_order)
    push_ready_lanes(waves_[wave], waves_[wave].live_lanes);
}

Lane* SourceExecutor::pop_ready_lane() {
  if (ready_lanes_.empty()) [[unlikely]] {
    if (std::ranges::none_of(waves_, [&](Wave& wave) { return release_stalled_collective(wave); }) &&
        !release_deadlocked_mbarriers())
      release_barrier();
    if (ready_lanes_.empty()) return nullptr;
  }
  Lane* lane = ready_lanes_.back();
  ready_lanes_.pop_back();
  return lane;
}

}  // namespace lanecheck::emulator
