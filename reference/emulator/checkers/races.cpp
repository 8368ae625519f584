// Reports pairs of accesses to one byte that the happens-before relation does not order, unless both are
// loads, both are strong, or the later one is a store that changes nothing.
#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "reference/emulator/checkers/async_operations.h"
#include "reference/emulator/checkers/checkers.h"
#include "reference/emulator/core/block_context.h"
#include "reference/emulator/core/simd.h"

namespace lanecheck::emulator {
namespace {

// The checker forgets its history when it exceeds one of these plus twice the memory that it covers.
constexpr size_t kGroupHistoryBytes = size_t{64} << 20;
constexpr size_t kLaunchHistoryBytes = size_t{192} << 20;
// A source kernel is not run again with a smaller history.
constexpr size_t kSourceHistoryBytes = size_t{1280} << 20;
constexpr uint32_t kAccessesPerLimitCheck = 256;

// An instruction, as records identify it.
struct AccessSite {
  LocationId location;
  AccessKind kind;
  bool is_strong;
  bool is_async;
};

class SiteTable {
 public:
  uint32_t intern(const MemoryAccess& access) {
    const AccessSite site{access.location, access.kind, access.is_strong(), access.async_id != 0};
    const uint64_t key = uint64_t{site.location} << 4 | std::to_underlying(site.kind) << 2 |
                         (site.is_strong ? 2 : 0) | (site.is_async ? 1 : 0);
    return cache_.get(key, [&] {
      const auto [entry, is_new] = indices_.try_emplace(key, sites_.size());
      if (is_new) sites_.push_back(site);
      return entry->second;
    });
  }
  const AccessSite& get_site(AccessRecord record) const { return sites_[get_record_site(record)]; }

 private:
  std::vector<AccessSite> sites_;
  std::unordered_map<uint64_t, uint32_t> indices_;
  DirectMappedCache<uint32_t> cache_;
};

// Decides the common cases of the happens-before relation for one wave.
struct OrderFilter {
  AccessRecord group_begin;            // 0 if the history holds no earlier group.
  AccessRecord barrier_ordered_count;  // The records from group_begin up to the last barrier.
  const Timestamp* clock;
  int wave_shift;

  bool is_ordered_by_barrier(AccessRecord earlier) const {
    return earlier - group_begin < barrier_ordered_count || earlier == 0;
  }
  bool is_same_thread(AccessRecord earlier, AccessRecord record) const {
    return (earlier & (kAsyncRecord | kRecordThreadMask)) == (record & kRecordThreadMask) &&
           earlier >= group_begin;
  }
  // False means unknown.
  bool is_ordered(AccessRecord earlier, AccessRecord record) const {
    return is_ordered_by_barrier(earlier) || is_same_thread(earlier, record) ||
           (earlier >> kRecordTimeShift < clock[get_record_thread(earlier) >> wave_shift] &&
            earlier >= group_begin);
  }
  // Which of two earlier loads to keep. Fewer primitives synchronise with another wave or another group.
  bool is_better_witness(AccessRecord candidate, AccessRecord kept, AccessRecord record) const {
    const auto is_other_wave = [&](AccessRecord earlier) {
      return get_record_thread(earlier ^ record) >> wave_shift != 0;
    };
    if (candidate < group_begin) return true;
    if (kept < group_begin) return kept == 0;
    return is_other_wave(candidate) || is_ordered_by_barrier(kept) || !is_other_wave(kept);
  }
};

// Records the weak accesses of consecutive granules, `thread_step` threads apart, while all earlier ones are
// settled or by the same thread. Returns how many it recorded.
LANECHECK_VECTOR_CLONES size_t update_granules_vectorised(const AccessHistory::Page& page, Plane plane,
                                                          size_t first_granule, size_t count,
                                                          const OrderFilter& filter, AccessRecord record,
                                                          uint64_t thread_step) {
  const AccessRecord group_begin = filter.group_begin;
  const AccessRecord barrier_ordered_count = filter.barrier_ordered_count;
  const std::array planes{page.planes[kStorePlane], page.planes[kLoadPlane], page.planes[kOtherLoadPlane]};
  const size_t checked_plane_count = plane == kStorePlane && page.has_plane(kOtherLoadPlane) ? 3 : 2;
  AccessRecord* destination = page.planes[plane];
  Uint64Vector records = Uint64Vector{0, thread_step, 2 * thread_step, 3 * thread_step} + record;
  size_t granule = first_granule;
  for (; granule + kVectorLength <= first_granule + count; granule += kVectorLength) {
    Uint64Vector unknown{};
    for (size_t index = 0; index < checked_plane_count; ++index) {
      Uint64Vector earlier;
      std::memcpy(&earlier, planes[index] + granule, sizeof earlier);
      const auto is_same_thread =
          (earlier & (kAsyncRecord | kRecordThreadMask)) == (records & kRecordThreadMask);
      const auto is_ordered = (earlier - group_begin < barrier_ordered_count) | (earlier == 0) |
                              (is_same_thread & (earlier >= group_begin));
      unknown |= reinterpret_cast<Uint64Vector>(~is_ordered);
    }
    if (reduce_or(unknown) != 0) break;
    std::memcpy(destination + granule, &records, sizeof records);
    records += kVectorLength * thread_step;
  }
  return granule - first_granule;
}

struct Race {
  MemoryAccess access;  // Its pointers may dangle.
  int lane;
  Address address;
  AccessRecord earlier;
  bool is_not_awaited;
};

// If a store's value is unknown, whether it changes anything shows only after it has been performed.
struct PendingStore {
  Race race;
  const std::byte* memory;
  std::vector<std::byte> previous_value;
};

// A global load of a compiled kernel, which has a time of its own.
struct LoggedLoad {
  Timestamp time;
  RacingLoad racing;
};

class RaceChecker final : public Observer {
 public:
  explicit RaceChecker(const LaunchContext& launch)
      : is_compiled_(launch.kernel->is_compiled),
        orders_groups_(!launch.settings.assumes_independence),
        contended_pages_(launch.settings.contended_pages),
        wave_size_(launch.target.wave_size),
        wave_count_(static_cast<int>((count_elements(launch.config.block) + wave_size_ - 1) / wave_size_ *
                                     count_elements(launch.settings.schedule.get_group_size()))) {}

