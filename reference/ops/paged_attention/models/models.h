#pragma once

#include "reference/ops/paged_attention/recipes.h"

// The recipes of the three built-in kernels. docs/paged_attention.md states each.
namespace lanecheck {

AttentionRecipe make_portable_recipe();
AttentionRecipe make_mma_tree_recipe();
AttentionRecipe make_mma_online_recipe();

}  // namespace lanecheck
