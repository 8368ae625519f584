#include "harness/interpose/allocations.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

namespace lanecheck::interpose {
namespace {

uint64_t read_word(std::string_view bytes, size_t offset) {
  uint64_t word = 0;
  std::memcpy(&word, &bytes[offset], sizeof word);
  return word;
}

}  // namespace

void AllocationTable::add_allocation(void* data, uint64_t bytes, MemoryType type) {
  allocations_[reinterpret_cast<uintptr_t>(data)] = {static_cast<std::byte*>(data), bytes, type,
                                                     ++allocation_count_};
}

const Allocation* AllocationTable::find_allocation(uint64_t address) const {
  const auto next = allocations_.upper_bound(address);
  if (next == allocations_.begin()) return nullptr;
  const auto& [start, allocation] = *std::prev(next);
  return address - start < allocation.bytes ? &allocation : nullptr;
}

void AllocationTable::append_referenced(std::string_view bytes, std::vector<NamedAllocation>& list) const {
  for (size_t offset = 0; offset + sizeof(uint64_t) <= bytes.size(); offset += sizeof(uint64_t)) {
    const Allocation* allocation = find_allocation(read_word(bytes, offset));
    if (allocation != nullptr && !std::ranges::contains(list, allocation->data, &Allocation::data))
      list.push_back({*allocation, allocation->format_name()});
  }
}

std::vector<NamedAllocation> AllocationTable::list_argument_allocations(
    const std::vector<emulator::engine::Parameter>& parameters, std::string_view arguments) const {
  std::vector<NamedAllocation> list;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const auto [start, bytes] = parameters[index];
    if (start % sizeof(uint64_t) != 0) continue;
    for (size_t offset = 0; offset + sizeof(uint64_t) <= bytes; offset += sizeof(uint64_t)) {
      const auto entry = allocations_.find(read_word(arguments, start + offset));
      if (entry == allocations_.end() || std::ranges::contains(list, entry->second.data, &Allocation::data))
        continue;
      list.push_back({entry->second, bytes == sizeof(uint64_t)
                                         ? fmt::format("param{}", index)
                                         : fmt::format("param{}_offset{}", index, offset)});
    }
  }
  append_referenced(arguments, list);
  return list;
}

}  // namespace lanecheck::interpose