 private:
  bool observes_accesses(AddressSpace /*space*/, bool is_writable) const override { return is_writable; }

  void handle_block_begin(BlockContext& block) override {
    happens_before_.begin_group();
    async_operations_.begin_group();
    shared_history_.clear();
    group_history_.clear();
    if (!orders_groups_) groups_.clear();
    groups_.emplace_back(happens_before_.get_time(), block.get_index());
  }

  void handle_block_end(BlockContext& block) override {
    check_pending_store(block);
    flush_loads(block);
  }

  void handle_collective(BlockContext& /*block*/, const Collective& collective) override {
    const LaneMask lanes = collective.lanes & collective.member_mask;
    // The lanes of a compiled ldmatrix have all received their rows once it ends.
    const bool is_barrier = collective.kind == CollectiveKind::wave_barrier ||
                            (is_compiled_ && collective.kind == CollectiveKind::matrix_load);
    if (is_barrier && lanes != 0)
      happens_before_.add_wave_barrier(collective.wave, lanes, collective.live_lanes);
  }

  void handle_barrier(BlockContext& /*block*/, std::span<const WaveEvent> /*arrivals*/) override {
    happens_before_.add_barrier();
  }
  void handle_fence(BlockContext& /*block*/, const WaveEvent& event, FenceScope scope) override {
    happens_before_.add_fence(event.wave, scope);
  }
  void handle_release(BlockContext& /*block*/, const WaveEvent& event, SyncObject object) override {
    happens_before_.add_release(event.wave, object);
  }
  void handle_phase_completion(BlockContext& /*block*/, SyncObject object) override {
    happens_before_.add_phase_completion(object);
  }
  void handle_acquire(BlockContext& /*block*/, const WaveEvent& event, SyncObject object) override {
    happens_before_.add_acquire(event.wave, object);
  }
  void handle_async_completion(BlockContext& /*block*/, const WaveEvent& event, AsyncId id) override {
    async_operations_.add_completion(event, id);
  }
  void handle_async_release(BlockContext& /*block*/, AsyncId id, SyncObject object) override {
    async_operations_.add_release(id, object);
  }

