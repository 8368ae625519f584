#include "tests/paged_attention/support.h"

#include <doctest/doctest.h>

#include "harness/run/memory_image.h"
#include "harness/run/worker.h"
#include "reference/ops/paged_attention/spec.h"

namespace lanecheck::test {

Call make_test_call(const std::string& settings) {
  return parse_case("paged_attention " + settings, find_target("sm90")).make_call();
}

std::unique_ptr<ValidatedCall> validate_attention(const Call& call) {
  return get_paged_attention_operator().validate_call(call, find_target("sm90"));
}

Tensors run_recipe(const ValidatedCall& validated_call, const std::string& recipe) {
  return validated_call.run_model(get_paged_attention_operator().find_recipe(recipe));
}

LaunchResult run_in_emulator(const Call& call, const Params& launch_options, const std::string& target) {
  constexpr double kTimeoutSeconds = 60;
  constexpr int64_t kGuardBytes = 256;
  Worker worker({Installation::find_from_executable(), "emu", "", target, kTimeoutSeconds});
  const auto validated_call = validate_attention(call);
  LaunchPlan plan;
  plan.launch_options = launch_options;
  MemoryImage image("paged_attention", call, *validated_call, plan, kGuardBytes);

  const PlanReply plan_reply = worker.plan_call(image.get_spec());
  if (!plan_reply.is_supported) return {"", plan_reply.message, {}};
  image.add_workspace(plan_reply.workspace_bytes);
  std::byte* memory = worker.get_memory().map_bytes(image.get_spec().get_byte_count());
  image.write_inputs(memory, call.inputs);
  const RunReply reply = worker.run_call({image.get_spec(), {.schedule_seed = 1}});
  const KernelOutputs kernel_outputs = image.collect_outputs(memory);
  for (const ReportedFinding& finding : reply.emulator_report.value().findings) FAIL_CHECK(finding.text);
  CHECK(reply.unmirrored_writes.empty());
  CHECK(kernel_outputs.unexpected_writes.empty());
  return {reply.kernel, plan_reply.message, kernel_outputs.written.at("output")};
}

}  // namespace lanecheck::test
