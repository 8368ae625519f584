// Connects a front end to the observers. Each thread that runs blocks has one BlockContext.
#pragma once

#include <fmt/format.h>

#include <array>
#include <memory>
#include <vector>

#include "reference/emulator/core/direct_mapped_cache.h"
#include "reference/emulator/core/geometry.h"
#include "reference/emulator/core/run.h"

namespace lanecheck::emulator {

class AccessResolver;
class GroupFootprint;

class BlockContext {
 public:
  BlockContext(LaunchContext& launch, std::vector<Observer*> observers, ThreadOutput& output);
  ~BlockContext();

  // Takes groups from the launch's queue until it is empty.
  void run_blocks();

  const LaunchContext& get_launch() const { return launch_; }
  int get_wave_size() const { return wave_size_; }
  // Of one block.
  int get_thread_count() const { return static_cast<int>(count_elements(launch_.config.block)); }
  // The blocks that run together: a cluster, or the grid after request_co_residency. Events number the waves
  // of the whole group, block after block with x varying fastest.
  Index3 get_group_size() const { return group_size_; }
  int get_waves_per_block() const { return waves_per_block_; }
  // Within its block.
  int get_thread(int wave, int lane) const { return wave % waves_per_block_ * wave_size_ + lane; }
  // Of the group's first block.
  Index3 get_index() const { return index_; }
  Index3 get_block_index(int wave) const { return get_block_index(wave, index_); }
  Index3 get_block_index(int wave, Index3 first_block) const;
  // Its wave order covers one block.
  BlockSchedule& get_schedule() { return schedule_; }

  // For front ends.

  // Returns the lanes that may perform the access. The others have no memory there, or must stop.
  [[nodiscard]] LaneMask check_access(const MemoryAccess& access);
  // Also sets the pointers of the permitted lanes of a global access. Those of a load are valid until the
  // next global load. A lane that is not permitted reads poison.
  [[nodiscard]] LaneMask check_access(const MemoryAccess& access, std::byte** host_pointers);
  // What an undefined value that `location` produces consists of.
  std::byte get_poison_byte(LocationId location) const;
  void emit_collective(const Collective& collective);
  // Every live thread of the group takes part.
  void emit_barrier(std::span<const WaveEvent> arrivals);
  void emit_fence(const WaveEvent& event, FenceScope scope);
  // An acquire follows the releases of the object's completed phases.
  void emit_release(const WaveEvent& event, SyncObject object);
  void emit_phase_completion(SyncObject object);
  void emit_acquire(const WaveEvent& event, SyncObject object);
  // As if these lanes performed the operation's accesses now. For each lane, the first completion counts.
  void emit_async_completion(const WaveEvent& event, AsyncId id);
  // The operation is complete for the threads that acquire the object's current phase.
  void emit_async_release(AsyncId id, SyncObject object);
  // The group waits for global memory. If true, return from run_block, and the launch runs again in another
  // order. If false, the wait is a deadlock.
  [[nodiscard]] bool request_co_residency();
  // Starts no further block.
  void stop_launch();
  // Whether a lane log or a data-flow trace observes the run.
  bool is_recorded() const { return launch_.settings.is_recorded; }
  // Buffered, so that a run that is rolled back prints nothing.
  void print_text(std::string_view text);
  // An untraced kernel calls this before each atomic, which then sees the values of a serial run.
  void wait_for_earlier_blocks();
  // If true, the group's results will be discarded, and check_access refuses every access. Call it in loops,
  // at points that depend only on the kernel's execution.
  bool is_aborted() const {
    return ++poll_count_ > max_poll_count_ ||
           launch_.abort_reason.load(std::memory_order_relaxed) != AbortReason::none;
  }
  bool is_allocated(Address global_address);

  // For observers.

