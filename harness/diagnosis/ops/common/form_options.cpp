#include <fmt/format.h>

#include "harness/diagnosis/ops/common/heads.h"

namespace lanecheck::diagnosis {

void test_form_options(HypothesisTester& tester) {
  const Call original = tester.context.copy_call();
  const auto test_call = [&](const std::string& text, const Call& call) {
    tester.test_hypothesis({.kind = "wrong-parameter",
                            .text = text,
                            .rank = Rank::parameter,
                            .calls = {call},
                            .needs_evidence = true});
  };
  for (const std::string name :
       {"alibi_slopes", "attention_bias", "qq_bias", "attention_mask", "packed_mask", "tree_mask"}) {
    Call call = original;
    if (call.inputs.erase(name) == 0) continue;
    if (name.ends_with("mask")) call.inputs.erase("mask_indptr");
    test_call(name + " is ignored", call);
  }
  if (tester.context.validated_call.get_forms().contains("mrope")) {
    Call call = original;
    call.params["mrope_interleaved"] = 1 - original.params.get_integer("mrope_interleaved");
    test_call(fmt::format("mrope_interleaved acts as {}", call.params.get_integer("mrope_interleaved")),
              call);
  }
  if (!original.params.contains("scale_rounding") || !tester.context.outputs.written.contains("k_scale"))
    return;
  for (const char* rounding : {"none", "pow2_ceil", "pow2_floor"}) {
    Call call = original;
    call.params["scale_rounding"] = rounding;
    test_call(fmt::format("the scales are those of scale_rounding={}", rounding), call);
  }
}

}  // namespace lanecheck::diagnosis
