#include "reference/ops/paged_attention/recipes.h"

#include "reference/ops/paged_attention/models/models.h"
#include "reference/ops/paged_attention/models/upstream_xqa.h"
#include "reference/ops/paged_attention/spec.h"

namespace lanecheck {

const std::vector<AttentionRecipe>& get_attention_recipes() {
  static const std::vector<AttentionRecipe> recipes{make_portable_recipe(), make_mma_tree_recipe(),
                                                    make_mma_online_recipe(), make_upstream_xqa_recipe()};
  return recipes;
}

namespace {

const AttentionRecipe& find_attention_recipe(const Recipe& recipe) {
  return *std::ranges::find(get_attention_recipes(), recipe.name,
                            [](const AttentionRecipe& entry) { return entry.recipe.name; });
}

}  // namespace

RecipeSupport check_attention_recipe_support(const PagedAttention& paged, const Recipe& recipe) {
  const Attention& attention = paged.attention;
  if (attention.query.tensor.get_dtype() != attention.activation)
    return std::unexpected("it does not support FP8 queries");
  if (attention.keys.scales.granularity == Scales::Granularity::token ||
      attention.values.scales.granularity == Scales::Granularity::token)
    return std::unexpected("it does not support per-token scales");
  if (attention.lse_base) return std::unexpected("it has no output lse");
  if (attention.probability_type != attention.activation)
    return std::unexpected("it does not hold probabilities in FP8");
  if (attention.query_cast_type) return std::unexpected("it does not convert queries to FP8");
  if (attention.qk_rounding != QkRounding::none) return std::unexpected("it computes logits in f32");
  const auto check_support = find_attention_recipe(recipe).check_support;
  return check_support != nullptr ? check_support(attention) : RecipeSupport();
}

std::optional<Tensors> run_attention_model_until_difference(const PagedAttention& paged, const Recipe& recipe,
                                                            const Tensors& observed) {
  const PrologueResult prologue = run_prologue(paged.attention);
  const Tensor output = prologue.query.make_zeros_like(paged.attention.activation);
  ModelOutput model_output(output, observed.contains("output") ? &observed.at("output") : nullptr);
  find_attention_recipe(recipe).compute_attention(paged.attention, prologue, model_output);
  if (model_output.has_difference()) return std::nullopt;

  Tensors results{{"output", output.view_with_shape(paged.find_output("output").written.get_shape())}};
  if (paged.attention.appends_rows()) {
    results["key_cache"] = prologue.keys.get_appended_rows();
    results["value_cache"] = prologue.values.get_appended_rows();
  }
  return results;
}

Tensors run_attention_model(const PagedAttention& paged, const Recipe& recipe) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): without an observed output, nothing differs.
  return run_attention_model_until_difference(paged, recipe, {}).value();
}

}  // namespace lanecheck
