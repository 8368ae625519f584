// The interface through which the undo log reaches a front end's state for each byte of global memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace lanecheck::emulator {

// One word for each byte, by host address. A range lies within one aligned page of kShadowPageBytes. Both
// methods are thread-safe for distinct pages.
class MemoryTags {
 public:
  virtual ~MemoryTags() = default;

  virtual void copy_tags(const std::byte* memory, std::span<uint32_t> destination) = 0;
  virtual void swap_tags(const std::byte* memory, std::span<uint32_t> tags) = 0;
};

}  // namespace lanecheck::emulator
