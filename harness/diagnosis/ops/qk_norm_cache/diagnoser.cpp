#include <fmt/format.h>

#include <algorithm>

#include "harness/diagnosis/ops/common/heads.h"
#include "harness/diagnosis/ops/common/paging.h"
#include "harness/diagnosis/ops/common/rotation.h"
#include "reference/ops/qk_norm_cache/spec.h"

namespace lanecheck::diagnosis {
namespace {

struct Part {
  const char* name;
  int64_t head_count;
  const char* weight;
  const char* output;  // unless it stays in qkv
};

std::vector<OutputSlice> list_slices(const ValidatedCall& validated_call) {
  if (validated_call.get_forms().contains("block_scales")) return list_output_slices(validated_call);
  const Params& params = validated_call.get_params();
  const Tensors& inputs = validated_call.get_inputs();
  const int64_t head_dim = inputs.at("q_weight").size();
  const int64_t index_heads = params.get_integer("index_heads");
  const auto list_tokens = [&](const Output& output) {
    if (output.kind != Output::Kind::partial_overwrite) return make_indices(inputs.at("qkv").get_dim(0));
    const bool has_index_slots = output.name == "index_cache" && inputs.contains("index_slot_mapping");
    return list_stored_tokens(inputs.at(has_index_slots ? "index_slot_mapping" : "slot_mapping"));
  };

  std::vector<OutputSlice> slices;
  int64_t input_column = 0;
  int64_t in_place_column = 0;
  for (const Part& part :
       {Part{"Q", params.get_integer("q_heads"), "q_weight", "q_out"},
        Part{"K", params.get_integer("kv_heads"), "k_weight", "key_cache"},
        Part{"V", params.get_integer("kv_heads"), "", "value_cache"},
        Part{"index Q", index_heads, "index_q_weight", "index_q_out"},
        Part{"index K", std::min<int64_t>(index_heads, 1), "index_k_weight", "index_cache"}}) {
    const int64_t first = std::exchange(input_column, input_column + part.head_count * head_dim);
    const bool is_separate_output =
        std::ranges::count(validated_call.get_outputs(), part.output, &Output::name) > 0;
    const bool normalized = *part.weight != '\0';
    if (part.head_count == 0 || (!is_separate_output && !normalized)) continue;
    const Output& output = validated_call.find_output(is_separate_output ? part.output : "qkv");

    slices.push_back({.output = output.name,
                      .axes = kHeadAxes,
                      .row_coordinates = list_tokens(output),
                      .segment_count = part.head_count,
                      .channel_count = head_dim,
                      .width = output.written.get_shape()[1],
                      .column = is_separate_output ? 0 : in_place_column,
                      .part = is_separate_output ? "" : part.name,
                      .input = "qkv",
                      .input_column = first,
                      .is_rotated = normalized,
                      .weight = part.weight,
                      .intermediate_rounding_count = kPrologueRoundingCount});
    if (!is_separate_output) in_place_column += part.head_count * head_dim;
  }
  for (const Output& output : validated_call.get_outputs()) {
    if (output.role == TensorRole::scale)
      slices.push_back({output.name, kHeadAxes, list_tokens(output), output.written.get_shape()[1], 1});
  }
  return slices;
}

void test_hypotheses(HypothesisTester& tester) {
  const auto& norm = dynamic_cast<const QkNormCache&>(tester.context.validated_call);
  test_form_options(tester);
  if (norm.scaling == KvScaling::per_block) return;
  const Call call = tester.context.copy_call();
  if (call.inputs.contains("key_cache")) test_cache_writes(tester, call, norm.kv_layout);
  if (Call shared = call; shared.inputs.erase("index_slot_mapping") > 0)
    tester.test_hypothesis(Rank::general, "permuted",
                           "index keys are stored by slot_mapping, not index_slot_mapping", shared);
  test_computed_scales(tester);
  test_operand_rounding(tester, norm.qkv.get_dtype());
  Call other = call;
  const int64_t offset = call.params.get_integer("weight_offset");
  other.params["weight_offset"] = 1 - offset;
  tester.test_hypothesis(Rank::parameter, "wrong-parameter",
                         fmt::format("weight_offset acts as {}, and is {}: the gain is {}", 1 - offset,
                                     offset, offset == 0 ? "1 + w" : "w"),
                         other);
  // The usual values are also compared bit for bit, since they often stay within the bound.
  for (const double eps : {1e-5, 1e-6}) {
    other = call;
    if (std::exchange(other.params["eps"], eps) == Value(eps)) continue;
    tester.test_hypothesis(Rank::parameter, "wrong-parameter",
                           fmt::format("eps acts as {}, and is {}", eps, call.params.get_real("eps")), other);
  }
  RotationTester rotation(tester, norm.rotary, norm.positions, norm.qkv.get_dtype());
  test_norm(rotation);
  test_rotation(rotation);
  rotation.selector.submit_best(tester);
}

}  // namespace

OperatorDiagnoser make_qk_norm_cache_diagnoser() {
  return {.list_slices = list_slices,
          .test_hypotheses = test_hypotheses,
          .ablations = {kPoolAblation, kPaddingAblation},
          .debug_settings = {{"data", "coordinates"}}};
}

}  // namespace lanecheck::diagnosis
