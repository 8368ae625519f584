#include "harness/diagnosis/mismatch_context.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness/verdict/bound_check.h"
#include "harness/verdict/compare.h"
#include "reference/numerics/convert.h"
#include "reference/parallel.h"

namespace lanecheck::diagnosis {

double FailingSlice::get_reference_value(int64_t index) const {
  const double value = get_bound(index).value;
  if (!is_quantized(actual.get_dtype())) return value;
  return std::clamp(value, -get_max_finite(actual.get_dtype()), get_max_finite(actual.get_dtype()));
}

MismatchContext::MismatchContext(const PassCriteria& pass_criteria, const KernelOutputs& kernel_outputs,
                                 const LaunchContext* launch_context,
                                 const OperatorDiagnoser& operator_diagnoser)
    : criteria(pass_criteria),
      validated_call(criteria.validated_call),
      outputs(kernel_outputs),
      launch(launch_context),
      diagnoser(operator_diagnoser),
      slices_(diagnoser.list_slices(validated_call)),
      bounds_(validated_call.compute_bounds(outputs.written)) {
  if (criteria.recipe != nullptr)
    expected_ =
        criteria.expected != nullptr ? *criteria.expected : validated_call.run_model(*criteria.recipe);

  std::set<std::string> biased_outputs;
  for (const auto& [name, actual] : outputs.written) {
    throw_if_cancelled();
    const Output& output = validated_call.find_output(name);
    if (find_bound_violations(output, actual, bounds_.at(name)).count > 0) violates_bound_ = true;
    if (check_bias(output, actual, bounds_.at(name)).count > 0) biased_outputs.insert(name);
  }
  const bool is_only_biased = !violates_bound_ && !biased_outputs.empty();
  violates_bound_ = violates_bound_ || is_only_biased;

  for (const OutputSlice& output_slice : slices_) {
    if (!outputs.written.contains(output_slice.output)) continue;
    const Tensor& actual = outputs.written.at(output_slice.output);
    FailingSlice slice{output_slice, actual, &bounds_.at(output_slice.output),
                       std::vector<bool>(actual.size())};
    const auto is_wrong = [&](int64_t i) {
      if (!violates_bound_) return differs_from_recipe(output_slice.output, i);
      if (!is_only_biased) return !is_within_bound(slice.get_bound(i), actual.get_value(i));
      return biased_outputs.contains(output_slice.output) &&
             std::abs(actual.get_value(i) - round_to(actual.get_dtype(), slice.get_reference_value(i))) > 0;
    };
    output_slice.for_each_index([&](int64_t i) {
      slice.is_wrong[i] = is_wrong(i);
      if (!slice.is_wrong[i]) return;
      slice.wrong_indices.push_back(i);
      if (slice.wrong_segments.empty() || i >= (slice.wrong_segments.back() + 1) * slice.channel_count)
        slice.wrong_segments.push_back(i / slice.channel_count);
    });
    if (!slice.wrong_indices.empty() || outputs.corrupted_outputs.contains(output_slice.output))
      failing_slices_.push_back(std::move(slice));
  }
}

bool MismatchContext::differs_from_recipe(const std::string& output, int64_t index) const {
  return !expected_.empty() && !is_as_expected(outputs.written.at(output), expected_.at(output), index);
}

bool MismatchContext::is_mismatch(const FailingSlice& slice, int64_t index) const {
  return slice.is_wrong[index] || differs_from_recipe(slice.output, index);
}

int64_t MismatchContext::count_wrong_elements() const {
  int64_t count = 0;
  for (const FailingSlice& slice : failing_slices_) count += std::ssize(slice.wrong_indices);
  return count;
}

const Tensor& MismatchContext::get_tensor_before(const std::string& output) const {
  if (before_.contains(output)) return before_.at(output);
  if (launch != nullptr) {
    const Tensor contents =
        launch->read_tensors(LaunchContext::Phase::before, {{output, launch->strides.at(output)}}).at(output);
    return before_[output] = contents;
  }
  const bool is_out_of_place = validated_call.find_output(output).kind == Output::Kind::out_of_place;
  return before_[output] = is_out_of_place ? Tensor() : validated_call.get_inputs().at(output);
}

const Tensor& MismatchContext::get_tensor_after(const std::string& output) const {
  if (outputs.corrupted_outputs.contains(output)) return outputs.corrupted_outputs.at(output);
  if (!after_.contains(output))
    after_[output] =
        validated_call.make_full_output(validated_call.find_output(output), outputs.written.at(output));
  return after_.at(output);
}

std::optional<bool> MismatchContext::passes_with(const std::string& key, const Value& value) const {
  return launch == nullptr ? std::nullopt : launch->passes_with(key, value);
}

std::vector<int64_t> make_indices(int64_t count) {
  std::vector<int64_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

}  // namespace lanecheck::diagnosis
