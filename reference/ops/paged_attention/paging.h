#pragma once

#include "reference/ops/paged_attention/spec.h"

namespace lanecheck {

// Fills in the sequences, the capacity and the writes, from any accepted form of lengths and page table.
void read_paging(PagedAttention& paged, const InputReader& reader);

}  // namespace lanecheck
