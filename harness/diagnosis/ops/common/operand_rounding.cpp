// Kernels that round an f32 operand to the activation type before using it. The bound does not admit that,
// since it changes every row alike, as a wrong operand does. Each hypothesis is the call with the rounded
// operand.
#include <fmt/ranges.h>

#include <algorithm>

#include "harness/diagnosis/ops/common/heads.h"
#include "reference/numerics/convert.h"

namespace lanecheck::diagnosis {
namespace {

struct RoundedOperand {
  std::string description;
  std::string advice;  // how to describe such a kernel's call
  Call changes;        // the inputs and parameters that differ in that call
};

// The operands that rounding to `dtype` changes.
std::vector<RoundedOperand> find_rounded_operands(const MismatchContext& context, DType dtype) {
  const Call call = context.copy_call();
  std::vector<RoundedOperand> operands;
  // The kernel rounds offset + the input.
  const auto add_operand = [&](RoundedOperand operand, const std::set<std::string>& names, double offset) {
    bool has_changed = false;
    for (const auto& [name, tensor] : call.inputs) {
      if (!names.contains(name)) continue;
      const Tensor rounded = operand.changes.inputs[name] = tensor.make_copy();
      for (int64_t i = 0; i < tensor.size(); ++i) {
        const double value = offset == 0 ? tensor.get_value(i) : offset + tensor.get_value(i);
        has_changed = has_changed || std::abs(round_to(dtype, value) - value) > 0;
        rounded.set_bits(i, narrow_bits(tensor.get_dtype(), static_cast<float>(round_to(dtype, value))));
      }
    }
    if (has_changed) operands.push_back(std::move(operand));
  };
  add_operand(
      {"the f32 table of cosines and sines", fmt::format("pass the table in {}", get_name(dtype)), {}},
      {"cos", "sin", "cos_sin"}, 0);
  if (call.params.contains("weight_offset") && call.params.get_integer("weight_offset") == 1) {
    add_operand({"the gain 1 + weight",
                 "pass the rounded gain as the weight, with weight_offset=0",
                 {{{"weight_offset", int64_t{0}}}, {}}},
                {"q_weight", "k_weight", "index_q_weight", "index_k_weight"}, 1);
  }
  if (!std::ranges::contains(context.validated_call.get_outputs(), TensorRole::scale, &Output::role) &&
      is_quantized(context.get_failing_slices().back().actual.get_dtype()))
    add_operand({"the cache's scale", "pass the rounded scales, and use them to read the cache too", {}},
                {"k_scale", "v_scale"}, 0);
  return operands;
}

// Avoids running an oracle for larger errors.
bool has_only_rounding_sized_errors(const FailingSlice& slice) {
  constexpr double kMaxUlps = 8;
  const std::vector<double> ulps = compute_segment_ulps(slice);
  return std::ranges::all_of(slice.wrong_indices, [&](int64_t i) {
    // A slice with one channel is an f32 scale, which has the relative error of the values that it scales.
    const DType dtype = slice.channel_count == 1 ? DType::bf16 : slice.actual.get_dtype();
    return std::abs(slice.actual.get_value(i) - slice.get_reference_value(i)) <=
           kMaxUlps * (ulps[i / slice.channel_count] + get_ulp(dtype, slice.get_reference_value(i)));
  });
}

}  // namespace

void test_operand_rounding(HypothesisTester& tester, DType activation_type) {
  // Fewer errors could lie within the shifted bound by chance.
  constexpr int64_t kMinWrongCount = 16;
  const MismatchContext& context = tester.context;
  if (context.count_wrong_elements() < kMinWrongCount ||
      !std::ranges::all_of(context.get_failing_slices(), has_only_rounding_sized_errors))
    return;

  // Each non-empty subset of the operands, as a bit mask. A subset comes before its supersets.
  const std::vector<RoundedOperand> operands = find_rounded_operands(context, activation_type);
  for (size_t mask = 1; mask < size_t{1} << operands.size(); ++mask) {
    Call call = context.copy_call();
    std::vector<std::string> descriptions;
    std::vector<std::string> advice;
    for (size_t i = 0; i < operands.size(); ++i) {
      if ((mask >> i & 1) == 0) continue;
      for (const auto& [name, tensor] : operands[i].changes.inputs) call.inputs[name] = tensor;
      for (const auto& [name, value] : operands[i].changes.params) call.params[name] = value;
      descriptions.push_back(operands[i].description);
      advice.push_back(operands[i].advice);
    }
    if (tester.test_hypothesis(
            {.kind = "rounding-point-moved",
             .text = fmt::format("{} {} rounded to {} before use\nif that is intended, {}",
                                 fmt::join(descriptions, " and "), descriptions.size() == 1 ? "is" : "are",
                                 get_name(activation_type), fmt::join(advice, "; ")),
             .calls = {call},
             .is_bound_only = context.violates_bound()}))
      return;
  }
}

}  // namespace lanecheck::diagnosis
