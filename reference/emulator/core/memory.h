// The memory that a kernel may access.
#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "reference/emulator/core/tensor_map.h"

namespace lanecheck::emulator {

enum class AddressSpace : uint8_t { global, shared };

constexpr uint64_t kPageBytes = 4096;

// In ascending order of severity.
enum class PageState {
  in_use,
  unused,       // Allocated, but the host stored nothing there. It contains poison.
  unallocated,  // Inaccessible.
};

// What the host declares about global memory.
struct MemoryDescription {
  std::vector<DeviceTensor> tensors{};
  // Makes the page at an address accessible if it is allocated, and returns its previous state. If it is
  // empty, the bytes of every tensor are accessible and no others are.
  std::function<PageState(Address)> map_page{};
};

// Thread-safe.
class GlobalMemory {
 public:
  explicit GlobalMemory(MemoryDescription description)
      : tensors_(description.tensors), map_page_(std::move(description.map_page)) {}

  const TensorMap& get_tensors() const { return tensors_; }

  bool has_page_table() const { return map_page_ != nullptr; }

  // Returns the state that the page had before any kernel accessed it.
  PageState map_page(uint64_t page_index) {
    if (!has_page_table()) return PageState::unallocated;
    const std::scoped_lock lock(mutex_);
    const auto [entry, is_new] = page_states_.try_emplace(page_index);
    if (is_new) entry->second = map_page_(page_index * kPageBytes);
    return entry->second;
  }

 private:
  TensorMap tensors_;
  std::function<PageState(Address)> map_page_;
  std::mutex mutex_;
  std::unordered_map<uint64_t, PageState> page_states_;
};

struct SharedArray : Region {
  std::string name;
  bool is_static;  // Its size counts toward the block's limit once the launch accesses it.

  // "byte 20 of __shared__ tile"
  std::string format_byte(Address address) const {
    return "byte " + std::to_string(static_cast<int64_t>(address - begin)) + " of " + name;
  }
};

// The memory that a kernel's module provides.
struct KernelMemory {
  std::vector<SharedArray> shared_arrays{};  // In ascending order. Includes dynamic shared memory.
  std::vector<Region> variables{};           // __device__ variables, in global memory.
  std::vector<Region> constants{};           // Read-only, in global memory. Loads from them emit no event.
};

}  // namespace lanecheck::emulator
