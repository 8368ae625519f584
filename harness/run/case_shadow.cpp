// The part of CaseRun that runs a compiled kernel again: unrounded, or with a trace of its values.
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "harness/run/case_run.h"
#include "harness/run/dependency_search.h"
#include "harness/verdict/bound_check.h"
#include "reference/numerics/convert.h"
#include "reference/numerics/microscaling.h"
#include "reference/ops/common/interval.h"

namespace lanecheck {
namespace {

// Larger calls take too long to send, and to search.
constexpr int64_t kMaxShadowElementCount = 1 << 22;

// A kernel may round by integer operations, which the unrounded run does not see.
void allow_final_rounding(DType dtype, Bound& bound) {
  bound.low = std::fmin(bound.low, static_cast<float>(round_to(dtype, bound.low, Overflow::saturate)));
  bound.high = std::fmax(bound.high, static_cast<float>(round_to(dtype, bound.high, Overflow::saturate)));
}

// Empty if the call has no unrounded run.
std::vector<const Output*> select_float_outputs(const ValidatedCall& validated_call) {
  std::vector<const Output*> outputs;
  for (const Output& output : validated_call.get_outputs()) {
    // No conversion instruction gives these.
    if (is_microscaling(output.dtype)) return {};
    if (is_float(output.dtype)) outputs.push_back(&output);
  }
  return outputs;
}

int64_t count_written_elements(const std::vector<const Output*>& outputs) {
  int64_t count = 0;
  for (const Output* output : outputs) count += output->written.size();
  return count;
}

// Appends the written elements of `output`, in their order. Elements that are adjacent in memory share a run.
void append_element_runs(const MemoryImage& image, const Output& output, std::vector<ElementRun>& runs) {
  const ElementLocator locator = image.make_element_locator(output.name, /*is_output=*/true);
  const int64_t element_bytes = get_element_bytes(output.dtype);
  output.written.for_each_run([&](int64_t compact_index, int64_t first_index, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t offset = locator.get_byte_offset(first_index + i);
      if (compact_index + i > 0 && runs.back().offset + runs.back().count * element_bytes == offset) {
        ++runs.back().count;
      } else {
        runs.push_back({locator.spec.buffer, offset, 1, output.dtype});
      }
    }
  });
}

// Splits the reply's values, which follow the order of `outputs`, into an f32 tensor for each.
Tensors split_values(const std::vector<const Output*>& outputs, const ShadowReply& reply) {
  Tensors values;
  auto first = reply.value_bits.begin();
  for (const Output* output : outputs) {
    const Tensor& tensor = values[output->name] = Tensor(DType::f32, output->written.get_shape());
    std::copy_n(first, tensor.size(), tensor.get_data<uint32_t>());
    first += tensor.size();
  }
  return values;
}

struct UnroundedComparison {
  std::vector<Difference> differences;
  std::map<std::string, double> bound_widths;
};

UnroundedComparison compare_unrounded_values(const RecordedCall& golden,
                                             const std::vector<const Output*>& outputs,
                                             const ShadowReply& reply) {
  const Tensors values = split_values(outputs, reply);
  // Quantised codes are judged by the scales of the same run.
  Tensors scales;
  for (const Output* output : outputs) {
    if (output->role == TensorRole::scale) scales[output->name] = values.at(output->name);
  }
  Bounds bounds = validate_unrounded_call(golden, golden.call.inputs)->compute_bounds(scales);

  UnroundedComparison comparison;
  int64_t first_index = 0;
  for (const Output* output : outputs) {
    std::vector<Bound>& output_bounds = bounds.at(output->name);
    for (const int64_t index : reply.untagged_indices) {
      if (index >= first_index && index < first_index + output->written.size())
        allow_final_rounding(output->dtype, output_bounds[index - first_index]);
    }
    first_index += output->written.size();
    comparison.bound_widths[output->name] = compute_bound_width(output_bounds);
    Difference difference = find_bound_violations(*output, values.at(output->name), output_bounds);
    difference.description += " in the unrounded run";
    if (difference.count > 0) comparison.differences.push_back(std::move(difference));
  }
  return comparison;
}

// Whether the outputs are narrow, and yet no conversion instruction gave any of their elements.
bool rounds_without_conversions(const std::vector<const Output*>& outputs, const ShadowReply& reply) {
  return std::ranges::any_of(outputs, [](const Output* output) { return output->dtype != DType::f32; }) &&
         std::ssize(reply.untagged_indices) == count_written_elements(outputs);
}

}  // namespace

