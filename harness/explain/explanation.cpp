#include "harness/explain/explanation.h"

#include <fmt/ranges.h>

#include <cmath>
#include <numeric>

#include "harness/explain/influence.h"
#include "harness/explain/perturbation.h"
#include "harness/text_format.h"
#include "reference/tensor/strided_layout.h"

namespace lanecheck {
namespace {

constexpr size_t kMaxListedCount = 8;

int64_t compute_flat_index(const Output& output, const Shape& coordinates) {
  require(std::ranges::equal(coordinates, output.shape,
                             [](int64_t i, int64_t size) { return i >= 0 && i < size; }),
          "{} has shape {}, and so no element [{}]", output.name, format_shape(output.shape),
          fmt::join(coordinates, ","));
  const Shape strides = make_dense_strides(output.shape);
  return std::inner_product(strides.begin(), strides.end(), coordinates.begin(), int64_t{0});
}

class Explainer {
 public:
  Explainer(const NamedElement& element, const ValidatedCall& validated_call, CaseRun& run,
            CaseRun& perturbed_run)
      : validated_call_(validated_call),
        output_(validated_call.find_output(element.tensor)),
        index_(compute_flat_index(output_, element.coordinates)),
        runner_(run, validated_call, output_, index_),
        perturbed_runner_(perturbed_run, validated_call, output_, index_) {
    output_.written.for_each_run([&](int64_t compact, int64_t first, int64_t count) {
      if (index_ >= first && index_ < first + count)
        expected_ = run.get_expected().at(output_.name).get_value(compact + index_ - first);
    });
  }

  Explanation build_explanation() {
    SliceRequest request{compress_into_ranges({{output_.name, {index_}}})};
    ReportedSlice slice = runner_.trace_dataflow(request);
    if (slice.exceeded_event_limit)
      throw_invalid_input("the case makes over {} accesses; choose a smaller one",
                          *slice.exceeded_event_limit);
    const Tensor value = runner_.read_element();

    Elements inputs;
    Elements indices;
    for (auto& [name, loaded] : expand_element_ranges(slice.inputs)) {
      if (!validated_call_.get_inputs().contains(name) || slice.steps.empty()) continue;
      const DType dtype = validated_call_.get_inputs().at(name).get_dtype();
      (dtype == DType::int32 || dtype == DType::int64 ? indices : inputs)[name] = std::move(loaded);
    }
    // Poisoning an input cannot change an output that is already NaN.
    const bool is_filtered = !std::isnan(value.get_value(0));
    if (is_filtered) {
      filter_inputs(inputs);
      request.inputs = compress_into_ranges(inputs);
      slice = runner_.trace_dataflow(request);
    }
    std::vector<ExplanationStep> steps;
    steps.reserve(slice.steps.size());
    for (const ReportedSliceStep& step : slice.steps)
      steps.push_back({step, format_elements(expand_element_ranges(step.elements))});
    return {.element = format_elements({{output_.name, {index_}}}).front(),
            .actual_value = fmt::format("{:g}", value.get_value(0)),
            .expected_value = expected_ ? fmt::format("{:g}", *expected_) : "no write",
            .steps = std::move(steps),
            .inputs = format_elements(inputs),
            .indices = format_elements(indices),
            .is_filtered = is_filtered};
  }

 private:
  uint64_t compute_perturbed_bits(const std::string& input, const std::vector<int64_t>& poisoned_indices) {
    perturbed_runner_.run_with_poisoned_input(input, poisoned_indices);
    return perturbed_runner_.read_element().get_bits(0);
  }

  void filter_inputs(Elements& inputs) {
    if (inputs.empty()) return;
    const uint64_t bits = compute_perturbed_bits(inputs.begin()->first, {});
    for (auto& input : inputs) {
      input.second =
          find_influential_elements(input.second, validated_call_.get_inputs().at(input.first).get_shape(),
                                    [&](const std::vector<int64_t>& subset) {
                                      return compute_perturbed_bits(input.first, subset) != bits;
                                    });
    }
  }

  std::vector<std::string> format_elements(const Elements& elements) const {
    std::vector<std::string> names;
    const std::map<std::string, Shape> shapes = validated_call_.get_shapes();
    for (const auto& [name, indices] : elements) {
      const Shape shape =
          shapes.contains(name) ? shapes.at(name) : Shape{INT64_MAX};  // the workspace's bytes
      std::ranges::move(format_boxes(name, shape, indices), std::back_inserter(names));
    }
    return names;
  }

  const ValidatedCall& validated_call_;
  const Output& output_;
  int64_t index_;
  PerturbationRunner runner_;
  PerturbationRunner perturbed_runner_;
  std::optional<double> expected_;
};

std::string format_threads(const std::vector<Range>& ranges) {
  const bool is_single_thread = ranges.size() == 1 && ranges.front().size() == 1;
  return (is_single_thread ? "thread " : "threads ") + join_truncated(format_ranges(ranges), kMaxListedCount);
}

std::string format_step(const ExplanationStep& explanation_step) {
  const auto& [step, element_names] = explanation_step;
  std::string details = format_threads(step.threads);
  if (step.block_count > 1) details += fmt::format(" of {} blocks", step.block_count);
  if (!step.source_threads.empty()) {
    const std::string last = fmt::format("thread {}", step.last_thread);
    details = last + " reads " + format_threads(step.source_threads) +
              (details == last ? "" : " (in all, " + details + ")");
  }
  if (!element_names.empty()) details += ": " + join_truncated(element_names, kMaxListedCount);
  return fmt::format("    {:<24}  {:<12}  {}\n", step.source, step.action, details);
}

}  // namespace

Explanation explain_element(const NamedElement& element, const ValidatedCall& validated_call, CaseRun& run,
                            CaseRun& perturbed_run) {
  return Explainer(element, validated_call, run, perturbed_run).build_explanation();
}

std::string format_explanation(const Explanation& explanation) {
  std::string text = fmt::format("{} is {}, expected {}\n", explanation.element, explanation.actual_value,
                                 explanation.expected_value);
  if (explanation.steps.empty()) return text + "  no lane stores it\n";
  std::optional<int> launch_number;
  for (const ExplanationStep& explanation_step : explanation.steps) {
    const ReportedSliceStep& step = explanation_step.slice_step;
    if (std::exchange(launch_number, step.launch_number) != step.launch_number) {
      text += fmt::format("  launch {} ({}), block ({}), latest step first\n", step.launch_number,
                          step.kernel, fmt::join(step.block_index, ", "));
    }
    text += format_step(explanation_step);
  }
  text += fmt::format(
      "  {}: {}\n", explanation.is_filtered ? "input dependencies" : "inputs loaded by these lanes",
      explanation.inputs.empty() ? "constants" : join_truncated(explanation.inputs, kMaxListedCount));
  if (!explanation.indices.empty())
    text += fmt::format("  indices loaded by these lanes: {}\n",
                        join_truncated(explanation.indices, kMaxListedCount));
  return text;
}

}  // namespace lanecheck
