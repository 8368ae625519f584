#include "reference/emulator/checkers/access_history.h"

#include <algorithm>
#include <utility>

namespace lanecheck::emulator {

[[gnu::noinline]] void AccessHistory::allocate_plane(Page& page, Plane plane) {
  const size_t record_count = kShadowPageBytes >> page.granule_shift;
  if (free_records_.size() < record_count) {
    if (used_chunk_count_ == chunks_.size()) chunks_.push_back(std::make_unique_for_overwrite<Chunk>());
    free_records_ = *chunks_[used_chunk_count_++];
  }
  page.planes[plane] = free_records_.data();
  std::fill_n(free_records_.data(), record_count, 0);
  free_records_ = free_records_.subspan(record_count);
  page.fast_access_bytes[plane] = 1 << page.granule_shift;
  if (page.has_plane(kStrongPlane)) page.fast_access_bytes = {};
}

[[gnu::noinline]] void AccessHistory::split_granules(Page& page, int granule_shift) {
  const int split_shift = std::exchange(page.granule_shift, granule_shift) - granule_shift;
  for (const Plane plane : {kStorePlane, kLoadPlane, kOtherLoadPlane, kStrongPlane}) {
    if (!page.has_plane(plane)) continue;
    const AccessRecord* previous = page.planes[plane];
    allocate_plane(page, plane);
    for (size_t index = 0; index < kShadowPageBytes >> granule_shift; ++index)
      page.planes[plane][index] = previous[index >> split_shift];
  }
}

void AccessHistory::clear() {
  pages_.clear();
  used_chunk_count_ = 0;
  free_records_ = {};
}

}  // namespace lanecheck::emulator
