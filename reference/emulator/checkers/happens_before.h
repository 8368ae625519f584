// The happens-before relation of one run. Each wave of the current group has a vector clock. Lanes are told
// apart only within their own wave, so a lane that releases or acquires does so for its whole wave.
#pragma once

#include <cstdint>
#include <map>
#include <queue>
#include <unordered_map>
#include <vector>

#include "reference/emulator/core/events.h"

namespace lanecheck::emulator {

// Advances with each group and each synchronisation, so it also identifies the group. 0 precedes the launch.
using Timestamp = uint32_t;

// Threads and waves are numbered across the group.
class HappensBefore {
 public:
  // Without `orders_groups`, each group starts afresh, and accesses of earlier groups must not be queried.
  HappensBefore(int wave_count, int wave_size, bool orders_groups);

  void begin_group();
  void add_barrier();
  void add_wave_barrier(int wave, LaneMask lanes, LaneMask live_lanes);
  void add_fence(int wave, FenceScope scope);
  void add_release(int wave, SyncObject object);
  void add_phase_completion(SyncObject object);
  void add_acquire(int wave, SyncObject object);
  // For a strong access: the first precedes it, and the second follows it.
  void acquire_addresses(const MemoryAccess& access);
  void release_addresses(const MemoryAccess& access);

  Timestamp get_time() const { return time_; }
  void advance_time() { ++time_; }
  Timestamp get_group_begin_time() const { return group_begin_time_; }
  // The group's accesses before it happen before every later one.
  Timestamp get_barrier_time() const { return barrier_time_; }
  // By wave: the accesses before that time happen before the next access of `wave`.
  const Timestamp* get_clock(int wave) const {
    const std::vector<Timestamp>& times = waves_[wave].clock.times;
    return times.empty() ? zero_times_.data() : times.data();
  }
  // The entry of the clocks that holds the time of the object's last known phase completion.
  int get_phase_slot(SyncObject object);

  // Whether the access of `earlier_thread` at `time` happens before the next access of `thread`.
  bool is_ordered(Timestamp time, int earlier_thread, int thread);
  // Whether the completion of the phase that was current at `time` happens before the next access of `wave`.
  bool is_phase_acquired(Timestamp time, int phase_slot, int wave);

  size_t get_allocated_bytes() const { return snapshot_bytes_ + sets_.size() * sizeof(SnapshotSet); }

 private:
  // Indices into snapshots_ and sets_. 0 is empty.
  using SnapshotId = uint32_t;
  using SetId = uint32_t;

  struct Clock {
    std::vector<Timestamp> times{};  // Empty, or one for each wave and then for some phase slots.
    Timestamp barrier_time = 0;      // Set in snapshots only.
    SetId other_groups = 0;
  };

  struct Snapshot {
    Timestamp group_begin_time;
    Clock clock;
  };

  // What earlier groups have released: a snapshot, united with two earlier sets. A chain of locks passes
  // through every group, so a union must take constant time.
  struct SnapshotSet {
    Timestamp creation_time;
    SnapshotId snapshot;
    SetId first_subset;
    SetId second_subset;
  };

  // What a fence released, or what strong accesses have published at an address.
  struct Release {
    SnapshotId to_group = 0;
    SetId to_device = 0;

    bool operator==(const Release&) const = default;
  };

  struct WaveState {
    Clock clock{};
    Release last_fence{};
    // After a barrier among some lanes: at [lane * wave size + other], like a clock.
    std::vector<Timestamp> lane_times{};
  };

  struct ObjectState {
    Clock released{};
    Clock completed{};
    int phase_slot = 0;  // 0 until it is needed.
  };

  // A lazy expansion of one set, newest snapshots first.
  struct Expansion {
    SetId root = 0;
    std::priority_queue<SetId> pending{};
    std::map<Timestamp, Clock> clocks{};  // By the time at which their group began.
  };

  void set_time(Clock& clock, int slot) const;
  void join_clock(Clock& clock, const Clock& other);
  SnapshotId add_snapshot(Clock clock);
  SnapshotId unite_snapshots(SnapshotId a, SnapshotId b);
  SetId add_set(SnapshotId snapshot, SetId first_subset, SetId second_subset);
  SetId unite_sets(SetId a, SetId b);
  const Clock* find_earlier_clock(int wave, Timestamp time);
  std::unordered_map<Address, Release>& get_releases(AddressSpace space) {
    return space == AddressSpace::shared ? shared_releases_ : global_releases_;
  }

  int wave_size_;
  bool orders_groups_;
  Timestamp time_ = 0;
  Timestamp group_begin_time_ = 0;
  Timestamp barrier_time_ = 0;
  bool has_acquired_since_barrier_ = false;
  std::vector<WaveState> waves_;
  std::vector<Timestamp> zero_times_;
  std::unordered_map<SyncObject, ObjectState> objects_;
  int slot_count_ = 0;

  std::vector<Snapshot> snapshots_{Snapshot{}};
  size_t snapshot_bytes_ = 0;
  SnapshotId first_snapshot_ = 1;  // Of the current group.
  std::vector<SnapshotSet> sets_{SnapshotSet{}};
  std::unordered_map<Address, Release> global_releases_;
  std::unordered_map<Address, Release> shared_releases_;
  Expansion expansion_;
};

}  // namespace lanecheck::emulator
