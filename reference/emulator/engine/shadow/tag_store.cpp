#include "reference/emulator/engine/shadow/tag_store.h"

#include <algorithm>

#include "reference/emulator/core/hash.h"
#include "reference/emulator/core/page_map.h"

namespace lanecheck::emulator::engine {

static_assert(TagStore::kPageBytes % kShadowPageBytes == 0);

TagStore::Page* TagStore::find_page(uint64_t page_index, bool creates) {
  const std::scoped_lock lock(mutex_);
  const auto found = creates ? pages_.try_emplace(page_index).first : pages_.find(page_index);
  return found != pages_.end() ? &found->second : nullptr;
}

void TagStore::copy_tags(const std::byte* memory, std::span<Tag> destination) {
  const auto address = reinterpret_cast<Address>(memory);
  if (const Page* page = find_page(address / kPageBytes, false)) {
    std::copy_n(&(*page)[address % kPageBytes], destination.size(), destination.begin());
  } else {
    std::ranges::fill(destination, 0);
  }
}

void TagStore::swap_tags(const std::byte* memory, std::span<Tag> tags) {
  const auto address = reinterpret_cast<Address>(memory);
  if (Page* page = find_page(address / kPageBytes, std::ranges::any_of(tags, is_tag)))
    std::swap_ranges(tags.begin(), tags.end(), &(*page)[address % kPageBytes]);
}

TagStore::Page* TagStore::Cursor::find_page(uint64_t page_index, bool creates) {
  Entry& entry = entries_[page_index * kGoldenRatio >> 56];
  if (entry.page_index == page_index && (entry.page != nullptr || !creates)) [[likely]]
    return entry.page;
  entry = {page_index, store_.find_page(page_index, creates)};
  return entry.page;
}

template <class Visitor>
void TagStore::Cursor::visit_pages(const void* memory, uint64_t bytes, bool creates, Visitor visitor) {
  for (uint64_t offset = 0; offset < bytes;) {
    const Address address = reinterpret_cast<Address>(memory) + offset;
    const uint64_t count = std::min(bytes - offset, kPageBytes - address % kPageBytes);
    Page* page = find_page(address / kPageBytes, creates);
    visitor(page != nullptr ? &(*page)[address % kPageBytes] : nullptr, offset, count);
    offset += count;
  }
}

bool TagStore::Cursor::read_tags(const void* memory, std::span<Tag> tags) {
  Tag combined = 0;
  visit_pages(memory, tags.size(), false, [&](const Tag* stored, uint64_t offset, uint64_t count) {
    if (stored == nullptr) return static_cast<void>(std::fill_n(&tags[offset], count, 0));
    Tag page_combined = 0;
    for (uint64_t i = 0; i < count; ++i) page_combined |= tags[offset + i] = stored[i];
    combined |= page_combined;
  });
  return combined != 0;
}

void TagStore::Cursor::write_tags(const void* memory, std::span<const Tag> tags) {
  visit_pages(memory, tags.size(), std::ranges::any_of(tags, is_tag),
              [&](Tag* stored, uint64_t offset, uint64_t count) {
                if (stored == nullptr) return;
                for (uint64_t i = 0; i < count; ++i)
                  stored[i] = is_tag(tags[offset + i]) ? tags[offset + i] : 0;
              });
}

void TagStore::Cursor::fill_tags(const void* memory, uint64_t bytes, Tag tag) {
  visit_pages(memory, bytes, tag != 0, [&](Tag* stored, uint64_t /*offset*/, uint64_t count) {
    if (stored != nullptr) std::fill_n(stored, count, tag);
  });
}

bool TagStore::Cursor::has_tags(const void* memory, uint64_t bytes) {
  Tag combined = 0;
  visit_pages(memory, bytes, false, [&](const Tag* stored, uint64_t /*offset*/, uint64_t count) {
    for (uint64_t i = 0; stored != nullptr && i < count; ++i) combined |= stored[i];
  });
  return combined != 0;
}

}  // namespace lanecheck::emulator::engine
