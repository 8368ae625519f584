#include <fmt/format.h>

#include <algorithm>

#include "harness/diagnosis/hypotheses/hypotheses.h"
#include "reference/numerics/convert.h"

namespace lanecheck::diagnosis {
namespace {

void test_other_recipes(HypothesisTester& tester) {
  const MismatchContext& context = tester.context;
  const Recipe& declared = *context.criteria.recipe;
  for (const Recipe& recipe : context.criteria.op.recipes) {
    if (&recipe == &declared || !context.validated_call.check_recipe_support(recipe).has_value()) continue;
    const Tensors model = context.validated_call.run_model(recipe);
    tester.test_hypothesis({.kind = "rounding-point-moved",
                            .text = fmt::format("the kernel declares recipe {}, but follows recipe {}: {}",
                                                declared.name, recipe.name, recipe.summary),
                            .predictor =
                                [&](const FailingSlice& slice, int64_t i, const CallPrediction&) {
                                  return make_exact_bound(model.at(slice.output).get_value(i));
                                },
                            .is_predictor_exact = true});
  }
}

void test_single_rounding(HypothesisTester& tester) {
  if (!std::ranges::all_of(tester.context.get_failing_slices(),
                           [](const FailingSlice& slice) { return is_fp8(slice.actual.get_dtype()); }))
    return;
  // A margin for the f32 arithmetic, and far less than a 16-bit rounding.
  constexpr double kRelativeMargin = 0x1p-16;
  tester.test_hypothesis(
      {.kind = "rounding-point-moved",
       .text = "FP8 is converted straight from f32, where the recipe first rounds to the activation type",
       .rank = Rank::parameter,
       .predictor = [](const FailingSlice& slice, int64_t i, const CallPrediction&) {
         const Bound& bound = slice.get_bound(i);
         if (bound.may_be_nan || !std::isfinite(bound.value)) return bound;
         return make_bound_around(bound.value, kRelativeMargin * std::abs(bound.value),
                                  slice.actual.get_dtype());
       }});
}

}  // namespace

void test_rounding(HypothesisTester& tester) {
  const MismatchContext& context = tester.context;
  test_truncation(tester);
  if (context.violates_bound() || context.criteria.recipe == nullptr || context.count_wrong_elements() == 0 ||
      !context.outputs.unexpected_writes.empty())
    return;
  test_other_recipes(tester);
  test_single_rounding(tester);
  const std::string text =
      fmt::format("every element is within the bound, but the bits are not those of recipe {}",
                  context.criteria.recipe->name);
  // A changed rounding touches many elements, and leaves each beside the formula's value.
  constexpr int64_t kMinChangedCount = 32;
  if (context.count_wrong_elements() < kMinChangedCount) return tester.add_note(text);
  tester.set_likely_cause("rounding-point-moved",
                          text + "\na kernel that declares no recipe is checked against the bound only");
}

}  // namespace lanecheck::diagnosis
