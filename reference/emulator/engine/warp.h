// The state of one warp, as instruction handlers see it.
#pragma once

#include <array>
#include <cstring>
#include <string>
#include <type_traits>
#include <vector>

#include "reference/emulator/core/events.h"
#include "reference/emulator/core/findings.h"
#include "reference/emulator/engine/instruction.h"

namespace lanecheck::emulator::engine {

struct Block;
class GroupExecutor;

template <class T>
using Row = std::array<T, kLaneCount>;

// The element of the row that holds a T.
template <class T>
using RowElement = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// A generic address is a window's base plus the address within its state space. Host addresses are lower.
constexpr Address kSharedWindow = Address{1} << 48;
constexpr Address kLocalWindow = Address{2} << 48;
constexpr Address kParameterWindow = Address{3} << 48;
constexpr Address kWindowOffsetMask = kSharedWindow - 1;
// A shared address holds its block's rank in the cluster above these bits.
constexpr Address kSharedOffsetMask = (Address{1} << kSharedRankShift) - 1;

struct AccessRequest {
  StateSpace space;
  AccessKind kind;
  uint32_t bytes;  // Per lane.
  uint32_t alignment;
  AsyncId async_id = 0;
  MemoryOrder order = MemoryOrder::weak;
  const std::byte* stored_values = nullptr;  // `bytes` per lane. Required for a store.
  // The addresses belong to no particular lane, as in a bulk copy, and are all attributed to this one.
  std::optional<int> issuing_lane{};
  // It reads a descriptor or a barrier, not data, so a handler that runs on tags needs its bits.
  bool is_control = false;
};

// Operations that complete in groups, at a wait instruction.
enum class AsyncQueue : uint8_t { copy, bulk_copy, matrix };

// Lanes that are at the same instruction.
struct LaneGroup {
  enum class State : uint8_t { runnable, yielded, converging };

  uint32_t next_instruction;
  WarpMask lanes;
  State state = State::runnable;
};

class Warp {
 public:
  Warp(GroupExecutor& owner, Block& parent, int index_in_group, int index_in_block);

  // T is uint64_t for a register of 64 bits, else uint32_t. Rows are aligned to 64 bytes.
  template <class T = uint32_t>
  Row<T>& get_row(Register operand) const {
    static_assert(std::is_same_v<T, uint32_t> || std::is_same_v<T, uint64_t>);
    return *static_cast<Row<T>*>(__builtin_assume_aligned(registers + operand.offset, 64));
  }

  template <class T>
  [[gnu::always_inline]] void write_row(Register destination, const Row<T>& values, WarpMask lanes) const {
    Row<T>& row = get_row<T>(destination);
    if (lanes == kFullMask) [[likely]] {
      for (int lane = 0; lane < kLaneCount; ++lane) row[lane] = values[lane];
    } else {
      for (uint32_t lane = 0; lane < kLaneCount; ++lane) {
        const T selection = T{0} - (lanes >> lane & 1);
        row[lane] = (values[lane] & selection) | (row[lane] & ~selection);
      }
    }
  }

  uint64_t read_lane(Register source, int lane) const {
    return source.bits == 64 ? get_row<uint64_t>(source)[lane] : get_row(source)[lane];
  }
  void write_lane(Register destination, int lane, uint64_t value) const {
    if (destination.bits == 64) {
      get_row<uint64_t>(destination)[lane] = value;
    } else {
      get_row(destination)[lane] = static_cast<uint32_t>(value);
    }
  }
  [[gnu::always_inline]] WarpMask read_predicate(Register predicate) const {
    const Row<uint32_t>& row = get_row(predicate);
    WarpMask lanes = 0;
    for (uint32_t lane = 0; lane < kLaneCount; ++lane) lanes |= row[lane] << lane;
    return lanes;
  }
  [[gnu::always_inline]] WarpMask read_guard(Register guard) const {
    return guard.bits == 1 ? read_predicate(guard) : get_row(guard)[0];
  }
  LANECHECK_SIMD Row<Address> compute_addresses(const AddressOperand& operand) const;

