// PTX's mbarrier, for arrivals and waits within a block. The executor holds its state, not shared memory.
#include "reference/emulator/checkers/operands.h"
#include "reference/emulator/source/executor.h"
#include "reference/emulator/source/fibers.h"

namespace lanecheck::emulator {

void SourceExecutor::initialize_mbarrier(const Lane& lane, const uint64_t* address, int arrival_count,
                                         CallSite site) {
  if (!target_.has_mma())
    report_unsupported_instruction(block_, make_event(lane, site), "mbarrier", "sm80 or later");
  if (check_access(lane, AccessKind::store, address, sizeof *address, site)) {
    mbarriers_.insert_or_assign(address, Mbarrier{arrival_count, arrival_count});
  }
}

// The load is what races with the initialisation.
SourceExecutor::Mbarrier* SourceExecutor::find_mbarrier(const Lane& lane, const uint64_t* address,
                                                        CallSite site) {
  const auto entry = mbarriers_.find(address);
  if (entry != mbarriers_.end() && check_access(lane, AccessKind::load, address, sizeof *address, site))
    return &entry->second;
  block_.report_violation(FindingKind::invalid_operand, make_event(lane, site),
                          [] { return "the address is not that of an initialised mbarrier"; });
  return nullptr;
}

void SourceExecutor::arrive_at_mbarrier(const Lane& lane, const uint64_t* address, CallSite site) {
  Mbarrier* mbarrier = find_mbarrier(lane, address, site);
  if (mbarrier == nullptr) return;
  const SyncObject object = translate_pointer(address).address;
  block_.emit_release(make_event(lane, site), object);
  if (--mbarrier->pending_count > 0) return;
  mbarrier->pending_count = mbarrier->arrival_count;
  mbarrier->parity ^= 1;
  block_.emit_phase_completion(object);
  wake_waiting_lanes(*mbarrier);
}

void SourceExecutor::wait_for_mbarrier(Lane& lane, const uint64_t* address, uint32_t parity, CallSite site) {
  Mbarrier* mbarrier = find_mbarrier(lane, address, site);
  if (mbarrier == nullptr) return;
  while (mbarrier->parity == parity % 2 && !mbarrier->is_deadlocked) {
    lane.pending = {nullptr, 0, site, nullptr};
    mbarrier->waiting_lanes.push_back(&lane);
    suspend_lane(lane);
  }
  if (mbarrier->parity != parity % 2)
    return block_.emit_acquire(make_event(lane, site), translate_pointer(address).address);
  block_.report_violation(FindingKind::deadlock, make_event(lane, site), [] {
    return "deadlock: the thread waits at an mbarrier, and no thread can end the wait";
  });
  if (kernel_.is_traced) terminate_lane();
}

// They run last, so that the arriving wave gets as far ahead as it can.
void SourceExecutor::wake_waiting_lanes(Mbarrier& mbarrier) {
  ready_lanes_.insert(ready_lanes_.begin(), mbarrier.waiting_lanes.begin(), mbarrier.waiting_lanes.end());
  mbarrier.waiting_lanes.clear();
}

bool SourceExecutor::release_deadlocked_mbarriers() {
  for (auto& [address, mbarrier] : mbarriers_) {
    mbarrier.is_deadlocked |= !mbarrier.waiting_lanes.empty();
    wake_waiting_lanes(mbarrier);
  }
  return !ready_lanes_.empty();
}

void initialize_mbarrier(const uint64_t* mbarrier, int arrival_count, CallSite site) {
  running_lane->executor->initialize_mbarrier(*running_lane, mbarrier, arrival_count, site);
}

void arrive_at_mbarrier(const uint64_t* mbarrier, CallSite site) {
  running_lane->executor->arrive_at_mbarrier(*running_lane, mbarrier, site);
}

void wait_for_mbarrier(const uint64_t* mbarrier, uint32_t parity, CallSite site) {
  running_lane->executor->wait_for_mbarrier(*running_lane, mbarrier, parity, site);
}

}  // namespace lanecheck::emulator