  void handle_access(BlockContext& block, const MemoryAccess& access) override {
    if (pending_store_ && access.kind != AccessKind::load) check_pending_store(block);
    if (++access_count_ % kAccessesPerLimitCheck == 0 || happens_before_.get_time() >= kMaxRecordTime)
      enforce_limits(block);
    const uint32_t site = sites_.intern(access);
    if (site > kMaxRecordSite) [[unlikely]]
      return block.add_coverage_gap(CoverageGap::truncated_race_history);
    const bool is_global = access.space == AddressSpace::global;
    const bool is_strong = access.is_strong();
    if (is_strong) happens_before_.acquire_addresses(access);
    if (is_compiled_ && is_global && access.kind == AccessKind::load && !is_strong && access.async_id == 0) {
      happens_before_.advance_time();
      loads_.push_back({happens_before_.get_time(), {compute_load_key(access), 0}});
    }
    const LaneMask launch_lanes = is_global && orders_groups_ ? find_contended_lanes(access) : 0;
    const AccessRecord record =
        make_record(0, site, access.wave * wave_size_) |
        (access.async_id != 0 ? async_operations_.add_access(access, launch_lanes != 0)
                              : make_record(happens_before_.get_time()));
    block_ = &block;
    access_ = &access;
    reported_lanes_ = 0;
    completed_record_ = 0;
    if (launch_lanes != 0) update_history(launch_history_, launch_lanes, record);
    if (const LaneMask lanes = access.writable_lanes & ~launch_lanes)
      update_history(is_global ? group_history_ : shared_history_, lanes, record);
    if (is_strong) happens_before_.release_addresses(access);
  }

  LaneMask find_contended_lanes(const MemoryAccess& access) const {
    if (contended_pages_ == nullptr) return access.writable_lanes;
    LaneMask lanes = 0;
    for_each_lane(access.writable_lanes, [&](int lane) {
      const auto address = std::bit_cast<Address>(access.host_pointers[lane]);
      for (uint64_t page = address / kShadowPageBytes; page * kShadowPageBytes < address + access.bytes;
           ++page) {
        if (contended_pages_->contains(page)) lanes |= get_lane_bit(lane);
      }
    });
    return lanes;
  }

  void update_history(AccessHistory& history, LaneMask lanes, AccessRecord record) {
    if (access_->is_strong()) return update_plane<kStrongPlane>(history, lanes, record);
    if (access_->kind == AccessKind::load) return update_plane<kLoadPlane>(history, lanes, record);
    update_plane<kStorePlane>(history, lanes, record);
  }

  template <Plane kPlane>
  [[gnu::flatten, gnu::noinline]] void update_plane(AccessHistory& history, LaneMask lanes,
                                                    AccessRecord wave_record) {
    const MemoryAccess& access = *access_;
    const AccessRecord group_begin =
        &history == &launch_history_ ? make_record(happens_before_.get_group_begin_time()) : 0;
    const OrderFilter filter{group_begin, make_record(happens_before_.get_barrier_time()) - group_begin,
                             happens_before_.get_clock(access.wave), std::countr_zero<unsigned>(wave_size_)};
    const uint64_t bytes = access.bytes;
    const int shift = std::countr_zero(bytes);
    const Address* addresses = access.addresses;
    const int thread_step = access.issuing_lane < 0 ? 1 : 0;
    const AccessRecord first_record = wave_record + std::max(access.issuing_lane, 0);
    PageCursor cursor = history.create_cursor();
    for (const auto [lane, lane_count] : LaneRuns(access, lanes)) {
      const Address address = addresses[lane];
      const AccessRecord record = first_record + static_cast<AccessRecord>(lane * thread_step);
      AccessHistory::Page& page = cursor.get_page(address / kShadowPageBytes);
      if (lane_count == 1 && page.fast_access_bytes[kPlane] == bytes && (address & (bytes - 1)) == 0) {
        update_granule<kPlane, false>(history, page, address % kShadowPageBytes >> shift, filter, record,
                                      lane);
      } else {
        update_run<kPlane>(history, OrderFilter(filter), record, lane, lane_count);
      }
    }
  }