  std::byte* get_host_pointer(const MemoryAccess& access, int lane) {
    return access.space == AddressSpace::global
               ? access.host_pointers[lane]
               : executor_->get_host_pointer(access.space, access.addresses[lane]);
  }
  // The array that contains the address, or else the nearest one.
  const SharedArray& find_shared_array(Address address) const;
  // The tensor that names a global address: the access's origin, else one that contains it, else the nearest.
  const MappedTensor* find_tensor(const MemoryAccess& access, Address address) const;
  // "q[0,1,16]", "byte 20 of __shared__ tile"
  std::string format_address(const MemoryAccess& access, Address address) const;
  std::string format_address(AddressSpace space, Address address, AccessKind kind) const {
    return format_address({{}, space, kind, 1, nullptr}, address);
  }
  std::string format_location(LocationId location) const {
    return launch_.locations.resolve(location).format_brief();
  }
  void add_coverage_gap(CoverageGap gap) { output_.findings.add_coverage_gap(gap); }

  // Notes that `site` produces an undefined value, and returns whether to report that. A compiled kernel's
  // are reported only in a later run, once they are known to reach an output.
  bool record_undefined_value(LocationId site);
  // Before the group ends: its loads that later runs replace by poison.
  void record_racing_load(RacingLoad load) { group_.racing_loads.push_back(load); }
  // Makes one lane of a global load read poison in [offset, offset + bytes), without changing memory.
  void poison_load(const MemoryAccess& access, int lane, uint64_t offset, uint64_t bytes);

  // Reports a violation by each lane of `event`. Only a new finding calls `format_message` and is returned.
  template <std::invocable Formatter>
  Finding* report_violation(FindingKind kind, const WaveEvent& event, Formatter format_message) {
    Finding* finding = add_finding(kind, event);
    if (finding != nullptr) finding->message = format_message();
    return finding;
  }
  // The same for one lane's access to `address`, whose element the finding records.
  template <std::invocable Formatter>
  void report_access_violation(FindingKind kind, const MemoryAccess& access, int lane, Address address,
                               Formatter format_message) {
    const WaveEvent event{access.wave, get_lane_bit(access.get_performing_lane(lane)), access.location};
    if (Finding* finding = report_violation(kind, event, format_message)) {
      if (const MappedTensor* tensor = find_tensor(access, address))
        finding->element = tensor->locate_element(address);
    }
  }

 private:
  void begin_group(uint64_t queue_index);
  void end_group();
  void abort_run(AbortReason reason);
  Finding* add_finding(FindingKind kind, const WaveEvent& event);
  LaneMask resolve_access(MemoryAccess& access);
  void record_shared_array_use(const WaveEvent& event, const SharedArray& array);
  void poison_racing_load(const MemoryAccess& access);

  LaunchContext& launch_;
  const int wave_size_;
  const int waves_per_block_;
  const Index3 group_size_;
  std::vector<Observer*> observers_;
  // By address space and writability.
  std::array<std::array<std::vector<Observer*>, 2>, 2> access_observers_;
  ThreadOutput& output_;
  BlockExecutor* executor_ = nullptr;
  std::unique_ptr<AccessResolver> resolver_;
  std::unique_ptr<GroupFootprint> footprint_;  // Null unless the run is undoable.

  uint64_t queue_index_ = 0;
  GroupRecord group_;
  const GroupRecord* ordinary_group_ = nullptr;  // In a run with other poison.
  Index3 index_{};
  BlockSchedule schedule_;
  bool earlier_blocks_finished_ = false;
  mutable uint64_t poll_count_ = 0;
  uint64_t max_poll_count_ = UINT64_MAX;
  uint64_t printed_bytes_ = 0;

  std::array<std::byte*, kMaxWaveSize> host_pointers_{};
  std::vector<std::byte> poisoned_loads_;
};

// The part of `event` that concerns one lane.
inline WaveEvent select_lane(const WaveEvent& event, int lane) {
  return {event.wave, get_lane_bit(lane), event.location};
}

}  // namespace lanecheck::emulator
