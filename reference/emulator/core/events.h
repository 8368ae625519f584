// What a front end reports as it executes a block. An event covers any subset of one wave's lanes.
#pragma once

#include <bit>
#include <iterator>
#include <span>
#include <string_view>

#include "reference/emulator/core/locations.h"
#include "reference/emulator/core/memory.h"
#include "reference/emulator/core/types.h"

namespace lanecheck::emulator {

class BlockContext;

struct WaveEvent {
  int wave;
  LaneMask lanes;  // The lanes that execute the instruction.
  LocationId location;
};

enum class AccessKind : uint8_t { load, store, atomic };

constexpr std::string_view get_access_name(AccessKind kind) {
  return kind == AccessKind::load ? "load" : kind == AccessKind::store ? "store" : "atomic";
}

// Strong accesses (volatile, relaxed or stronger) do not race with each other.
enum class MemoryOrder : uint8_t { weak, relaxed, acquire, release, acquire_release };

// An asynchronous operation of the current block group. 0 is none.
using AsyncId = uint32_t;
// An mbarrier or a named barrier. Only the identity of the number matters.
using SyncObject = uint64_t;

// A shared address of a compiled kernel holds its block's rank in the group above these bits.
constexpr int kSharedRankShift = 24;

// Precedes the access.
struct MemoryAccess : WaveEvent {
  AddressSpace space;
  AccessKind kind;
  uint64_t bytes;            // Per lane, and not 0.
  const Address* addresses;  // One for each lane of the wave.
  // The `bytes` that each lane stores, indexed by lane. Optional for a single lane.
  const std::byte* stored_values = nullptr;
  // The tensor from which the kernel derived the addresses, if that is known. It alone is then in bounds.
  const MappedTensor* origin = nullptr;
  AsyncId async_id = 0;  // If set, the access is in progress until that operation completes.
  MemoryOrder order = MemoryOrder::weak;
  int issuing_lane = -1;  // If set, this lane performs the accesses of all `lanes`, as in a bulk copy.

  // Set by the core.
  LaneMask writable_lanes = 0;  // Some thread may write their memory.
  LaneMask possibly_uninitialised_lanes = 0;
  LaneMask continuing_lanes = 0;        // Lanes whose bytes are known to follow those of the lane before.
  std::byte** host_pointers = nullptr;  // Of a global access, indexed by lane.

  bool is_strong() const { return kind == AccessKind::atomic || order != MemoryOrder::weak; }
  int get_performing_lane(int lane) const { return issuing_lane >= 0 ? issuing_lane : lane; }
};

// The runs of some lanes of an access that cover consecutive bytes. It is its own iterator.
class LaneRuns {
 public:
  struct Run {
    int first_lane;
    int lane_count;
  };

  LaneRuns(const MemoryAccess& access, LaneMask lanes)
      : first_lanes_(lanes & ~(access.continuing_lanes & lanes << 1)),
        last_lanes_(lanes & ~((access.continuing_lanes & lanes) >> 1)) {}

  LaneRuns begin() const { return *this; }
  static std::default_sentinel_t end() { return {}; }
  bool operator==(std::default_sentinel_t /*end*/) const { return first_lanes_ == 0; }
  Run operator*() const {
    const int lane = std::countr_zero(first_lanes_);
    return {lane, std::countr_zero(last_lanes_) - lane + 1};
  }
  void operator++() {
    first_lanes_ &= first_lanes_ - 1;
    last_lanes_ &= last_lanes_ - 1;
  }

 private:
  LaneMask first_lanes_;
  LaneMask last_lanes_;
};

enum class AccessFault { none, outside_tensor, unused_page, read_only_tensor, outside_shared_array };

struct ResolvedAccess {
  AccessFault fault = AccessFault::none;
  Address fault_address = 0;
  bool is_accessible = true;  // Even an invalid access may have memory behind it.

  // For a valid access. Any other lane within `region` has the same result.
  Region region{};
  uint64_t host_offset = 0;  // Added to a global address, it gives the host's.
  const MappedTensor* tensor = nullptr;
  const SharedArray* shared_array = nullptr;
  bool is_writable = false;
  bool is_constant = false;
};

enum class CollectiveKind { shuffle, vote, active_mask, wave_barrier, matrix_multiply, matrix_load };

// Where a lane is blocked.
struct WaitPoint {
  const char* instruction;
  LaneMask member_mask;  // 0 at a block barrier.
  LocationId location;
};

// An instruction that lanes of one wave execute together. Follows its loads, if it has any.
struct Collective : WaveEvent {
  CollectiveKind kind;
  const char* instruction;
  LaneMask member_mask;  // The mask operand, limited to the wave size.
  LaneMask live_lanes;   // Launched and not exited.
  // Indexed by lane: the lanes whose values it receives. Null if no data moves.
  const LaneMask* source_lanes = nullptr;
  // Of the first live lane in the mask that did not arrive, if there is one.
  const WaitPoint* absent_lane = nullptr;
};

// Observers implement the rules and the traces. Each sees the events of one block at a time, in order.
class Observer {
 public:
  virtual ~Observer() = default;

  // Once for each group.
  virtual void handle_block_begin(BlockContext& /*block*/) {}
  virtual void handle_block_end(BlockContext& /*block*/) {}
  // Covers only the lanes whose access is valid.
  virtual void handle_access(BlockContext& /*block*/, const MemoryAccess& /*access*/) {}
  virtual void handle_invalid_access(BlockContext& /*block*/, const MemoryAccess& /*access*/, int /*lane*/,
                                     const ResolvedAccess& /*resolved*/) {}
  // The launch's first access to a static array. `static_bytes` totals the arrays accessed so far.
  virtual void handle_shared_array_use(BlockContext& /*block*/, const WaveEvent& /*event*/,
                                       const SharedArray& /*array*/, uint64_t /*static_bytes*/) {}
  virtual void handle_collective(BlockContext& /*block*/, const Collective& /*collective*/) {}
  // `arrivals` covers every live thread, in ascending order.
  virtual void handle_barrier(BlockContext& /*block*/, std::span<const WaveEvent> /*arrivals*/) {}
  virtual void handle_fence(BlockContext& /*block*/, const WaveEvent& /*event*/, FenceScope /*scope*/) {}
  // See the functions of BlockContext that emit these.
  virtual void handle_release(BlockContext& /*block*/, const WaveEvent& /*event*/, SyncObject /*object*/) {}
  virtual void handle_phase_completion(BlockContext& /*block*/, SyncObject /*object*/) {}
  virtual void handle_acquire(BlockContext& /*block*/, const WaveEvent& /*event*/, SyncObject /*object*/) {}
  virtual void handle_async_completion(BlockContext& /*block*/, const WaveEvent& /*event*/, AsyncId /*id*/) {}
  virtual void handle_async_release(BlockContext& /*block*/, AsyncId /*id*/, SyncObject /*object*/) {}

  // Accesses are frequent, so an observer declares which it needs.
  virtual bool observes_accesses(AddressSpace /*space*/, bool /*is_writable*/) const { return false; }
};

}  // namespace lanecheck::emulator
