#include "kernels/runtime/sparse_memory.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "kernels/common/divisor.h"

namespace lanecheck::runtime {
namespace {

// The range has a guard page on each side.
unsigned char* reserve_address_space(int64_t bytes, int64_t page) {
  void* start =
      mmap(nullptr, bytes + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), fmt::format("cannot reserve {} bytes", bytes));
  }
  return static_cast<unsigned char*>(start) + page;
}

void set_protection(void* start, int64_t bytes, int access) {
  if (mprotect(start, bytes, access) != 0) {
    throw std::system_error(errno, std::generic_category(),
                            "cannot map emulated memory (see vm.max_map_count)");
  }
}

// Boost's operator& would first copy the whole container.
template <class Container, class Range>
Container intersect_range(const Container& container, Range range) {
  Container intersection;
  boost::icl::add_intersection(intersection, container, range);
  return intersection;
}

}  // namespace

int64_t SparseMemory::get_page_size() { return sysconf(_SC_PAGESIZE); }

SparseMemory::SparseMemory(int64_t capacity)
    : capacity_(capacity), data_(reserve_address_space(capacity, get_page_size())) {}

SparseMemory::~SparseMemory() { munmap(data_ - get_page_size(), capacity_ + 2 * get_page_size()); }

std::span<uint16_t> SparseMemory::get_words(Range range) const {
  return {reinterpret_cast<uint16_t*>(data_ + range.lower()),
          reinterpret_cast<uint16_t*>(data_ + range.upper())};
}

bool SparseMemory::map_pages(int64_t offset, int64_t bytes) {
  if (bytes == 0) return false;
  const int64_t page = get_page_size();
  const Range pages(offset / page * page, kernels::ceil_div(offset + bytes, page) * page);
  const Ranges unmapped = Ranges(pages) - intersect_range(mapped_, pages);
  for (const Range new_range : unmapped) {
    set_protection(data_ + new_range.lower(), boost::icl::length(new_range), PROT_READ | PROT_WRITE);
    mapped_ += new_range;
    for (const auto& [range, pattern] : intersect_range(fill_patterns_, new_range))
      std::ranges::fill(get_words(range), pattern);
  }
  return !unmapped.empty();
}

void SparseMemory::fill(int64_t offset, int64_t bytes, uint16_t pattern) {
  const Range requested_range(offset, offset + bytes);
  fill_patterns_.set({requested_range, pattern});
  for (const Range range : intersect_range(mapped_, requested_range))
    std::ranges::fill(get_words(range), pattern);
}

int64_t SparseMemory::find_first_change(int64_t offset, int64_t bytes, uint16_t pattern) const {
  const Range requested_range(offset, offset + bytes);
  Ranges changed(requested_range);
  for (const auto& [range, fill_pattern] : intersect_range(fill_patterns_, requested_range)) {
    if (fill_pattern == pattern) changed -= range;
  }
  for (const Range range : intersect_range(mapped_, requested_range)) {
    changed -= range;
    const std::span<uint16_t> words = get_words(range);
    const auto word = std::ranges::find_if(words, [&](uint16_t value) { return value != pattern; });
    if (word != words.end()) changed += Range(range.lower() + 2 * (word - words.begin()), range.upper());
  }
  return changed.empty() ? -1 : changed.begin()->lower() - offset;
}

void SparseMemory::clear() {
  set_protection(data_, capacity_, PROT_NONE);
  mapped_.clear();
  fill_patterns_.clear();
}

}  // namespace lanecheck::runtime
