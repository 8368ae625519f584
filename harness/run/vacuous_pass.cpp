#include "harness/run/vacuous_pass.h"

#include <cmath>

#include "harness/verdict/compare.h"

namespace lanecheck {
namespace {

// A prefilter that saves a second run of the oracle. Values that pass are close to `actual` in every row,
// so the first row is enough to rule the others out.
bool is_first_row_close(const Tensor& initial, const Tensor& actual) {
  constexpr double kMaxRelativeError = 0.5;
  double error_squares = 0;
  double value_squares = 0;
  for (int64_t index = 0; index < actual.get_dim(1); ++index) {
    const double value = actual.get_value(index);
    if (!std::isfinite(value)) continue;
    error_squares += std::pow(initial.get_value(index) - value, 2);
    value_squares += value * value;
  }
  return std::sqrt(error_squares) <= kMaxRelativeError * std::sqrt(value_squares);
}

}  // namespace

Tensors get_initial_values(const ValidatedCall& validated_call,
                           const std::map<std::string, std::string>& aliases) {
  Tensors initial;
  for (const Output& output : validated_call.get_outputs()) {
    const bool has_input_name = output.kind != Output::Kind::out_of_place;
    if (!has_input_name && !aliases.contains(output.name)) continue;
    const Tensor& input =
        validated_call.get_inputs().at(has_input_name ? output.name : aliases.at(output.name));
    // An alias may cover only part of its input, with strides that are not known here.
    if (input.get_dtype() == output.dtype && input.size() == count_elements(output.shape))
      initial[output.name] = output.gather_written(input);
  }
  return initial;
}

bool has_initial_values(const Output& output, const Tensor& values, const Tensor& initial) {
  return is_first_row_close(initial, values) && compare_written(output, values, initial).count == 0;
}

bool would_pass_unwritten(const PassCriteria& criteria, const Tensors& actual, const std::string& name,
                          const Tensor& initial) {
  const Tensor& values = actual.at(name);
  if (values.size() == 0 || has_initial_values(criteria.validated_call.find_output(name), values, initial))
    return true;
  if (!is_first_row_close(initial, values)) return false;
  KernelOutputs unwritten{actual, {}};
  unwritten.written[name] = initial;
  Result result{};
  compute_verdict(criteria, unwritten, result);
  return result.has_passed();
}

}  // namespace lanecheck
