// Runs blocks of a SourceKernel. One wave runs as far as it can before the next starts, which is the order
// most likely to expose a missing barrier. As on the hardware, nothing waits for a lane that has exited.
#pragma once

#include <bit>
#include <map>

#include "reference/emulator/core/block_context.h"
#include "reference/emulator/source/lane.h"
#include "reference/emulator/source/source_kernel.h"

namespace lanecheck::emulator {

class SourceExecutor final : public BlockExecutor {
 public:
  SourceExecutor(const SourceKernel& kernel, BlockContext& block);

  void run_block() override;
  std::byte* get_host_pointer(AddressSpace space, Address address) override;

  BlockContext& get_block() const { return block_; }
  const Target& get_target() const { return target_; }
  const SourceKernel& get_kernel() const { return kernel_; }

  // `position` is a CallSite or a return address.
  template <class Position>
  LocationId get_location(Position position) {
    return locations_.get(std::bit_cast<uintptr_t>(position),
                          [&] { return intern_location(block_.get_launch().locations, position); });
  }
  template <class Position>
  WaveEvent make_event(const Lane& lane, Position position) {
    return {lane.wave->index, get_lane_bit(lane.index), get_location(position)};
  }

  // Memory: see executor.cpp.

  struct DeviceAddress {
    AddressSpace space;
    Address address;
  };
  DeviceAddress translate_pointer(const volatile void* pointer);
  // Precedes an access, which must be performed only if this returns true. An untraced lane may access
  // anything.
  template <class Position>
  [[nodiscard]] bool check_access(const Lane& lane, AccessKind kind, const volatile void* pointer,
                                  size_t bytes, Position position) {
    if (!kernel_.is_traced || bytes == 0 ||
        builtin_variables_.contains(reinterpret_cast<uintptr_t>(pointer), 1))
      return true;
    const auto [space, address] = translate_pointer(pointer);
    addresses_[lane.index] = address;
    return block_.check_access({make_event(lane, position), space, kind, bytes, addresses_.data()}) != 0;
  }

  // Scheduling: see synchronisation.cpp.

  // Waits for the lanes in `mask`. If the mask omits the lane itself, `operands` is unchanged.
  void wait_for_collective(Lane& lane, const CollectiveInstruction& instruction, LaneMask mask,
                           void* operands, CallSite site);
  // Returns the number of threads whose predicate is true.
  int wait_for_barrier(Lane& lane, CallSite site, bool predicate);
  // Null once every lane has exited.
  Lane* pop_ready_lane();

  // Mbarriers: see mbarriers.cpp.

  void initialize_mbarrier(const Lane& lane, const uint64_t* address, int arrival_count, CallSite site);
  void arrive_at_mbarrier(const Lane& lane, const uint64_t* address, CallSite site);
  void wait_for_mbarrier(Lane& lane, const uint64_t* address, uint32_t parity, CallSite site);

 private:
  struct Mbarrier {
    int arrival_count;
    int pending_count;
    uint32_t parity = 0;  // Of the incomplete phase.
    bool is_deadlocked = false;
    std::vector<Lane*> waiting_lanes{};
  };

  // Null, after a finding, if there is none at `address`.
  Mbarrier* find_mbarrier(const Lane& lane, const uint64_t* address, CallSite site);
  void wake_waiting_lanes(Mbarrier& mbarrier);
  // Called when no lane is ready. Returns false if none waits at an mbarrier.
  bool release_deadlocked_mbarriers();

  void push_ready_lanes(const Wave& wave, LaneMask lanes);
  void push_live_lanes();
  void execute_collective(const Lane& lane, LaneMask lanes);
  bool release_stalled_collective(Wave& wave);
  void release_barrier();

  const SourceKernel& kernel_;
  BlockContext& block_;
  const Target& target_;

  std::vector<Lane> lanes_;
  std::vector<Wave> waves_;
  std::vector<Lane*> ready_lanes_;  // A stack.
  std::vector<WaveEvent> barrier_arrivals_;
  int pending_barrier_count_ = 0;  // True predicates at the barrier that is being waited for.
  int completed_barrier_count_ = 0;
  std::map<const uint64_t*, Mbarrier> mbarriers_;

  // Host addresses.
  DynamicSharedBuffer* dynamic_shared_;
  Region static_shared_;
  Region builtin_variables_;

  std::array<Address, kMaxWaveSize> addresses_{};
  DirectMappedCache<LocationId> locations_;
};

}  // namespace lanecheck::emulator