  template <Plane kPlane>
  [[gnu::flatten, gnu::noinline]] void update_run(AccessHistory& history, const OrderFilter& filter,
                                                  AccessRecord record, int lane, int lane_count) {
    const uint64_t bytes = access_->bytes;
    const uint64_t thread_step = access_->issuing_lane < 0 ? 1 : 0;
    Address address = access_->addresses[lane];
    const Address end = address + lane_count * bytes;
    for (Address lane_end = address + bytes; address != end;) {
      AccessHistory::Page& page = history.prepare_page(address, lane_end | bytes, kPlane);
      // A segment is the rest of one lane, or many lanes with one granule each.
      const int shift = page.granule_shift;
      const uint64_t lane_step = bytes == uint64_t{1} << shift ? 1 : 0;
      const Address segment_end = std::min(lane_step != 0 ? end : lane_end, page.address + kShadowPageBytes);
      const size_t granule = address % kShadowPageBytes >> shift;
      const size_t count = (segment_end - address) >> shift;
      const uint64_t record_step = lane_step * thread_step;
      size_t index =
          count >= kVectorLength && page.fast_access_bytes[kPlane] != 0
              ? update_granules_vectorised(page, kPlane, granule, count, filter, record, record_step)
              : 0;
      for (; index < count; ++index)
        update_granule<kPlane, true>(history, page, granule + index, filter, record + index * record_step,
                                     static_cast<int>(lane + index * lane_step));
      address = segment_end;
      const uint64_t finished_lane_count = lane_step != 0 ? count : address == lane_end ? 1 : 0;
      lane += static_cast<int>(finished_lane_count);
      lane_end += finished_lane_count * bytes;
      record += finished_lane_count * thread_step;
    }
  }

  template <Plane kPlane, bool kMayHaveStrongPlane>
  void update_granule(AccessHistory& history, AccessHistory::Page& page, size_t granule,
                      const OrderFilter& filter, AccessRecord record, int lane) {
    const auto is_ordered = [&](Plane plane) {
      AccessRecord& earlier = page.planes[plane][granule];
      return filter.is_ordered(earlier, record) || earlier == completed_record_ ||
             async_operations_.resolve_async_record(earlier);
    };
    const bool is_free_of_races =
        is_ordered(kStorePlane) &&
        (!kMayHaveStrongPlane || kPlane == kStrongPlane || is_ordered(kStrongPlane)) &&
        (kPlane == kLoadPlane || (is_ordered(kLoadPlane) && is_ordered(kOtherLoadPlane)));
    if (!is_free_of_races) [[unlikely]]
      record = check_granule(page, granule, record, lane);
    const AccessRecord evicted = std::exchange(page.planes[kPlane][granule], record);
    if (kPlane != kLoadPlane || filter.is_ordered_by_barrier(evicted) ||
        filter.is_same_thread(evicted, record))
      return;
    if (!page.has_plane(kOtherLoadPlane)) [[unlikely]]
      history.allocate_plane(page, kOtherLoadPlane);
    AccessRecord& other = page.planes[kOtherLoadPlane][granule];
    if (filter.is_better_witness(evicted, other, record)) other = evicted;
  }

  // Examines what the filter could not decide. Returns the record to keep.
  [[gnu::noinline]] AccessRecord check_granule(AccessHistory::Page& page, size_t granule, AccessRecord record,
                                               int lane) {
    const MemoryAccess& access = *access_;
    const int thread = get_record_thread(record);
    for (const Plane plane : {kStorePlane, kStrongPlane, kLoadPlane, kOtherLoadPlane}) {
      AccessRecord& earlier = page.planes[plane][granule];
      if (earlier == 0) continue;
      const AccessSite& site = sites_.get_site(earlier);
      if ((site.kind == AccessKind::load && access.kind == AccessKind::load) ||
          (site.is_strong && access.is_strong()))
        continue;
      const Ordering ordering = get_ordering(earlier, record);
      if (ordering == Ordering::ordered) {
        if ((earlier & kAsyncRecord) != 0 && earlier != record) completed_record_ = earlier;
        continue;
      }
      // Each lane of a wave may read back a value that all of them stored.
      const bool is_same_wave =
          is_in_current_group(earlier) && get_record_thread(earlier) / wave_size_ == thread / wave_size_;
      if (access.kind == AccessKind::load && (earlier & kRedundantRecord) != 0 && is_same_wave &&
          ordering != Ordering::not_awaited)
        continue;

      const Address address = page.address + (granule << page.granule_shift);
      const bool may_be_redundant = access.kind == AccessKind::store && is_written(page, granule);
      if (may_be_redundant && access.stored_values != nullptr &&
          !changes_value(lane, address, uint64_t{1} << page.granule_shift))
        return plane == kStorePlane ? record | kRedundantRecord : record;
      if (ordering != Ordering::not_awaited && !record_racing_load(earlier, lane)) continue;
      if (is_lane_in_mask(reported_lanes_, lane)) continue;
      reported_lanes_ |= get_lane_bit(lane);
      const Race race{access, lane, address, earlier, ordering == Ordering::not_awaited};
      if (may_be_redundant && access.stored_values == nullptr) {
        const std::byte* memory = block_->get_host_pointer(access, lane);
        pending_store_ = {race, memory, {memory, memory + access.bytes}};
      } else {
        report_race(*block_, race);
      }
    }
    return record;
  }

