// Sparse state about memory, for the observers and the footprints.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "reference/emulator/core/hash.h"
#include "reference/emulator/core/tensor_map.h"

namespace lanecheck::emulator {

// Small, since kernels write single rows of large caches.
constexpr uint64_t kShadowPageBytes = 512;

// One bit for each byte of a page.
constexpr uint64_t kBytesPerMaskWord = 64;
constexpr uint64_t kMaskWordCount = kShadowPageBytes / kBytesPerMaskWord;
using ByteMask = std::array<uint64_t, kMaskWordCount>;

// Calls visitor(page index, word index within the page, bits) for each word of ByteMask that the range
// covers.
template <class Visitor>
[[gnu::always_inline]] inline void for_each_mask_word(Address address, uint64_t bytes, Visitor visitor) {
  do {
    const uint64_t offset = address % kBytesPerMaskWord;
    const uint64_t count = std::min(bytes, kBytesPerMaskWord - offset);
    visitor(address / kShadowPageBytes, address / kBytesPerMaskWord % kMaskWordCount,
            ~uint64_t{0} >> (kBytesPerMaskWord - count) << offset);
    address += count;
    bytes -= count;
  } while (bytes != 0);
}

// One value-initialised Page for each kShadowPageBytes of an address space, allocated on first use. It is a
// hash table with open addressing that reuses its pages, since every group fills and clears several.
template <class Page>
class PageMap {
 public:
  Page& get_page(uint64_t page_index) {
    const Slot& slot = slots_[get_home_slot(page_index)];
    return slot.page_index == page_index ? *slot.page : find_or_insert(page_index);
  }
  size_t get_page_count() const { return page_count_; }

  // Calls visitor(page index, page) in the order of first use.
  template <class Visitor>
  void for_each_page(Visitor visitor) const {
    for (size_t index = 0; index < page_count_; ++index) {
      Entry& entry = get_entry(index);
      visitor(entry.page_index, entry.page);
    }
  }

  void clear() {
    for (; page_count_ > 0; --page_count_) slots_[get_entry(page_count_ - 1).slot_index] = {};
  }

 private:
  static constexpr size_t kChunkSize = 16;
  static constexpr int kInitialIndexBits = 6;

  struct Slot {
    uint64_t page_index = UINT64_MAX;
    Page* page = nullptr;
  };

  struct Entry {
    uint64_t page_index;
    size_t slot_index;
    Page page;
  };

  size_t get_home_slot(uint64_t page_index) const { return page_index * kGoldenRatio >> hash_shift_; }
  Entry& get_entry(size_t index) const { return (*chunks_[index / kChunkSize])[index % kChunkSize]; }

  size_t find_slot(uint64_t page_index) const {
    size_t index = get_home_slot(page_index);
    while (slots_[index].page != nullptr && slots_[index].page_index != page_index)
      index = (index + 1) & (slots_.size() - 1);
    return index;
  }

  void insert_entry(Entry& entry) {
    entry.slot_index = find_slot(entry.page_index);
    slots_[entry.slot_index] = {entry.page_index, &entry.page};
  }

  [[gnu::noinline]] Page& find_or_insert(uint64_t page_index) {
    if (Page* page = slots_[find_slot(page_index)].page) return *page;
    if (3 * page_count_ >= slots_.size()) {
      slots_.assign(2 * slots_.size(), {});
      --hash_shift_;
      for (size_t index = 0; index < page_count_; ++index) insert_entry(get_entry(index));
    }
    if (page_count_ == chunks_.size() * kChunkSize)
      chunks_.push_back(std::make_unique<std::array<Entry, kChunkSize>>());
    Entry& entry = get_entry(page_count_++);
    entry.page_index = page_index;
    entry.page = {};
    insert_entry(entry);
    return entry.page;
  }

  std::vector<Slot> slots_ = std::vector<Slot>(1 << kInitialIndexBits);
  int hash_shift_ = 64 - kInitialIndexBits;
  std::vector<std::unique_ptr<std::array<Entry, kChunkSize>>> chunks_;
  size_t page_count_ = 0;
};

// Remembers the last page for a loop over lanes. A predicted branch then replaces a chain of dependent loads.
template <class Page>
class PageCursor {
 public:
  explicit PageCursor(PageMap<Page>& pages) : pages_(pages) {}

  Page& get_page(uint64_t page_index) {
    if (page_index != page_index_) [[unlikely]] {
      page_index_ = page_index;
      page_ = &pages_.get_page(page_index);
    }
    return *page_;
  }

 private:
  PageMap<Page>& pages_;
  uint64_t page_index_ = UINT64_MAX;
  Page* page_ = nullptr;
};

}  // namespace lanecheck::emulator
