#pragma once

#include "reference/ops/paged_attention/spec.h"

namespace lanecheck {

// Fills in the scales of queries, keys and values, and the quant types that the call omits.
void read_scales(PagedAttention& paged);

}  // namespace lanecheck