  Ordering get_ordering(AccessRecord& earlier, AccessRecord record) {
    const int thread = get_record_thread(record);
    if ((earlier & kAsyncRecord) != 0)
      return earlier == record ? Ordering::ordered : async_operations_.get_ordering(earlier, thread);
    return happens_before_.is_ordered(get_record_time(earlier), get_record_thread(earlier), thread)
               ? Ordering::ordered
               : Ordering::concurrent;
  }

  Timestamp get_issue_time(AccessRecord record) const {
    return (record & kAsyncRecord) != 0 ? async_operations_.get_issue_time(record) : get_record_time(record);
  }

  bool is_in_current_group(AccessRecord record) const {
    return get_issue_time(record) >= happens_before_.get_group_begin_time();
  }

  bool is_written(const AccessHistory::Page& page, size_t granule) const {
    const AccessRecord strong = page.planes[kStrongPlane][granule];
    return page.planes[kStorePlane][granule] != 0 ||
           (strong != 0 && sites_.get_site(strong).kind != AccessKind::load);
  }

  // The event precedes the stores of all its lanes, so those of lower lanes are not yet in memory.
  bool changes_value(int lane, Address address, uint64_t bytes) const {
    const MemoryAccess& access = *access_;
    const auto get_stored_value = [&](int storing_lane) {
      return access.stored_values + storing_lane * access.bytes + (address - access.addresses[storing_lane]);
    };
    for (int other = lane - 1; other >= 0; --other) {
      if (is_lane_in_mask(access.lanes, other) && address - access.addresses[other] < access.bytes)
        return std::memcmp(get_stored_value(other), get_stored_value(lane), bytes) != 0;
    }
    const std::byte* memory = block_->get_host_pointer(access, lane) + (address - access.addresses[lane]);
    return std::memcmp(memory, get_stored_value(lane), bytes) != 0;
  }

  // Compilers replicate a block's global loads in threads that never use the result, so such a load's race
  // only makes its value undefined. Returns whether to report the race.
  bool record_racing_load(AccessRecord earlier, int lane) {
    const MemoryAccess& access = *access_;
    const int waves_per_block = block_->get_waves_per_block();
    const int earlier_wave = get_record_thread(earlier) / wave_size_;
    if (!is_compiled_ || access.space != AddressSpace::global || !is_in_current_group(earlier) ||
        earlier_wave / waves_per_block != access.wave / waves_per_block)
      return true;
    const bool is_later_load = access.kind == AccessKind::load;
    const AccessSite site =
        is_later_load ? AccessSite{access.location, access.kind, access.is_strong(), access.async_id != 0}
                      : sites_.get_site(earlier);
    if (site.kind != AccessKind::load || site.is_strong || site.is_async) return true;
    LoggedLoad& load =
        is_later_load ? loads_.back()
                      : *std::ranges::lower_bound(loads_, get_record_time(earlier), {}, &LoggedLoad::time);
    load.racing.lanes |= get_lane_bit(is_later_load ? lane : get_record_thread(earlier) % wave_size_);
    return block_->record_undefined_value(site.location);
  }

  void flush_loads(BlockContext& block) {
    for (const LoggedLoad& load : loads_) {
      if (load.racing.lanes != 0) block.record_racing_load(load.racing);
    }
    loads_.clear();
  }

