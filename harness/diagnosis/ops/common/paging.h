#pragma once

#include "harness/diagnosis/hypothesis_tester.h"
#include "reference/ops/common/cache_layout.h"

// Faults in addressing and scaling paged caches.
namespace lanecheck::diagnosis {

// The tokens that a slot mapping stores.
std::vector<int64_t> list_stored_tokens(const Tensor& mapping, int64_t padding_slot = -1);

struct NamedLayout : KvLayout {
  std::string name;
  std::string description;  // "in layout hnd, and the cache's layout is flash"
};
std::vector<NamedLayout> list_other_layouts(const std::string& original, const KvLayout& layout, DType dtype);

// cache-layout-mismatch, padding-slot-written, cache-offset-overflow and other moves of whole rows, for a
// call with slot_mapping.
void test_cache_writes(HypothesisTester& tester, const Call& call, const KvLayout& layout);

// The first page that an offset of too few bits cannot reach.
struct PageLimit {
  int64_t page;
  std::string description;  // "2^32 bytes"
};
std::vector<PageLimit> list_page_limits(const CacheLayout& layout, int64_t element_bytes);

inline const Ablation kPoolAblation{"pool", "huge", "small", "cache-offset-overflow",
                                    "a cache offset probably overflows its integer type"};
inline const Ablation kPaddingAblation{"slots", "padded", "shuffled", "padding-slot-written",
                                       "a token with a negative slot is probably stored like a real one"};

}  // namespace lanecheck::diagnosis
