#pragma once

#include "reference/ops/paged_attention/model_output.h"
#include "reference/ops/paged_attention/prologue_model.h"

namespace lanecheck {

// A recipe never receives a call with FP8 queries, per-token scales, the output `lse` or FP8 probabilities.
struct AttentionRecipe {
  Recipe recipe;
  RecipeSupport (*check_support)(const Attention& attention);  // null if it has no further conditions
  void (*compute_attention)(const Attention& attention, const PrologueResult& prologue, ModelOutput& output);
};

// The default first.
const std::vector<AttentionRecipe>& get_attention_recipes();

}  // namespace lanecheck