  void check_pending_store(BlockContext& block) {
    if (!pending_store_) return;
    const auto& [race, memory, previous_value] = *pending_store_;
    if (std::memcmp(memory, previous_value.data(), previous_value.size()) != 0) report_race(block, race);
    pending_store_.reset();
  }

  [[gnu::noinline]] void enforce_limits(BlockContext& block) {
    const size_t allocated_bytes =
        launch_history_.get_allocated_bytes() + group_history_.get_allocated_bytes() +
        happens_before_.get_allocated_bytes() + async_operations_.get_allocated_bytes() +
        loads_.size() * sizeof(LoggedLoad);
    const size_t covered_bytes = launch_history_.get_covered_bytes() + group_history_.get_covered_bytes();
    const size_t base_bytes = !is_compiled_    ? kSourceHistoryBytes
                              : orders_groups_ ? kLaunchHistoryBytes
                                               : kGroupHistoryBytes;
    if (allocated_bytes <= base_bytes + 2 * covered_bytes && happens_before_.get_time() < kMaxRecordTime)
      return;
    block.add_coverage_gap(CoverageGap::truncated_race_history);
    handle_block_end(block);
    happens_before_ = HappensBefore(wave_count_, wave_size_, orders_groups_);
    async_operations_.clear();
    launch_history_.clear();
    groups_.clear();
    handle_block_begin(block);
  }

  // "thread 3's store at k.cu:40", with its block if that is another.
  std::string format_earlier_access(const BlockContext& block, const Race& race) const {
    const AccessSite& site = sites_.get_site(race.earlier);
    const int wave = get_record_thread(race.earlier) / wave_size_;
    std::string text = fmt::format("thread {}'s {}{} at {}",
                                   block.get_thread(wave, get_record_thread(race.earlier) % wave_size_),
                                   site.is_async ? "asynchronous " : "", get_access_name(site.kind),
                                   block.format_location(site.location));
    if (is_in_current_group(race.earlier) &&
        wave / block.get_waves_per_block() == race.access.wave / block.get_waves_per_block())
      return text;
    const auto next_group = std::ranges::upper_bound(groups_, get_issue_time(race.earlier), {},
                                                     &std::pair<Timestamp, Index3>::first);
    const Index3 index = block.get_block_index(wave, std::prev(next_group)->second);
    return text + fmt::format(" in block ({}, {}, {})", index.x, index.y, index.z);
  }

  [[gnu::noinline]] void report_race(BlockContext& block, const Race& race) const {
    const FindingKind kind =
        race.is_not_awaited ? FindingKind::async_copy_not_awaited : FindingKind::missing_barrier_race;
    block.report_access_violation(kind, race.access, race.lane, race.address, [&] {
      const std::string address = block.format_address(race.access, race.address);
      const std::string_view name = get_access_name(race.access.kind);
      const std::string earlier = format_earlier_access(block, race);
      return race.is_not_awaited
                 ? fmt::format("{} of {} does not follow a wait for {}", name, address, earlier)
                 : fmt::format("data race on {}: {} is not synchronised with {}", address, name, earlier);
    });
  }

  const bool is_compiled_;
  const bool orders_groups_;
  const std::unordered_set<uint64_t>* const contended_pages_;
  const int wave_size_;
  const int wave_count_;

  HappensBefore happens_before_{wave_count_, wave_size_, orders_groups_};
  AsyncOperations async_operations_{happens_before_, wave_size_};
  SiteTable sites_;
  std::vector<std::pair<Timestamp, Index3>> groups_;  // When each began, and its first block.
  AccessHistory shared_history_;
  AccessHistory group_history_;   // Global memory that no other group accesses.
  AccessHistory launch_history_;  // The rest of it.
  std::vector<LoggedLoad> loads_;
  std::optional<PendingStore> pending_store_;
  uint32_t access_count_ = 0;

  // The access that is being checked.
  BlockContext* block_ = nullptr;
  const MemoryAccess* access_ = nullptr;
  LaneMask reported_lanes_ = 0;
  AccessRecord completed_record_ = 0;  // A bulk copy leaves one record in many granules.
};

}  // namespace

std::unique_ptr<Observer> create_race_checker(const LaunchContext& launch) {
  return std::make_unique<RaceChecker>(launch);
}

}  // namespace lanecheck::emulator
