// The bytes of writable global memory that block groups access, by host address. They show whether the groups
// are independent, so that their order does not matter, and they form the undo log of a run.
#pragma once

#include <list>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <unordered_set>

#include "reference/emulator/core/events.h"
#include "reference/emulator/core/memory_tags.h"
#include "reference/emulator/core/page_map.h"

namespace lanecheck::emulator {

// How two groups access one byte, in ascending order of severity. Strong accesses do not conflict with each
// other, since groups perform them in the order of the schedule.
enum class Conflict : uint8_t {
  none,
  stores,  // Both only store. That is harmless if the values are equal.
  dependence,
};

using PageBytes = std::array<std::byte, kShadowPageBytes>;

struct FootprintPage {
  ByteMask loaded{};
  ByteMask stored{};
  ByteMask strongly_accessed{};
  std::unique_ptr<PageBytes> stored_values{};  // Only if the run compares them.
};

class RunFootprint;

class GroupFootprint {
 public:
  // With `compares_values`, groups that store equal values do not conflict.
  GroupFootprint(RunFootprint& run, bool compares_values);

  // Precedes the access.
  void record_access(const MemoryAccess& access);
  // A hash of the addresses and the current values of the bytes that the group may have written.
  uint64_t compute_digest() const;
  // Adds the group to the run's footprint, and leaves this one empty.
  Conflict finish_group();

 private:
  struct Page : FootprintPage {
    bool is_saved = false;
  };

  void record_stored_values(const MemoryAccess& access);

  RunFootprint& run_;
  std::pmr::memory_resource& arena_;
  const bool compares_values_;
  PageMap<Page> pages_;
};

class RunFootprint {
 public:
  // `tags` may be null.
  explicit RunFootprint(MemoryTags* tags) : tags_(tags) {}

  // Exchanges every written byte and its tag with the log's copy. The first call rolls the run back, and a
  // second restores its result. No group may be running.
  void swap_written_bytes();
  // The indices of the host pages with a conflict. No group may be running.
  std::unordered_set<uint64_t> list_contended_pages() const;

 private:
  friend class GroupFootprint;

  struct Page : FootprintPage {
    std::byte* saved_bytes = nullptr;
    uint32_t* saved_tags = nullptr;
    bool is_contended = false;
  };

  struct alignas(64) Shard {
    std::mutex mutex;
    PageMap<Page> pages;
  };

  Shard& get_shard(uint64_t page_index);
  // These three are thread-safe.
  std::pmr::memory_resource& create_arena();
  void save_page(uint64_t page_index, std::pmr::memory_resource& arena);
  Conflict merge_page(uint64_t page_index, const FootprintPage& group_page);

  std::array<Shard, 32> shards_;
  MemoryTags* const tags_;
  std::mutex arena_mutex_;
  std::list<std::pmr::monotonic_buffer_resource> arenas_;  // For saved bytes, one for each thread.
};

}  // namespace lanecheck::emulator