std::optional<ShadowReply> CaseRun::launch_with_shadow(ShadowRequest request) {
  image_.poison_outputs(reset_memory(), expected_);
  try {
    return send_run_request({.shadow_request = std::move(request)}).shadow_reply;
  } catch (const KernelFailure& failure) {
    // An unrounded value may lead elsewhere than its bits did.
    return ShadowReply{.failure = failure.what()};
  }
}

void CaseRun::check_unrounded_run(Result& result) {
  const std::vector<const Output*> outputs = select_float_outputs(*golden_.validated_call);
  if (outputs.empty()) return;
  const auto skip_run = [&](const std::string& cause) {
    result.reason +=
        fmt::format("{}the unrounded run gave no verdict: {}", result.reason.empty() ? "" : "\n", cause);
  };
  if (declares_truncation(*golden_.validated_call))
    return skip_run("the call declares truncation, which a kernel may do by integer operations");
  if (count_written_elements(outputs) > kMaxShadowElementCount)
    return skip_run(fmt::format("the call writes more than {} elements", kMaxShadowElementCount));

  ShadowRequest request;
  for (const Output* output : outputs) append_element_runs(image_, *output, request.runs);
  const std::optional<ShadowReply> reply = launch_with_shadow(std::move(request));
  if (!reply) return;
  if (!reply->failure.empty()) return skip_run(reply->failure);

  UnroundedComparison comparison = compare_unrounded_values(golden_, outputs, *reply);
  if (comparison.differences.empty()) {
    for (const auto& [name, width] : comparison.bound_widths) result.bound_width[name] = width;
  } else if (!reply->loss.empty()) {
    skip_run(fmt::format("{} uses the bits of a rounded value", reply->loss));
  } else if (rounds_without_conversions(outputs, *reply)) {
    skip_run("the kernel does not round with conversion instructions");
  } else {
    result.verdict = Verdict::mismatch;
    result.differences = std::move(comparison.differences);
    result.diagnosis = Diagnosis{};
    fails_only_unrounded_ = true;
  }
}

void CaseRun::trace_first_difference(Result& result) {
  const ValidatedCall& validated_call = *golden_.validated_call;
  const auto difference = std::ranges::find_if(result.differences, [&](const Difference& candidate) {
    return candidate.map && !candidate.examples.empty() && outputs_.written.contains(candidate.tensor);
  });
  if (difference == result.differences.end() || !result.diagnosis) return;
  int64_t input_count = 0;
  for (const auto& [name, tensor] : golden_.call.inputs) {
    for (const Range& range : tensor.get_resident_ranges()) input_count += range.size();
  }
  const Output& output = validated_call.find_output(difference->tensor);
  const Shape& coordinates = difference->examples.front().coordinates;
  int64_t index = 0;
  while (index < output.written.size() &&
         unravel_index(output.written.get_flat_index(index), output.shape) != coordinates)
    ++index;
  if (index == output.written.size() || input_count > kMaxShadowElementCount ||
      get_traits(output.dtype).bit_width < 8)
    return;

  const ElementLocator locator = image_.make_element_locator(output.name, /*is_output=*/true);
  const ElementRun element{locator.spec.buffer, locator.get_byte_offset(output.written.get_flat_index(index)),
                           1, output.dtype};
  const std::optional<ShadowReply> reply = launch_with_shadow({true, {element}});
  if (!reply || !reply->loss.empty() || !reply->failure.empty()) return;
  std::map<std::pair<size_t, int64_t>, const TracedInput*> uses;
  for (const TracedInput& input : reply->inputs) uses.try_emplace({input.buffer, input.offset}, &input);
  const std::string text =
      compare_dependencies(golden_, output, index, [&](const std::string& name, int64_t input_index) {
        const ElementLocator input = image_.make_element_locator(name, /*is_output=*/false);
        const auto use = uses.find({input.spec.buffer, input.get_byte_offset(input_index) +
                                                           get_element_bytes(input.spec.dtype) - 1});
        return use != uses.end() ? use->second : nullptr;
      });
  if (text.empty()) return;
  Diagnosis& diagnosis = *result.diagnosis;
  if (diagnosis.has_cause()) {
    diagnosis.text += "\n" + text;
  } else {
    diagnosis = {"wrong-dependency", Confidence::likely, text};
  }
}

}  // namespace lanecheck
