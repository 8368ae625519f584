#include "harness/diagnosis/diagnose.h"
#include "harness/diagnosis/hypotheses/hypotheses.h"
#include "reference/ops/rope_cache/spec.h"
#include "reference/parallel.h"
#include "tests/reference/support.h"

namespace lanecheck {
namespace {

TEST_CASE("a failed diagnosis preserves the verdict") {
  const Operator& op = get_rope_cache_operator();
  const auto validated_call = op.validate_call(make_test_call("rope_cache"), get_h100());
  const KernelOutputs kernel_outputs{validated_call->run_model(op.find_recipe("each_op")), {}};
  const PassCriteria criteria{op, *validated_call, get_h100(), &op.find_recipe("fp32"), nullptr};
  Result result{};
  compute_verdict(criteria, kernel_outputs, result);

  const LaunchContext without_strides;
  diagnose_mismatch(criteria, kernel_outputs, &without_strides, result);
  CHECK(result.verdict == Verdict::mismatch);
  CHECK(result.diagnosis->text.starts_with("the search for a cause failed"));
}

TEST_CASE("the hypotheses stop when they are cancelled") {
  const Operator& op = get_rope_cache_operator();
  const auto validated_call = op.validate_call(make_test_call("rope_cache"), get_h100());
  const KernelOutputs kernel_outputs{validated_call->run_model(op.recipes.front()), {}};
  const Tensor& q_out = kernel_outputs.written.at("q_out");
  for (int64_t i = 0; i < q_out.size(); ++i) q_out.set_bits(i, q_out.get_bits(i) ^ 0x80);
  const PassCriteria criteria{op, *validated_call, get_h100(), nullptr, nullptr};
  const diagnosis::MismatchContext context(criteria, kernel_outputs, nullptr,
                                           diagnosis::get_diagnoser(op.name));

  const CancellationScope scope([] { return true; });
  for (const auto test_hypotheses :
       {context.diagnoser.test_hypotheses, diagnosis::test_rounding, diagnosis::test_general_forms}) {
    diagnosis::HypothesisTester inquiry(context);
    CHECK_THROWS_AS(test_hypotheses(inquiry), CancelledError);
  }
}

}  // namespace
}  // namespace lanecheck
