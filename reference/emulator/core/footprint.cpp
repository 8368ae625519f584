#include "reference/emulator/core/footprint.h"

#include <bit>
#include <cstring>

#include "reference/emulator/core/hash.h"

namespace lanecheck::emulator {
namespace {

std::byte* get_page_pointer(uint64_t page_index) {
  return std::bit_cast<std::byte*>(page_index * kShadowPageBytes);
}

// The page may extend beyond the tensor, though never beyond the operating system's page.
[[gnu::no_sanitize_address]] void copy_whole_page(uint64_t page_index, std::byte* destination) {
  using Word [[gnu::vector_size(16), gnu::may_alias]] = uint64_t;
  const auto* words = reinterpret_cast<const volatile Word*>(get_page_pointer(page_index));
  for (size_t index = 0; index < kShadowPageBytes / sizeof(Word); ++index) {
    const Word word = words[index];
    std::memcpy(&destination[index * sizeof word], &word, sizeof word);
  }
}

// Calls visitor(offset in the page, byte count) for each run of set bits in one word of a ByteMask.
template <class Visitor>
void for_each_byte_run(uint64_t word_index, uint64_t bits, Visitor visitor) {
  while (bits != 0) {
    const int begin = std::countr_zero(bits);
    visitor(word_index * kBytesPerMaskWord + begin, static_cast<size_t>(std::countr_one(bits >> begin)));
    bits &= bits + (uint64_t{1} << begin);
  }
}

template <class Visitor>
void for_each_written_run(const FootprintPage& page, Visitor visitor) {
  for (uint64_t word = 0; word < kMaskWordCount; ++word)
    for_each_byte_run(word, page.stored[word] | page.strongly_accessed[word], visitor);
}

bool are_values_equal(const PageBytes& a, const PageBytes& b, uint64_t word_index, uint64_t bits) {
  bool is_equal = true;
  for_each_byte_run(word_index, bits, [&](size_t offset, size_t count) {
    is_equal = is_equal && std::memcmp(&a[offset], &b[offset], count) == 0;
  });
  return is_equal;
}

}  // namespace

GroupFootprint::GroupFootprint(RunFootprint& run, bool compares_values)
    : run_(run), arena_(run.create_arena()), compares_values_(compares_values) {}

[[gnu::flatten]] void GroupFootprint::record_access(const MemoryAccess& access) {
  const bool is_load = access.kind == AccessKind::load && !access.is_strong();
  const bool is_store = access.kind == AccessKind::store && !access.is_strong();
  if (is_store && compares_values_) record_stored_values(access);
  ByteMask FootprintPage::* const mask = is_load    ? &FootprintPage::loaded
                                         : is_store ? &FootprintPage::stored
                                                    : &FootprintPage::strongly_accessed;
  const uint64_t bytes = access.bytes;
  std::byte* const* host_pointers = access.host_pointers;
  PageCursor cursor(pages_);
  for (const auto [lane, lane_count] : LaneRuns(access, access.writable_lanes)) {
    for_each_mask_word(std::bit_cast<Address>(host_pointers[lane]), lane_count * bytes,
                       [&](uint64_t page_index, uint64_t word, uint64_t bits) {
                         Page& page = cursor.get_page(page_index);
                         (page.*mask)[word] |= bits;
                         if (is_load || page.is_saved) [[likely]]
                           return;
                         run_.save_page(page_index, arena_);
                         page.is_saved = true;
                       });
  }
}

// A byte whose value is unknown or varies also counts as loaded, and so conflicts with any other group's
// store.
[[gnu::noinline]] void GroupFootprint::record_stored_values(const MemoryAccess& access) {
  for_each_lane(access.writable_lanes, [&](int lane) {
    for (uint64_t index = 0; index < access.bytes; ++index) {
      const Address address = std::bit_cast<Address>(access.host_pointers[lane]) + index;
      Page& page = pages_.get_page(address / kShadowPageBytes);
      if (!page.stored_values) page.stored_values = std::make_unique<PageBytes>();
      const uint64_t offset = address % kShadowPageBytes;
      const uint64_t word = offset / kBytesPerMaskWord;
      const uint64_t bit = uint64_t{1} << offset % kBytesPerMaskWord;
      const bool is_known = access.stored_values != nullptr;
      const std::byte value = is_known ? access.stored_values[lane * access.bytes + index] : std::byte{};
      if (!is_known || ((page.stored[word] & bit) != 0 && (*page.stored_values)[offset] != value))
        page.loaded[word] |= bit;
      page.stored[word] |= bit;
      (*page.stored_values)[offset] = value;
    }
  });
}

uint64_t GroupFootprint::compute_digest() const {
  uint64_t digest = 0;  // A sum, since the order of the pages does not matter.
  pages_.for_each_page([&](uint64_t page_index, const Page& page) {
    for_each_written_run(page, [&](size_t offset, size_t count) {
      const std::byte* memory = get_page_pointer(page_index) + offset;
      std::array<uint64_t, kBytesPerMaskWord / sizeof(uint64_t)> words{};
      std::memcpy(words.data(), memory, count);
      uint64_t hash = combine_hash(std::bit_cast<Address>(memory), count);
      for (size_t index = 0; index * sizeof(uint64_t) < count; ++index)
        hash = combine_hash(hash, words[index]);
      digest += hash;
    });
  });
  return digest;
}

Conflict GroupFootprint::finish_group() {
  Conflict conflict = Conflict::none;
  pages_.for_each_page([&](uint64_t page_index, const Page& page) {
    conflict = std::max(conflict, run_.merge_page(page_index, page));
  });
  pages_.clear();
  return conflict;
}

std::pmr::memory_resource& RunFootprint::create_arena() {
  // Once malloc has freed a block this large, it keeps such memory mapped for the next launch.
  constexpr size_t kInitialBytes = size_t{16} << 20;
  const std::scoped_lock lock(arena_mutex_);
  return arenas_.emplace_back(kInitialBytes);
}

RunFootprint::Shard& RunFootprint::get_shard(uint64_t page_index) {
  // Neighbouring pages share a shard, as one thread tends to use them together.
  return shards_[mix_bits(page_index / 16) % shards_.size()];
}

[[gnu::noinline]] void RunFootprint::save_page(uint64_t page_index, std::pmr::memory_resource& arena) {
  Shard& shard = get_shard(page_index);
  const std::scoped_lock lock(shard.mutex);
  Page& page = shard.pages.get_page(page_index);
  if (page.saved_bytes != nullptr) return;
  page.saved_bytes = static_cast<std::byte*>(arena.allocate(kShadowPageBytes));
  copy_whole_page(page_index, page.saved_bytes);
  if (tags_ == nullptr) return;
  page.saved_tags = std::pmr::polymorphic_allocator<uint32_t>(&arena).allocate(kShadowPageBytes);
  tags_->copy_tags(get_page_pointer(page_index), {page.saved_tags, kShadowPageBytes});
}

Conflict RunFootprint::merge_page(uint64_t page_index, const FootprintPage& group_page) {
  Shard& shard = get_shard(page_index);
  const std::scoped_lock lock(shard.mutex);
  Page& page = shard.pages.get_page(page_index);
  uint64_t dependent_bytes = 0;
  uint64_t uncompared_bytes = 0;
  for (uint64_t word = 0; word < kMaskWordCount; ++word) {
    const uint64_t loaded = group_page.loaded[word];
    const uint64_t stored = group_page.stored[word];
    const uint64_t strong = group_page.strongly_accessed[word];
    dependent_bytes |= (page.loaded[word] & (stored | strong)) | (page.stored[word] & (loaded | strong)) |
                       (page.strongly_accessed[word] & (loaded | stored));
    const uint64_t stored_by_both = page.stored[word] & stored;
    if (group_page.stored_values) {
      if (!page.stored_values) page.stored_values = std::make_unique<PageBytes>();
      if (!are_values_equal(*page.stored_values, *group_page.stored_values, word, stored_by_both))
        dependent_bytes |= stored_by_both;
      for_each_byte_run(word, stored, [&](size_t offset, size_t count) {
        std::memcpy(&(*page.stored_values)[offset], &(*group_page.stored_values)[offset], count);
      });
    } else {
      uncompared_bytes |= stored_by_both;
    }
    page.loaded[word] |= loaded;
    page.stored[word] |= stored;
    page.strongly_accessed[word] |= strong;
  }
  if ((dependent_bytes | uncompared_bytes) == 0) return Conflict::none;
  page.is_contended = true;
  return dependent_bytes != 0 ? Conflict::dependence : Conflict::stores;
}

void RunFootprint::swap_written_bytes() {
  for (Shard& shard : shards_) {
    shard.pages.for_each_page([this](uint64_t page_index, const Page& page) {
      for_each_written_run(page, [&](size_t offset, size_t count) {
        std::byte* memory = get_page_pointer(page_index) + offset;
        std::byte* saved = page.saved_bytes + offset;
        std::array<std::byte, kBytesPerMaskWord> current;
        std::memcpy(current.data(), memory, count);
        std::memcpy(memory, saved, count);
        std::memcpy(saved, current.data(), count);
        if (tags_ != nullptr) tags_->swap_tags(memory, {page.saved_tags + offset, count});
      });
    });
  }
}

std::unordered_set<uint64_t> RunFootprint::list_contended_pages() const {
  std::unordered_set<uint64_t> page_indices;
  for (const Shard& shard : shards_) {
    shard.pages.for_each_page([&](uint64_t page_index, const Page& page) {
      if (page.is_contended) page_indices.insert(page_index);
    });
  }
  return page_indices;
}

}  // namespace lanecheck::emulator
