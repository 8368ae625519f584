// The race checker's shadow memory: the latest accesses to each granule.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "reference/emulator/checkers/happens_before.h"
#include "reference/emulator/core/geometry.h"
#include "reference/emulator/core/page_map.h"

namespace lanecheck::emulator {

// One access, or 0 for none. Records compare in the order of their times, and those of an instruction's lanes
// are consecutive. From the highest bit: asynchronous (1), time (28), redundant (1), site (16), thread (18).
using AccessRecord = uint64_t;

constexpr int kRecordSiteShift = 18;
constexpr int kRecordTimeShift = 35;
constexpr uint32_t kMaxRecordSite = 0xffff;
constexpr Timestamp kMaxRecordTime = (1 << 28) - 1;
constexpr AccessRecord kRecordThreadMask = kMaxGroupThreads - 1;
static_assert(kMaxGroupThreads == 1 << kRecordSiteShift);
// A store that raced with another of the same value.
constexpr AccessRecord kRedundantRecord = AccessRecord{1} << 34;
// In place of a time, the record holds the index of its operation.
constexpr AccessRecord kAsyncRecord = AccessRecord{1} << 63;

constexpr AccessRecord make_record(Timestamp time, uint32_t site = 0, int thread = 0) {
  return AccessRecord{time} << kRecordTimeShift | AccessRecord{site} << kRecordSiteShift | thread;
}
constexpr Timestamp get_record_time(AccessRecord record) {
  return record >> kRecordTimeShift & kMaxRecordTime;
}
constexpr uint32_t get_record_site(AccessRecord record) {
  return record >> kRecordSiteShift & kMaxRecordSite;
}
constexpr int get_record_thread(AccessRecord record) { return static_cast<int>(record & kRecordThreadMask); }

// An array with one record for each granule of a page.
enum Plane : uint8_t {
  kStorePlane,
  kLoadPlane,
  kOtherLoadPlane,  // An earlier load that the latest one does not follow.
  kStrongPlane,     // Strong accesses to one address are ordered, so the latest stands for all.
  kPlaneCount,
};

class AccessHistory {
 public:
  static constexpr int kMaxGranuleShift = 4;

  struct Page {
    // A plane is allocated when it is first written. Until then it is shared and empty.
    std::array<AccessRecord*, kPlaneCount> planes{kEmptyPlane, kEmptyPlane, kEmptyPlane, kEmptyPlane};
    Address address = 0;
    int granule_shift = kMaxGranuleShift;  // It decreases when an access covers part of a granule.

    // By plane: the granule's size if the plane is allocated and the page has no strong accesses, else 0.
    std::array<uint8_t, kPlaneCount> fast_access_bytes{};

    bool has_plane(Plane plane) const { return planes[plane] != kEmptyPlane; }
  };

  PageCursor<Page> create_cursor() { return PageCursor(pages_); }
  // Returns the page, with `plane` allocated and with granules that divide `address` and `bytes`.
  Page& prepare_page(Address address, uint64_t bytes, Plane plane) {
    Page& page = pages_.get_page(address / kShadowPageBytes);
    if (((address | bytes) & ((1U << page.granule_shift) - 1)) != 0) [[unlikely]]
      split_granules(page, std::countr_zero(address | bytes));
    if (!page.has_plane(plane)) [[unlikely]] {
      page.address = address / kShadowPageBytes * kShadowPageBytes;
      allocate_plane(page, plane);
    }
    return page;
  }
  void allocate_plane(Page& page, Plane plane);

  size_t get_allocated_bytes() const { return used_chunk_count_ * sizeof(Chunk); }
  size_t get_covered_bytes() const { return pages_.get_page_count() * kShadowPageBytes; }
  // Keeps the memory for reuse.
  void clear();

 private:
  using Chunk = std::array<AccessRecord, 8192>;

  static constexpr std::array<AccessRecord, kShadowPageBytes> kEmptyRecords{};
  static constexpr AccessRecord* kEmptyPlane = const_cast<AccessRecord*>(kEmptyRecords.data());

  void split_granules(Page& page, int granule_shift);

  PageMap<Page> pages_;
  std::vector<std::unique_ptr<Chunk>> chunks_;
  size_t used_chunk_count_ = 0;
  std::span<AccessRecord> free_records_;
};

}  // namespace lanecheck::emulator
