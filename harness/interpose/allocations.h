// The memory that a program has allocated through the CUDA runtime.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "harness/interpose/cuda_abi.h"
#include "reference/emulator/engine/module.h"

namespace lanecheck::interpose {

struct Allocation {
  std::byte* data;
  uint64_t bytes;
  MemoryType type;
  uint64_t number;  // 1 for the program's first.

  uint64_t get_address() const { return reinterpret_cast<uintptr_t>(data); }
  std::string format_name() const { return "allocation" + std::to_string(number); }
};

struct NamedAllocation : Allocation {
  std::string name;
};

class AllocationTable {
 public:
  void add_allocation(void* data, uint64_t bytes, MemoryType type);
  void remove_allocation(const void* data) { allocations_.erase(reinterpret_cast<uintptr_t>(data)); }

  // Null if no allocation contains `address`.
  const Allocation* find_allocation(uint64_t address) const;
  const Allocation* find_allocation(const void* pointer) const {
    return find_allocation(reinterpret_cast<uintptr_t>(pointer));
  }
  const std::map<uint64_t, Allocation>& get_allocations() const { return allocations_; }

  // Appends those that aligned 8-byte words of `bytes` point into, unless `list` has them.
  void append_referenced(std::string_view bytes, std::vector<NamedAllocation>& list) const;
  // The allocations that the arguments point into. One whose start is an argument is named "param2", or
  // "param2_offset16" for a member of a struct, so that an index is relative to that pointer.
  std::vector<NamedAllocation> list_argument_allocations(
      const std::vector<emulator::engine::Parameter>& parameters, std::string_view arguments) const;

 private:
  std::map<uint64_t, Allocation> allocations_;  // By address.
  uint64_t allocation_count_ = 0;
};

}  // namespace lanecheck::interpose
