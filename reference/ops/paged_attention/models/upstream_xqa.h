#pragma once

#include "reference/ops/paged_attention/recipes.h"

namespace lanecheck {

// Predicts NVIDIA's XQA kernel at D = 256, as FlashInfer builds it. See docs/attention_conventions.md.
AttentionRecipe make_upstream_xqa_recipe();

}  // namespace lanecheck
