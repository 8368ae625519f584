#include "reference/emulator/checkers/async_operations.h"

#include <utility>

namespace lanecheck::emulator {

void AsyncOperations::begin_group() {
  if (std::exchange(keeps_group_, false)) {
    earlier_operation_count_ = operations_.size();
    earlier_completion_count_ = completions_.size();
  }
  operations_.resize(earlier_operation_count_);
  completions_.resize(earlier_completion_count_);
  if (!indices_.empty()) indices_.clear();
}

void AsyncOperations::clear() {
  keeps_group_ = false;
  earlier_operation_count_ = earlier_completion_count_ = 0;
  begin_group();
}

uint32_t AsyncOperations::get_index(AsyncId id) {
  const auto [entry, is_new] = indices_.try_emplace(id, operations_.size());
  if (is_new) operations_.push_back({happens_before_.get_time()});
  return entry->second;
}

AccessRecord AsyncOperations::add_access(const MemoryAccess& access, bool outlives_group) {
  keeps_group_ = keeps_group_ || outlives_group;
  const uint32_t index = get_index(access.async_id);
  operations_[index].wave = access.wave;
  if (access.issuing_lane >= 0) operations_[index].has_issuing_lane = true;
  return kAsyncRecord | make_record(index);
}

void AsyncOperations::append_completion(Operation& operation, LaneMask lanes, int wave_or_slot) {
  const uint32_t previous = std::exchange(operation.last_completion, completions_.size());
  completions_.push_back({lanes, wave_or_slot, happens_before_.get_time(), previous});
}

void AsyncOperations::add_completion(const WaveEvent& event, AsyncId id) {
  if (event.lanes == 0) return;
  Operation& operation = operations_[get_index(id)];
  append_completion(operation, event.lanes, event.wave);
  if (operation.wait_time == 0 && event.lanes == make_lane_mask(wave_size_) && event.wave == operation.wave)
    operation.wait_time = happens_before_.get_time();
  // The accesses of a matrix instruction belong to all the lanes that wait for it.
  if (operation.has_issuing_lane && !std::has_single_bit(event.lanes))
    happens_before_.add_wave_barrier(event.wave, event.lanes, make_lane_mask(wave_size_));
}

void AsyncOperations::add_release(AsyncId id, SyncObject object) {
  append_completion(operations_[get_index(id)], 0, happens_before_.get_phase_slot(object));
}

Ordering AsyncOperations::get_ordering(AccessRecord& record, int thread) {
  const int issuing_thread = get_record_thread(record);
  const uint32_t last_completion = operations_[get_record_time(record)].last_completion;
  Ordering ordering = Ordering::not_awaited;
  for (uint32_t index = last_completion; index != kNoCompletion; index = completions_[index].previous) {
    const auto& [lanes, wave_or_slot, time, previous] = completions_[index];
    if (lanes == 0) {
      if (happens_before_.is_phase_acquired(time, wave_or_slot, thread / wave_size_))
        return Ordering::ordered;
      continue;
    }
    const bool is_issuing_wave = wave_or_slot == issuing_thread / wave_size_;
    if (is_issuing_wave && !is_lane_in_mask(lanes, issuing_thread % wave_size_)) continue;
    const int waiting_thread =
        is_issuing_wave ? issuing_thread : wave_or_slot * wave_size_ + find_first_lane(lanes);
    ordering = Ordering::concurrent;
    if (!happens_before_.is_ordered(time, waiting_thread, thread)) continue;
    if (is_issuing_wave && index == last_completion && previous == kNoCompletion)
      record = make_record(time, get_record_site(record), issuing_thread) | (record & kRedundantRecord);
    return Ordering::ordered;
  }
  return ordering;
}

}  // namespace lanecheck::emulator
