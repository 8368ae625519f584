// The memory accesses of one thread's bulk or tensor copy.
#pragma once

#include "reference/emulator/ptx/instructions/instructions.h"
#include "reference/emulator/ptx/matrix/matrix.h"

namespace lanecheck::emulator::ptx {

constexpr uint32_t kBulkAlignment = 16;

// How cp.reduce combines its source with the destination.
struct BulkReduction {
  AtomicOperation operation;
  Type type;
  bool flushes_subnormals = false;

  // Whether the hardware has this operation for the type.
  bool is_valid() const;
  uint64_t combine_values(uint64_t current, uint64_t operand) const;
};

// Equally long ranges of memory. The data that a copy moves holds their bytes in order, without gaps.
struct RangeList {
  StateSpace space;
  std::span<const Address> addresses;
  uint32_t range_bytes;
};

struct BulkTransfer {
  Warp& warp;
  const Instruction& instruction;
  int lane;

  void read_ranges(const RangeList& ranges, std::byte* data, AsyncId async_id = 0) const;
  void write_ranges(const RangeList& ranges, const std::byte* data, AsyncId async_id,
                    const std::optional<BulkReduction>& reduction = {}) const;
  // Reports a fault at which a GPU aborts the kernel, and stops the launch.
  void abort_launch(FindingKind kind, const std::string& message) const;
  // Returns whether `address` is a multiple of `alignment`. If not, aborts the launch.
  bool check_alignment(std::string_view operand, Address address, uint64_t alignment) const;
};

}  // namespace lanecheck::emulator::ptx
