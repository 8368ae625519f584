#include "reference/emulator/checkers/happens_before.h"

#include <algorithm>
#include <array>
#include <utility>

#include "reference/emulator/core/geometry.h"

namespace lanecheck::emulator {
namespace {

Timestamp get_slot_time(const std::vector<Timestamp>& times, int slot) {
  return std::cmp_less(slot, times.size()) ? times[slot] : 0;
}

void join_times(std::vector<Timestamp>& times, const std::vector<Timestamp>& other) {
  if (times.size() < other.size()) times.resize(other.size());
  for (size_t slot = 0; slot < other.size(); ++slot) times[slot] = std::max(times[slot], other[slot]);
}

}  // namespace

HappensBefore::HappensBefore(int wave_count, int wave_size, bool orders_groups)
    : wave_size_(wave_size), orders_groups_(orders_groups), waves_(wave_count), zero_times_(wave_count) {}

void HappensBefore::begin_group() {
  if (!orders_groups_) {
    time_ = 0;
    snapshots_.resize(1);
    snapshot_bytes_ = 0;
    if (!global_releases_.empty()) global_releases_.clear();
  }
  group_begin_time_ = barrier_time_ = ++time_;
  first_snapshot_ = snapshots_.size();
  has_acquired_since_barrier_ = false;
  std::ranges::fill(waves_, WaveState{});
  slot_count_ = static_cast<int>(waves_.size());
  objects_.clear();
  shared_releases_.clear();
}

void HappensBefore::set_time(Clock& clock, int slot) const {
  clock.times.resize(std::max({clock.times.size(), waves_.size(), static_cast<size_t>(slot) + 1}));
  clock.times[slot] = time_;
}

void HappensBefore::join_clock(Clock& clock, const Clock& other) {
  join_times(clock.times, other.times);
  clock.other_groups = unite_sets(clock.other_groups, other.other_groups);
}

void HappensBefore::add_barrier() {
  barrier_time_ = ++time_;
  // That time alone orders the group's accesses, but not the phases and the other groups that a wave knows
  // of.
  if (!std::exchange(has_acquired_since_barrier_, false)) return;
  Clock joined;
  for (const WaveState& wave : waves_) join_clock(joined, wave.clock);
  for (WaveState& wave : waves_) wave.clock = joined;
}

void HappensBefore::add_wave_barrier(int wave, LaneMask lanes, LaneMask live_lanes) {
  ++time_;
  WaveState& state = waves_[wave];
  if ((live_lanes & ~lanes) == 0) return set_time(state.clock, wave);
  state.lane_times.resize(static_cast<size_t>(wave_size_) * wave_size_);
  std::array<Timestamp, kMaxWaveSize> joined{};
  for_each_lane(lanes, [&](int lane) {
    for (int other = 0; other < wave_size_; ++other)
      joined[other] = std::max(joined[other], state.lane_times[lane * wave_size_ + other]);
    joined[lane] = time_;
  });
  for_each_lane(lanes, [&](int lane) {
    std::copy_n(joined.begin(), wave_size_, &state.lane_times[static_cast<size_t>(lane) * wave_size_]);
  });
}

void HappensBefore::add_release(int wave, SyncObject object) {
  ++time_;
  Clock& released = objects_[object].released;
  join_clock(released, waves_[wave].clock);
  set_time(released, wave);
}

void HappensBefore::add_phase_completion(SyncObject object) {
  ++time_;
  ObjectState& state = objects_[object];
  if (state.phase_slot != 0) set_time(state.released, state.phase_slot);
  state.completed = state.released;
}

void HappensBefore::add_acquire(int wave, SyncObject object) {
  join_clock(waves_[wave].clock, objects_[object].completed);
  has_acquired_since_barrier_ = true;
}

int HappensBefore::get_phase_slot(SyncObject object) {
  ObjectState& state = objects_[object];
  if (state.phase_slot == 0) state.phase_slot = slot_count_++;
  return state.phase_slot;
}

HappensBefore::SnapshotId HappensBefore::add_snapshot(Clock clock) {
  snapshot_bytes_ += sizeof(Snapshot) + clock.times.size() * sizeof(Timestamp);
  snapshots_.push_back({group_begin_time_, std::move(clock)});
  return snapshots_.size() - 1;
}

HappensBefore::SnapshotId HappensBefore::unite_snapshots(SnapshotId a, SnapshotId b) {
  if (a < first_snapshot_ || a == b) return b;
  Clock united = snapshots_[a].clock;
  join_clock(united, snapshots_[b].clock);
  const Clock& first = snapshots_[a].clock;
  return united.times == first.times && united.other_groups == first.other_groups
             ? a
             : add_snapshot(std::move(united));
}

HappensBefore::SetId HappensBefore::add_set(SnapshotId snapshot, SetId first_subset, SetId second_subset) {
  sets_.push_back({time_, snapshot, first_subset, second_subset});
  return sets_.size() - 1;
}

HappensBefore::SetId HappensBefore::unite_sets(SetId a, SetId b) {
  const SetId older = std::min(a, b);
  const SetId newer = std::max(a, b);
  const bool is_subset = older == 0 || older == newer || sets_[newer].first_subset == older ||
                         sets_[newer].second_subset == older;
  return is_subset ? newer : add_set(0, a, b);
}

void HappensBefore::add_fence(int wave, FenceScope scope) {
  ++time_;
  WaveState& state = waves_[wave];
  Clock clock = state.clock;
  set_time(clock, wave);
  clock.barrier_time = barrier_time_;
  state.last_fence.to_group = add_snapshot(std::move(clock));
  if (scope == FenceScope::device && orders_groups_)
    state.last_fence.to_device = add_set(state.last_fence.to_group, state.clock.other_groups, 0);
}

// As in the CUDA Programming Guide's example of __threadfence, the reader needs no fence after its atomic.
void HappensBefore::acquire_addresses(const MemoryAccess& access) {
  const auto& releases = get_releases(access.space);
  if (access.kind == AccessKind::store || releases.empty()) return;
  Clock& clock = waves_[access.wave].clock;
  Release previous;
  for_each_lane(access.writable_lanes, [&](int lane) {
    const auto found = releases.find(access.addresses[lane]);
    if (found == releases.end() || std::exchange(previous, found->second) == found->second) return;
    if (previous.to_group >= first_snapshot_) join_clock(clock, snapshots_[previous.to_group].clock);
    clock.other_groups = unite_sets(clock.other_groups, previous.to_device);
    has_acquired_since_barrier_ = true;
  });
}

void HappensBefore::release_addresses(const MemoryAccess& access) {
  if (access.kind == AccessKind::load) return;
  const bool is_release =
      access.order == MemoryOrder::release || access.order == MemoryOrder::acquire_release;
  if (is_release)
    add_fence(access.wave, access.space == AddressSpace::shared ? FenceScope::block : FenceScope::device);
  const Release fence = waves_[access.wave].last_fence;
  if (fence.to_group == 0) return;
  auto& releases = get_releases(access.space);
  Release previous;
  Release united = fence;
  for_each_lane(access.writable_lanes, [&](int lane) {
    Release& release = releases[access.addresses[lane]];
    // An atomic's own release includes what it has just acquired.
    if (!is_release && std::exchange(previous, release) != release)
      united = {unite_snapshots(release.to_group, fence.to_group),
                unite_sets(release.to_device, fence.to_device)};
    release = united;
  });
}

// The clock of the latest group that began by `time` and that `wave` has acquired. If that is not the group
// of `time`, all of its times are earlier.
const HappensBefore::Clock* HappensBefore::find_earlier_clock(int wave, Timestamp time) {
  const SetId root = waves_[wave].clock.other_groups;
  if (root == 0) return nullptr;
  if (root != expansion_.root) {
    expansion_ = {.root = root};
    expansion_.pending.push(root);
  }
  auto& [expanded_root, pending, clocks] = expansion_;
  while (!pending.empty() && sets_[pending.top()].creation_time > time) {
    const SetId id = pending.top();
    while (!pending.empty() && pending.top() == id) pending.pop();
    const SnapshotSet& set = sets_[id];
    pending.push(set.first_subset);
    pending.push(set.second_subset);
    if (set.snapshot == 0) continue;
    const Snapshot& snapshot = snapshots_[set.snapshot];
    Clock& clock = clocks[snapshot.group_begin_time];
    join_times(clock.times, snapshot.clock.times);
    clock.barrier_time = std::max(clock.barrier_time, snapshot.clock.barrier_time);
  }
  const auto next = clocks.upper_bound(time);
  return next != clocks.begin() ? &std::prev(next)->second : nullptr;
}

bool HappensBefore::is_ordered(Timestamp time, int earlier_thread, int thread) {
  const int wave = thread / wave_size_;
  const int earlier_wave = earlier_thread / wave_size_;
  if (time < group_begin_time_) {
    const Clock* clock = find_earlier_clock(wave, time);
    return clock != nullptr &&
           (time < clock->barrier_time || time < get_slot_time(clock->times, earlier_wave));
  }
  if (time < barrier_time_ || earlier_thread == thread || time < get_clock(wave)[earlier_wave]) return true;
  return earlier_wave == wave &&
         time < get_slot_time(waves_[wave].lane_times,
                              thread % wave_size_ * wave_size_ + earlier_thread % wave_size_);
}

bool HappensBefore::is_phase_acquired(Timestamp time, int phase_slot, int wave) {
  const Clock* clock = time < group_begin_time_ ? find_earlier_clock(wave, time) : &waves_[wave].clock;
  return clock != nullptr && time < get_slot_time(clock->times, phase_slot);
}

}  // namespace lanecheck::emulator
