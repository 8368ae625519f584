#pragma once

#include "reference/ops/paged_attention/spec.h"

namespace lanecheck {

// After the sequences are known: reads ALiBi's slopes, the additive biases and the masks.
void read_logit_biases(PagedAttention& paged, const InputReader& reader);

}  // namespace lanecheck
