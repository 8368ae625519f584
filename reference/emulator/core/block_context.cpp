#include "reference/emulator/core/block_context.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "reference/emulator/core/access_resolver.h"
#include "reference/emulator/core/footprint.h"
#include "reference/emulator/core/hash.h"
#include "reference/emulator/core/simd.h"
#include "reference/parallel.h"

namespace lanecheck::emulator {
namespace {

// As on a GPU, output beyond the buffer is lost.
constexpr uint64_t kMaxPrintedBytes = uint64_t{64} << 20;

// Poison can become a loop's bound. A group that does this much more work than before has been affected by
// it.
constexpr uint64_t compute_max_poll_count(uint64_t ordinary_count) { return 8 * ordinary_count + 4096; }

constexpr int kVectorisedLaneCount = 32;

// Returns those of `lanes` that lie in the region, and sets their pointers. They are among the
// kVectorisedLaneCount lanes from `first_lane`.
LANECHECK_VECTOR_CLONES LaneMask resolve_lanes_vectorised(MemoryAccess& access, LaneMask lanes,
                                                          int first_lane, const ResolvedAccess& resolved) {
  const auto [region_begin, region_bytes] = resolved.region;
  const uint64_t host_offset = resolved.host_offset;
  const uint64_t bytes = access.bytes;
  const Address* addresses = access.addresses + first_lane;
  std::byte** host_pointers = access.host_pointers + first_lane;
  Uint64Vector lane_bits = Uint64Vector{1, 2, 4, 8} << first_lane;
  Uint64Vector inside_bits{};
  Uint64Vector continuing_bits{};
#pragma GCC unroll 8
  for (int lane = 0; lane < kVectorisedLaneCount; lane += kVectorLength, lane_bits <<= kVectorLength) {
    Uint64Vector current;
    std::memcpy(&current, addresses + lane, sizeof current);
    Uint64Vector previous = __builtin_shufflevector(current, current, 0, 0, 1, 2);
    if (lane > 0) std::memcpy(&previous, addresses + lane - 1, sizeof previous);
    const Uint64Vector inside = current - region_begin <= region_bytes - bytes ? lane_bits & lanes : 0;
    inside_bits |= inside;
    continuing_bits |= previous + bytes == current ? lane_bits : 0;
    Uint64Vector pointers;
    std::memcpy(&pointers, static_cast<void*>(host_pointers + lane), sizeof pointers);
    pointers = inside == 0 ? pointers : current + host_offset;
    std::memcpy(static_cast<void*>(host_pointers + lane), &pointers, sizeof pointers);
  }
  const LaneMask inside_lanes = reduce_or(inside_bits);
  access.continuing_lanes |= reduce_or(continuing_bits) & inside_lanes & inside_lanes << 1;
  return inside_lanes;
}

// Returns some of `lanes` that lie in the region, the first included, and sets their pointers.
LaneMask resolve_lanes(MemoryAccess& access, LaneMask lanes, const ResolvedAccess& resolved) {
  const int lane = find_first_lane(lanes);
  const int first_lane = lane / kVectorisedLaneCount * kVectorisedLaneCount;
  if (lanes != get_lane_bit(lane) && lanes >> first_lane >> kVectorisedLaneCount == 0)
    return resolve_lanes_vectorised(access, lanes, first_lane, resolved);
  access.host_pointers[lane] = std::bit_cast<std::byte*>(access.addresses[lane] + resolved.host_offset);
  return get_lane_bit(lane);
}

}  // namespace

uint64_t compute_load_key(const MemoryAccess& access) {
  const uint64_t instruction = uint64_t{access.location} << 32 | static_cast<uint32_t>(access.wave);
  return combine_hash(mix_bits(instruction) + access.lanes, access.addresses[find_first_lane(access.lanes)]);
}

BlockContext::BlockContext(LaunchContext& launch, std::vector<Observer*> observers, ThreadOutput& output)
    : launch_(launch),
      wave_size_(launch.target.wave_size),
      waves_per_block_((get_thread_count() + wave_size_ - 1) / wave_size_),
      group_size_(launch.settings.schedule.get_group_size()),
      observers_(std::move(observers)),
      output_(output),
      resolver_(
          std::make_unique<AccessResolver>(*launch.kernel, launch.memory, count_elements(group_size_))) {
  if (launch.footprint != nullptr)
    footprint_ = std::make_unique<GroupFootprint>(*launch.footprint, launch.settings.compares_stored_values);
  for (Observer* observer : observers_) {
    for (const AddressSpace space : {AddressSpace::global, AddressSpace::shared}) {
      for (const bool is_writable : {false, true}) {
        if (observer->observes_accesses(space, is_writable))
          access_observers_[std::to_underlying(space)][is_writable].push_back(observer);
      }
    }
  }
}

BlockContext::~BlockContext() = default;

void BlockContext::run_blocks() {
  const std::unique_ptr<BlockExecutor> executor = launch_.kernel->create_executor(*this);
  executor_ = executor.get();
  while (const std::optional<uint64_t> queue_index = launch_.queue.start_block()) {
    try {
      throw_if_cancelled();
      begin_group(*queue_index);
      executor->run_block();
      end_group();
    } catch (...) {
      launch_.queue.cancel();
      launch_.queue.finish_block(*queue_index);
      throw;
    }
    launch_.queue.finish_block(*queue_index);
  }
}

void BlockContext::begin_group(uint64_t queue_index) {
  const RunSettings& settings = launch_.settings;
  queue_index_ = queue_index;
  group_ = {.sequence =
                settings.selected_groups.empty() ? queue_index : settings.selected_groups[queue_index]};
  index_ = settings.schedule.get_first_block(group_.sequence);
  settings.schedule.reset_block_schedule(group_.sequence, schedule_);
  earlier_blocks_finished_ = false;
  poll_count_ = 0;
  if (settings.poison != nullptr) {
    const std::vector<GroupRecord>& groups = settings.poison->ordinary_groups;
    const auto found = std::ranges::lower_bound(groups, group_.sequence, {}, &GroupRecord::sequence);
    ordinary_group_ = found != groups.end() && found->sequence == group_.sequence ? &*found : nullptr;
    max_poll_count_ =
        ordinary_group_ != nullptr ? compute_max_poll_count(ordinary_group_->poll_count) : UINT64_MAX;
  }
  for (Observer* observer : observers_) observer->handle_block_begin(*this);
}

void BlockContext::end_group() {
  for (Observer* observer : observers_) observer->handle_block_end(*this);
  if (footprint_ == nullptr) return;
  const bool is_poisoned = launch_.settings.poison != nullptr;
  if (is_poisoned ? ordinary_group_ != nullptr : !group_.sites.empty()) {
    group_.digest += footprint_->compute_digest() + (poll_count_ > max_poll_count_ ? 1 : 0);
    group_.poll_count = poll_count_;
    std::ranges::sort(group_.racing_loads, {}, &RacingLoad::key);
    output_.groups.push_back(std::move(group_));
  }
  const Conflict conflict = footprint_->finish_group();
  if (conflict != Conflict::none && launch_.settings.assumes_independence)
    abort_run(conflict == Conflict::stores ? AbortReason::overlapping_stores : AbortReason::dependent_groups);
}

void BlockContext::abort_run(AbortReason reason) {
  AbortReason current = AbortReason::none;
  while (!launch_.abort_reason.compare_exchange_weak(current, reason) && current < reason) {
  }
  launch_.queue.cancel();
}

LaneMask BlockContext::check_access(const MemoryAccess& access) {
  return check_access(access, host_pointers_.data());
}

LaneMask BlockContext::check_access(const MemoryAccess& request, std::byte** host_pointers) {
  const bool is_global = request.space == AddressSpace::global;
  MemoryAccess access = request;
  access.writable_lanes = access.possibly_uninitialised_lanes = access.continuing_lanes = 0;
  access.host_pointers = is_global ? host_pointers : host_pointers_.data();
  const LaneMask permitted_lanes = resolve_access(access);
  if (is_global && access.writable_lanes != 0 && access.is_strong()) wait_for_earlier_blocks();
  if (is_aborted()) return 0;
  if (access.lanes == 0) return permitted_lanes;
  if (is_global && access.writable_lanes != 0 && footprint_ != nullptr) footprint_->record_access(access);
  for (Observer* observer : access_observers_[std::to_underlying(access.space)][access.writable_lanes != 0])
    observer->handle_access(*this, access);
  if (ordinary_group_ != nullptr && is_global && access.kind == AccessKind::load) poison_racing_load(access);
  return permitted_lanes;
}

// Returns the permitted lanes, and leaves in `access` those that observers see.
LaneMask BlockContext::resolve_access(MemoryAccess& access) {
  const bool is_compiled = launch_.kernel->is_compiled;
  LaneMask permitted_lanes = access.lanes;
  for (LaneMask remaining = access.lanes; remaining != 0;) {
    const int lane = find_first_lane(remaining);
    const ResolvedAccess resolved = resolver_->resolve_lane(access, lane);
    if (resolved.fault != AccessFault::none) [[unlikely]] {
      for (Observer* observer : observers_) observer->handle_invalid_access(*this, access, lane, resolved);
      remaining &= ~get_lane_bit(lane);
      access.lanes &= ~get_lane_bit(lane);
      if (is_compiled || !resolved.is_accessible) permitted_lanes &= ~get_lane_bit(lane);
      continue;
    }
    const LaneMask resolved_lanes = resolve_lanes(access, remaining, resolved);
    remaining &= ~resolved_lanes;
    if (resolved.is_constant) access.lanes &= ~resolved_lanes;
    if (resolved.is_writable) access.writable_lanes |= resolved_lanes;
    if (resolved.tensor != nullptr && resolved.tensor->may_be_uninitialised)
      access.possibly_uninitialised_lanes |= resolved_lanes;
    if (resolved.shared_array != nullptr && !is_compiled)
      record_shared_array_use(select_lane(access, lane), *resolved.shared_array);
  }
  return permitted_lanes;
}

void BlockContext::record_shared_array_use(const WaveEvent& event, const SharedArray& array) {
  std::atomic_flag& is_used =
      launch_.used_shared_arrays[&array - launch_.kernel->memory.shared_arrays.data()];
  if (!array.is_static || is_used.test() || is_used.test_and_set()) return;
  const uint64_t static_bytes = launch_.static_shared_bytes += array.bytes;
  for (Observer* observer : observers_) observer->handle_shared_array_use(*this, event, array, static_bytes);
}

bool BlockContext::record_undefined_value(LocationId site) {
  if (!launch_.kernel->is_compiled) return true;
  if (!std::ranges::contains(group_.sites, site)) group_.sites.push_back(site);
  const auto& reported_sites = launch_.settings.reported_sites;
  const auto found = reported_sites.find(site);
  return found != reported_sites.end() && std::ranges::binary_search(found->second, group_.sequence);
}

std::byte BlockContext::get_poison_byte(LocationId location) const {
  if (ordinary_group_ == nullptr) return std::byte{kPoisonByte};
  const auto& site_bytes = launch_.settings.poison->site_bytes;
  const auto found = site_bytes.find(location);
  return found != site_bytes.end() ? found->second : std::byte{kPoisonByte};
}

void BlockContext::poison_load(const MemoryAccess& access, int lane, uint64_t offset, uint64_t bytes) {
  poisoned_loads_.resize(std::max<size_t>(poisoned_loads_.size(), wave_size_ * access.bytes));
  std::byte* copy = &poisoned_loads_[lane * access.bytes];
  std::memmove(copy, std::exchange(access.host_pointers[lane], copy), access.bytes);
  std::fill_n(copy + offset, bytes, get_poison_byte(access.location));
}

void BlockContext::poison_racing_load(const MemoryAccess& access) {
  for (const RacingLoad& load : std::ranges::equal_range(ordinary_group_->racing_loads,
                                                         compute_load_key(access), {}, &RacingLoad::key))
    for_each_lane(load.lanes, [&](int lane) { poison_load(access, lane, 0, access.bytes); });
}

Index3 BlockContext::get_block_index(int wave, Index3 first_block) const {
  const Index3 offset = unflatten_index(group_size_, wave / waves_per_block_);
  return {first_block.x + offset.x, first_block.y + offset.y, first_block.z + offset.z};
}

bool BlockContext::request_co_residency() {
  if (launch_.settings.poison != nullptr) {
    ++group_.digest;
    return true;
  }
  if (footprint_ == nullptr || !launch_.settings.schedule.has_fallback_order()) return false;
  abort_run(AbortReason::stalled_group);
  return true;
}

void BlockContext::stop_launch() {
  ++group_.digest;
  if (launch_.settings.poison != nullptr) return;  // Every selected group needs a digest.
  output_.stopping_group = group_.sequence;
  launch_.queue.cancel();
}

void BlockContext::print_text(std::string_view text) {
  printed_bytes_ += text.size();
  if (printed_bytes_ > kMaxPrintedBytes) return;
  std::vector<PrintedText>& texts = output_.texts;
  if (texts.empty() || texts.back().sequence != group_.sequence) texts.push_back({group_.sequence, {}});
  texts.back().text += text;
}

void BlockContext::wait_for_earlier_blocks() {
  if (!std::exchange(earlier_blocks_finished_, true)) launch_.queue.wait_for_earlier_blocks(queue_index_);
}

bool BlockContext::is_allocated(Address global_address) { return resolver_->is_allocated(global_address); }

const SharedArray& BlockContext::find_shared_array(Address address) const {
  return resolver_->find_shared_array(resolver_->get_shared_offset(address));
}

const MappedTensor* BlockContext::find_tensor(const MemoryAccess& access, Address address) const {
  if (access.space == AddressSpace::shared) return nullptr;
  if (access.origin != nullptr) return access.origin;
  const TensorMap& tensors = launch_.memory.get_tensors();
  if (const MappedTensor* tensor = tensors.find_by_address(address, access.kind != AccessKind::load))
    return tensor;
  const auto contains_address = [&](const Region& region) { return region.contains(address, 1); };
  if (std::ranges::any_of(launch_.kernel->memory.variables, contains_address)) return nullptr;
  // A distant tensor is unlikely to be the one that the kernel meant, as after a use of freed memory.
  constexpr uint64_t kMaxDistance = uint64_t{1} << 20;
  const MappedTensor* nearest = tensors.find_nearest(address);
  const bool is_distant =
      nearest != nullptr && launch_.kernel->is_compiled && nearest->compute_distance(address) > kMaxDistance;
  return is_distant ? nullptr : nearest;
}

std::string BlockContext::format_address(const MemoryAccess& access, Address address) const {
  if (access.space == AddressSpace::shared)
    return find_shared_array(address).format_byte(resolver_->get_shared_offset(address));
  const MappedTensor* tensor = find_tensor(access, address);
  return tensor != nullptr ? tensor->format_element(tensor->get_element_index(address))
                           : "a __device__ variable";
}

void BlockContext::emit_collective(const Collective& collective) {
  for (Observer* observer : observers_) observer->handle_collective(*this, collective);
}

void BlockContext::emit_barrier(std::span<const WaveEvent> arrivals) {
  for (Observer* observer : observers_) observer->handle_barrier(*this, arrivals);
}

void BlockContext::emit_fence(const WaveEvent& event, FenceScope scope) {
  for (Observer* observer : observers_) observer->handle_fence(*this, event, scope);
}

void BlockContext::emit_release(const WaveEvent& event, SyncObject object) {
  for (Observer* observer : observers_) observer->handle_release(*this, event, object);
}

void BlockContext::emit_phase_completion(SyncObject object) {
  for (Observer* observer : observers_) observer->handle_phase_completion(*this, object);
}

void BlockContext::emit_acquire(const WaveEvent& event, SyncObject object) {
  for (Observer* observer : observers_) observer->handle_acquire(*this, event, object);
}

void BlockContext::emit_async_completion(const WaveEvent& event, AsyncId id) {
  for (Observer* observer : observers_) observer->handle_async_completion(*this, event, id);
}

void BlockContext::emit_async_release(AsyncId id, SyncObject object) {
  for (Observer* observer : observers_) observer->handle_async_release(*this, id, object);
}

Finding* BlockContext::add_finding(FindingKind kind, const WaveEvent& event) {
  // A source kernel's invalid store could not be rolled back, and some of its findings depend on the order of
  // blocks, so all come from the serial run.
  if (!launch_.kernel->is_compiled && launch_.settings.assumes_independence) {
    abort_run(AbortReason::dependent_groups);
    return nullptr;
  }
  // These faults are effects that an undefined value can have, as an index.
  if (kind == FindingKind::out_of_bounds || kind == FindingKind::misaligned_address)
    group_.digest += combine_hash(event.location, std::to_underlying(kind));
  return output_.findings.add({.kind = kind,
                               .kernel = launch_.location,
                               .location = event.location,
                               .block = get_block_index(event.wave),
                               .block_sequence = group_.sequence,
                               .thread = get_thread(event.wave, find_first_lane(event.lanes)),
                               .count = std::popcount(event.lanes)});
}

}  // namespace lanecheck::emulator
