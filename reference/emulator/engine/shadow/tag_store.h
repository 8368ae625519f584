// A tag of 32 bits for each byte of host memory.
#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <span>
#include <unordered_map>

#include "reference/emulator/core/memory_tags.h"
#include "reference/emulator/core/types.h"

namespace lanecheck::emulator::engine {

// The top byte of a tag is 1 to 127. Zero fills, sign extensions and poison are then never tags.
using Tag = uint32_t;
constexpr Tag kMinTag = 1 << 24;

constexpr bool is_tag(Tag tag) { return static_cast<int32_t>(tag) >= static_cast<int32_t>(kMinTag); }

class TagStore final : public MemoryTags {
 public:
  static constexpr uint64_t kPageBytes = 2048;
  using Page = std::array<Tag, kPageBytes>;

  // One thread's view. It may miss another thread's first tag in a page, so threads must use distinct bytes.
  class Cursor {
   public:
    explicit Cursor(TagStore& store) : store_(store) {}

    // Returns whether any byte has a tag.
    bool read_tags(const void* memory, std::span<Tag> tags);
    void write_tags(const void* memory, std::span<const Tag> tags);
    void fill_tags(const void* memory, uint64_t bytes, Tag tag);
    void erase_tags(const void* memory, uint64_t bytes) { fill_tags(memory, bytes, 0); }
    bool has_tags(const void* memory, uint64_t bytes);

   private:
    struct Entry {
      uint64_t page_index = UINT64_MAX;
      Page* page = nullptr;
    };

    Page* find_page(uint64_t page_index, bool creates);
    // Calls visitor(tags or null, offset in the range, byte count) for each page of the range.
    template <class Visitor>
    void visit_pages(const void* memory, uint64_t bytes, bool creates, Visitor visitor);

    TagStore& store_;
    std::array<Entry, 256> entries_{};
  };

  void copy_tags(const std::byte* memory, std::span<Tag> destination) override;
  void swap_tags(const std::byte* memory, std::span<Tag> tags) override;

 private:
  Page* find_page(uint64_t page_index, bool creates);

  std::mutex mutex_;
  std::unordered_map<uint64_t, Page> pages_;
};

}  // namespace lanecheck::emulator::engine
