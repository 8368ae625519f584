#pragma once

#include "golden/ops/paged_attention/config.h"

namespace lanecheck::attention_cases {

// In unused table entries.
constexpr int64_t kInvalidPage = 0x7ffffff0;

bool appends_rows(const AttentionConfig& config);

Call make_call(const AttentionConfig& config, InputSeed input_seed);

}  // namespace lanecheck::attention_cases
