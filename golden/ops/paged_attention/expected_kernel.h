#pragma once

#include "golden/ops/paged_attention/config.h"
#include "reference/targets/target.h"

namespace lanecheck::attention_cases {

// The kernel that docs/paged_attention.md promises, from the configuration and not from the dispatcher's
// code. Empty if none can run.
std::string predict_kernel(const AttentionConfig& config, const Target& target);

}  // namespace lanecheck::attention_cases
