// The part of CaseRun that supplies the diagnosis with the context of a launch, and with reruns.
#include "harness/diagnosis/diagnose.h"
#include "harness/run/case_run.h"

namespace lanecheck {

void CaseRun::diagnose_result(Result& result, bool is_deterministic, double max_seconds) {
  LaunchContext context = make_launch_context();
  context.is_deterministic = is_deterministic;
  if (case_.is_generated)
    context.rerun_case = [&](const Params& changes, bool is_diagnosed) {
      return rerun_with_settings(changes, is_diagnosed);
    };
  run_timed_diagnosis(max_seconds, result, [&] {
    diagnose_with_context(context, result);
    if (result.verdict == Verdict::mismatch && context.findings.empty() && launcher_.supports_shadows())
      trace_first_difference(result);
  });
}

void CaseRun::diagnose_with_context(const LaunchContext& context, Result& result) const {
  // The hypotheses explain the real outputs, which are then within their bounds.
  if (fails_only_unrounded_) return;
  if (result.verdict == Verdict::mismatch) {
    diagnose_mismatch(get_pass_criteria(), outputs_, &context, result);
  } else if (result.verdict == Verdict::error && failure_kind_ == FailureKind::fault) {
    diagnose_failure(*golden_.op, context, result);
  }
}

LaunchContext CaseRun::make_launch_context() {
  LaunchContext context;
  context.config = case_.config;
  if (emulator_report_) context.findings = emulator_report_->findings;
  for (const auto* tensors : {&image_.get_spec().inputs, &image_.get_spec().outputs}) {
    for (const TensorSpec& tensor : *tensors) context.strides[tensor.name] = tensor.strides;
  }
  if (case_.config.get_string("launch") != "once")
    context.get_priming_inputs = [this] { return case_.make_call(/*is_priming=*/true).inputs; };
  context.read_tensors = [this](LaunchContext::Phase phase,
                                const LaunchContext::StridesByTensor& requested_strides) {
    return read_memory(phase, requested_strides);
  };
  return context;
}

// collect_outputs() has destroyed the contents of the memory, so this recreates them.
Tensors CaseRun::read_memory(LaunchContext::Phase phase,
                             const LaunchContext::StridesByTensor& requested_strides) {
  Tensors tensors;
  if (requested_strides.empty()) return tensors;
  if (phase == LaunchContext::Phase::after) {
    try {
      launch_kernel(/*log_lanes=*/false);
    } catch (const KernelFailure&) {
      return tensors;
    }
  }
  std::byte* memory = map_memory();
  if (phase == LaunchContext::Phase::before) {
    image_.write_inputs(memory, golden_.call.inputs);
    image_.poison_outputs(memory, expected_);
  }
  for (const auto& [name, strides] : requested_strides)
    tensors[name] = image_.read_with_strides(memory, name, strides);
  return tensors;
}

Result CaseRun::rerun_with_settings(const Params& changes, bool is_diagnosed) {
  Case variant = case_;  // its id fixes the seed
  for (const auto& [key, value] : changes) variant.config[key] = value;
  RecordedCall recorded_call;
  try {
    variant.generator->resolve_config(variant.config, *golden_.target);
    recorded_call = RecordedCall::make_from_model(variant, *golden_.target);
  } catch (const InvalidInputError&) {
    return {variant.id, golden_.op->name, variant.config, Verdict::skipped};
  }
  CaseRun run(variant, recorded_call, launcher_, image_.get_guard_bytes(), schedule_index_);
  Result result = run.verify_outputs();
  if (is_diagnosed) run.diagnose_with_context(run.make_launch_context(), result);
  return result;
}

}  // namespace lanecheck
