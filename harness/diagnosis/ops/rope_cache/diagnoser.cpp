#include <fmt/format.h>

#include "harness/diagnosis/ops/common/heads.h"
#include "harness/diagnosis/ops/common/paging.h"
#include "harness/diagnosis/ops/common/rotation.h"
#include "reference/numerics/rows.h"
#include "reference/ops/common/value_checks.h"
#include "reference/ops/rope_cache/spec.h"

namespace lanecheck::diagnosis {
namespace {

std::vector<OutputSlice> list_slices(const ValidatedCall& validated_call) {
  const auto& rope = dynamic_cast<const RopeCache&>(validated_call);
  if (rope.scaling == KvScaling::per_block) return list_output_slices(rope);
  std::vector<OutputSlice> slices;
  for (const Output& output : validated_call.get_outputs()) {
    const Shape shape = output.written.get_shape();
    const bool is_scale = output.role == TensorRole::scale;
    const int64_t head_dim = is_scale ? 1 : rope.head_dim;
    const std::string input = output.name.substr(0, 1);
    slices.push_back(
        {.output = output.name,
         .axes = kHeadAxes,
         .row_coordinates = output.kind == Output::Kind::out_of_place
                                ? make_indices(shape[0])
                                : list_stored_tokens(validated_call.get_inputs().at("slot_mapping"),
                                                     validated_call.get_params().get_integer("padding_slot")),
         .segment_count = shape[1] / head_dim,
         .channel_count = head_dim,
         .input = is_scale || rope.get_forms().contains("axes") ? "" : input,
         .is_rotated = rope.rotary.pair_count > 0 && !is_scale && input != "v",
         .intermediate_rounding_count = kPrologueRoundingCount});
  }
  return slices;
}

// Returns nothing unless q, k, v and the written values are all f32 and representable in `dtype`.
std::optional<Call> narrow_call(const MismatchContext& context, DType dtype) {
  for (const auto& [name, values] : context.outputs.written) {
    if (!is_fp8(values.get_dtype()) && !is_widened_from(dtype, values)) return std::nullopt;
  }
  Call call = context.copy_call();
  for (auto& [name, tensor] : call.inputs) {
    if (name == "q" || name == "k" || name == "v") {
      if (!is_widened_from(dtype, tensor)) return std::nullopt;
      const Tensor narrowed(dtype, tensor.get_shape());
      narrow_row(dtype, tensor.get_data<float>(), narrowed.get_address(0), tensor.size());
      tensor = narrowed;
    } else if (has_role(context, name, TensorRole::cache) && tensor.get_dtype() == DType::f32) {
      tensor = tensor.make_zeros_like(dtype);  // The oracle does not read the earlier contents.
    }
  }
  return call;
}

// Tests whether an f32 call is a bf16 or f16 call whose tensors were converted to f32 when they were saved.
void test_widened_call(HypothesisTester& tester) {
  const MismatchContext& context = tester.context;
  if (!context.violates_bound()) return;
  for (const DType dtype : kActivationTypes) {
    const std::optional<Call> call = narrow_call(context, dtype);
    if (!call) continue;
    const std::string text = fmt::format(
        "the tensors are f32, but their values are all representable in {0}\nif they were converted when "
        "saved, as by tensor.float(), pass them in {0}",
        get_name(dtype));
    const Bounds bounds =
        context.criteria.op.validate_call(*call, context.criteria.target)->compute_bounds({});
    const auto predictor = [&](const FailingSlice& slice, int64_t index, const CallPrediction&) {
      Bound bound = bounds.at(slice.output)[index];
      bound.systematic_error = INFINITY;  // The bias test would measure in ulps of f32.
      return bound;
    };
    if (tester.test_hypothesis({.kind = "rounding-point-moved", .text = text, .predictor = predictor}))
      return;
    tester.add_note(text);
  }
}

void test_hypotheses(HypothesisTester& tester) {
  const auto& rope = dynamic_cast<const RopeCache&>(tester.context.validated_call);
  test_form_options(tester);
  if (rope.scaling == KvScaling::per_block) return;
  const Call call = tester.context.copy_call();
  if (call.inputs.contains("key_cache")) test_cache_writes(tester, call, rope.kv_layout);
  test_computed_scales(tester);
  test_widened_call(tester);
  test_operand_rounding(tester, rope.activation);
  RotationTester rotation(tester, rope.rotary, rope.positions, rope.activation);
  test_rotation(rotation);
  rotation.selector.submit_best(tester);
}

}  // namespace

OperatorDiagnoser make_rope_cache_diagnoser() {
  return {.list_slices = list_slices,
          .test_hypotheses = test_hypotheses,
          .ablations = {kPoolAblation, kPaddingAblation},
          .debug_settings = {{"data", "coordinates"}}};
}

}  // namespace lanecheck::diagnosis
