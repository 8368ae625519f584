#include "harness/verdict/verdict.h"

#include <algorithm>
#include <utility>

#include "harness/verdict/bound_check.h"
#include "harness/verdict/compare.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

using Differences = std::vector<Difference>;

void append_if_nonempty(Differences& differences, Difference difference) {
  if (difference.count > 0) differences.push_back(std::move(difference));
}

Differences compare_with_model(const ValidatedCall& validated_call, const Tensors& actual_outputs,
                               const Tensors& expected) {
  Differences differences;
  for (const Output& output : validated_call.get_outputs()) {
    if (actual_outputs.contains(output.name))
      append_if_nonempty(differences,
                         compare_written(output, actual_outputs.at(output.name), expected.at(output.name)));
  }
  return differences;
}

Differences compare_with_bound(const ValidatedCall& validated_call, const Tensors& actual_outputs,
                               Result& result, std::string& inconclusive_reason) {
  Assessment assessment = validated_call.assess_outputs(actual_outputs);
  Differences differences;
  for (const Output& output : validated_call.get_outputs()) {
    if (!actual_outputs.contains(output.name)) continue;
    const Tensor& actual = actual_outputs.at(output.name);
    const std::vector<Bound>& bounds = assessment.bounds.at(output.name);
    const TestSummary& tests = assessment.tests[output.name];
    result.bound_usage[output.name] = std::max(compute_bound_usage(output, actual, bounds), tests.limit_used);
    result.bound_width[output.name] = compute_bound_width(bounds);
    Difference difference = find_bound_violations(output, actual, bounds);
    if (!tests.failure.empty())
      difference = {output.name, tests.failure, std::ranges::count_if(bounds, &Bound::is_rejected),
                    actual.size()};
    if (difference.count == 0) difference = check_bias(output, actual, bounds);
    append_if_nonempty(differences, std::move(difference));
    if (differences.empty() && inconclusive_reason.empty())
      inconclusive_reason = check_vacuous_bound(output, actual, bounds);
  }
  return differences;
}

const Recipe* find_matching_recipe(const PassCriteria& criteria, const Tensors& actual_outputs) {
  for (const Recipe& recipe : criteria.op.recipes) {
    if (!criteria.validated_call.check_recipe_support(recipe).has_value()) continue;
    const std::optional<Tensors> expected =
        criteria.validated_call.run_model_until_difference(recipe, actual_outputs);
    if (expected && compare_with_model(criteria.validated_call, actual_outputs, *expected).empty())
      return &recipe;
  }
  return nullptr;
}

// A recipe reproduces its kernel's faults, so one that is matched by search must also pass the bound.
Differences check_matched_recipe(const PassCriteria& criteria, const Tensors& actual_outputs) {
  Differences differences;
  if (criteria.op.bound_encloses_recipes) return differences;
  const Bounds bounds = criteria.validated_call.compute_containment_bounds(actual_outputs);
  for (const auto& [name, values] : actual_outputs)
    append_if_nonempty(differences, find_bound_violations(criteria.validated_call.find_output(name), values,
                                                          bounds.at(name)));
  return differences;
}

std::string format_hazard(const Recipe& recipe) {
  return fmt::format("every bit equals the recipe {}, which is wrong on these inputs{}{}", recipe.name,
                     recipe.hazards.empty() ? "" : "; it fails on ", recipe.hazards);
}

std::string format_evidence(const Recipe& recipe, const Target& target) {
  std::string text = fmt::format("conversions {}", get_name(target.conversions));
  if (recipe.uses_special_functions)
    text += fmt::format(", special functions {}", get_name(target.special_functions));
  if (recipe.uses_matrix_unit) text += fmt::format(", matrix unit {}", get_name(target.matrix_unit));
  return text;
}

// Whether a correct kernel may give other bits than the recipe's model.
bool uses_assumed_arithmetic(const PassCriteria& criteria, const Recipe& recipe) {
  const Target& target = criteria.target;
  return !criteria.is_emulated &&
         (target.conversions == Evidence::assumed ||
          (recipe.uses_special_functions && target.special_functions == Evidence::assumed) ||
          (recipe.uses_matrix_unit && target.matrix_unit == Evidence::assumed));
}

}  // namespace

void KernelOutputs::add_output(const ValidatedCall& validated_call, const Output& output,
                               const Tensor& full_tensor) {
  written[output.name] = output.gather_written(full_tensor);
  if (output.kind == Output::Kind::out_of_place) return;
  const Difference unexpected_write = compare_unwritten_elements(
      output.name, full_tensor, validated_call.get_inputs().at(output.name), &output);
  if (unexpected_write.count > 0) corrupted_outputs[output.name] = full_tensor.make_copy();
  add_unexpected_write(unexpected_write);
}

void KernelOutputs::add_unexpected_write(Difference difference) {
  append_if_nonempty(unexpected_writes, std::move(difference));
}

void require_verifiable(const PassCriteria& criteria, const Tensors& written) {
  require(!written.empty(), "there is no output to judge");
  if (criteria.recipe != nullptr) criteria.validated_call.require_recipe_support(*criteria.recipe);
}

void compute_verdict(const PassCriteria& criteria, const KernelOutputs& outputs, Result& result) {
  const ValidatedCall& validated_call = criteria.validated_call;
  const Tensors& actual_outputs = outputs.written;
  require_verifiable(criteria, actual_outputs);

  std::string inconclusive_reason;
  const Recipe* recipe = criteria.recipe;
  if (recipe != nullptr) {
    result.differences = compare_with_model(
        validated_call, actual_outputs,
        criteria.expected != nullptr ? *criteria.expected : validated_call.run_model(*recipe));
    if (!result.differences.empty() && uses_assumed_arithmetic(criteria, *recipe)) {
      result.reason = fmt::format(
          "the bound was applied, since the bits differ from recipe {} and part of "
          "its arithmetic is only assumed on {} ({})",
          recipe->name, criteria.target.name, format_evidence(*recipe, criteria.target));
      recipe = nullptr;
      result.differences = compare_with_bound(validated_call, actual_outputs, result, inconclusive_reason);
    }
  } else if (recipe = find_matching_recipe(criteria, actual_outputs); recipe != nullptr) {
    result.differences = check_matched_recipe(criteria, actual_outputs);
    if (!result.differences.empty()) result.reason = format_hazard(*std::exchange(recipe, nullptr));
  } else {
    result.differences = compare_with_bound(validated_call, actual_outputs, result, inconclusive_reason);
  }
  result.differences.insert(result.differences.end(), outputs.unexpected_writes.begin(),
                            outputs.unexpected_writes.end());

  if (recipe != nullptr) {
    result.recipe = recipe->name;
    result.evidence = format_evidence(*recipe, criteria.target);
  }
  for (const Output& output : validated_call.get_outputs()) {
    if (!actual_outputs.contains(output.name)) result.unchecked.push_back(output.name);
  }
  if (result.differences.empty()) {
    result.verdict = recipe != nullptr ? Verdict::exact : Verdict::bounded;
    if (!inconclusive_reason.empty()) mark_inconclusive(validated_call, inconclusive_reason, result);
  } else {
    result.verdict = Verdict::mismatch;
    result.diagnosis = Diagnosis{};
  }
}

}  // namespace lanecheck
