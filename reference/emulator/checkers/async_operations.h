// When and for whom each asynchronous operation is complete.
#pragma once

#include <unordered_map>
#include <vector>

#include "reference/emulator/checkers/access_history.h"

namespace lanecheck::emulator {

// How an earlier access relates to a later one.
enum class Ordering : uint8_t {
  ordered,
  concurrent,
  not_awaited,  // It is asynchronous, and no thread is known to have waited for it.
};

class AsyncOperations {
 public:
  AsyncOperations(HappensBefore& happens_before, int wave_size)
      : happens_before_(happens_before), wave_size_(wave_size) {}

  void begin_group();
  void clear();

  // Returns the record of an access of the operation, with no site or thread. `outlives_group` keeps the
  // operation for the groups that follow.
  AccessRecord add_access(const MemoryAccess& access, bool outlives_group);
  void add_completion(const WaveEvent& event, AsyncId id);
  void add_release(AsyncId id, SyncObject object);

  // For the next access of `thread`. Where it can, it converts `record` to an ordinary one, which is faster.
  Ordering get_ordering(AccessRecord& record, int thread);
  // A shortcut for the commonest case: converts `record` if its whole wave waited for it before the last
  // barrier.
  bool resolve_async_record(AccessRecord& record) const {
    if ((record & kAsyncRecord) == 0) return false;
    const Operation& operation = operations_[get_record_time(record)];
    if (operation.wait_time >= happens_before_.get_barrier_time() ||
        operation.wait_time < happens_before_.get_group_begin_time())
      return false;
    record = make_record(operation.wait_time) | (record & (make_record(1) - 1));
    return true;
  }
  Timestamp get_issue_time(AccessRecord record) const {
    return operations_[get_record_time(record)].issue_time;
  }
  size_t get_allocated_bytes() const {
    return operations_.size() * sizeof(Operation) + completions_.size() * sizeof(Completion) +
           indices_.size() * 40;
  }

 private:
  static constexpr uint32_t kNoCompletion = UINT32_MAX;

  struct Operation {
    Timestamp issue_time;
    uint32_t last_completion = kNoCompletion;
    int wave = -1;
    Timestamp wait_time = 0;  // When every lane of that wave first waited for it, or 0.
    bool has_issuing_lane = false;
  };

  struct Completion {
    LaneMask lanes;  // 0 if a synchronisation object completes it.
    int wave_or_slot;
    Timestamp time;
    uint32_t previous;
  };

  uint32_t get_index(AsyncId id);
  void append_completion(Operation& operation, LaneMask lanes, int wave_or_slot);

  HappensBefore& happens_before_;
  int wave_size_;
  std::unordered_map<AsyncId, uint32_t> indices_;  // For the current group.
  std::vector<Operation> operations_;
  std::vector<Completion> completions_;
  // The sizes at the start of the current group.
  size_t earlier_operation_count_ = 0;
  size_t earlier_completion_count_ = 0;
  bool keeps_group_ = false;
};

}  // namespace lanecheck::emulator
