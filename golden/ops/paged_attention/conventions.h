#pragma once

#include "golden/ops/paged_attention/config.h"

namespace lanecheck::attention_cases {

// Converts a call from ONNX Runtime's conventions to those that `config` selects: page lists, int64 indices,
// tiled caches (which arrive in the layout hnd), scales per head or per token, and an FP8 query.
void apply_conventions(const AttentionConfig& config, InputSeed input_seed, const PagePool& pool, Call& call);

}  // namespace lanecheck::attention_cases
