#pragma once

#include "reference/ops/common/interval.h"
#include "reference/ops/paged_attention/attention.h"
#include "reference/ops/paged_attention/oracle/matrix.h"

namespace lanecheck::attention_oracle {

// One head of the query after QK-norm and rotation, or after dequantisation if it is FP8.
std::vector<Interval> prepare_query(const Attention& attention, const Sequence& sequence, int64_t token,
                                    int64_t head);

// That head after QK-norm and rotation, with a row for each usual combination of rounding points.
Matrix make_query_variants(const Attention& attention, const Sequence& sequence, int64_t token, int64_t head);

// The codes that the call appends, in the order of the cache's footprint.
std::vector<Bound> bound_appended_codes(const Attention& attention, CacheRole role);

}  // namespace lanecheck::attention_oracle