  // Checks an access, and sets every pointer of `lanes` to memory that the caller then reads or writes. An
  // invalid access is reported and redirected to poisoned scratch memory, so the caller needs no test.
  LANECHECK_SIMD void resolve_access(const Instruction& instruction, const AccessRequest& request,
                                     WarpMask lanes, const Row<Address>& addresses,
                                     Row<std::byte*>& pointers);
  // The same for one range of at most 64 KiB, which `lane` accesses.
  std::byte* resolve_range(const Instruction& instruction, const AccessRequest& request, int lane,
                           Address address);

  // An asynchronous operation moves its data when it is issued. The race checker treats its accesses as in
  // progress until it completes.
  AsyncId create_async_id();
  void enqueue_async(AsyncQueue queue, AsyncId id, WarpMask lanes);
  void commit_async_group(AsyncQueue queue, WarpMask lanes);
  void wait_for_async_groups(const Instruction& instruction, AsyncQueue queue, uint64_t max_pending_count,
                             WarpMask lanes);

  // `lanes` are counted from the instruction's `first_lane`.
  WaveEvent make_event(const Instruction& instruction, LaneMask lanes) const;
  // Of the whole wave: launched and not exited.
  LaneMask get_live_wave_lanes() const;
  // For the lane rules and the traces. `source_lanes` is as in Collective. With 64 lanes, the masks and the
  // table cover the whole wave, whatever the instruction's `first_lane`.
  void emit_collective(const Instruction& instruction, CollectiveKind kind, LaneMask lanes,
                       LaneMask member_mask = kFullMask, const LaneMask* source_lanes = nullptr);
  void report_violation(const Instruction& instruction, FindingKind kind, LaneMask lanes,
                        const std::string& message);
  // The result of `cause` is not `exact_value`, and reaches `address` in the first of the `lanes` of
  // `access`.
  void report_index_overflow(const Instruction& access, WarpMask lanes, const Instruction& cause,
                             int64_t exact_value, Address address);
  // Whether a lane log or a data-flow trace needs the `source_lanes` of matrix instructions.
  bool is_recorded() const;

  // Control flow, for instructions that declare changes_control_flow. `lanes` are among the running group's.
  void move_lanes(WarpMask lanes, uint32_t next_instruction, LaneGroup::State state) {
    running_lanes &= ~lanes;
    if (lanes != 0) groups.push_back({next_instruction, lanes, state});
  }
  // Lets other lanes and warps run before the running lanes continue after `instruction`.
  void yield_lanes(const Instruction& instruction) {
    if (is_replaying) return;
    move_lanes(running_lanes, instruction.index + 1, LaneGroup::State::yielded);
  }
  void exit_lanes(WarpMask lanes);
  // The core's address of a shared address, which may name another block of the cluster.
  Address translate_shared(Address address) const;

  struct AsyncOperation {
    AsyncId id;
    WarpMask lanes;
    WarpMask untracked_lanes;  // Those that have not tied it to an mbarrier.
    Row<uint32_t> group_numbers;
  };

  struct AsyncState {
    std::vector<AsyncOperation> operations;
    Row<uint32_t> commit_counts{};
  };

  GroupExecutor& executor;
  Block& block;
  const int index;  // Among all the warps that run together.
  const int block_warp_index;
  const LaneMask launched_lanes;  // Of the whole wave.
  std::byte* registers = nullptr;
  std::byte* local_memory = nullptr;
  WarpMask live_lanes = 0;
  WarpMask running_lanes = 0;
  std::vector<LaneGroup> groups;  // All but the running one.
  std::array<AsyncState, 3> async_states;
  const Instruction* awaited_barrier = nullptr;  // While it is set, no lane runs.
  std::optional<uint32_t> awaited_cluster_phase;
  bool is_replaying = false;  // A handler is running again, on tags; see FlowKind::move.

 private:
  LANECHECK_SIMD void resolve_in_space(const Instruction& instruction, const AccessRequest& request,
                                       StateSpace space, WarpMask lanes, const Row<Address>& addresses,
                                       Row<std::byte*>& pointers);
  LANECHECK_SIMD WarpMask resolve_shared(MemoryAccess& access, int first_lane, const Row<Address>& addresses,
                                         Row<std::byte*>& pointers);
  WarpMask resolve_private(const Instruction& instruction, const AccessRequest& request, StateSpace space,
                           WarpMask lanes, const Row<Address>& addresses, Row<std::byte*>& pointers);
};

}  // namespace lanecheck::emulator::engine
