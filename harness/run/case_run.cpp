#include "harness/run/case_run.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "harness/run/vacuous_pass.h"

namespace lanecheck {
namespace {

LaunchPlan make_launch_plan(const Case& test_case, const ValidatedCall& validated_call) {
  LaunchPlan plan = test_case.generator->plan_launch(test_case.config, validated_call);
  for (const char* key : {"recipe", "kernel"}) plan.launch_options.try_emplace(key, test_case.config.at(key));
  if (!validated_call.get_forms().empty())
    plan.launch_options["forms"] = fmt::format("{}", fmt::join(validated_call.get_forms(), ","));
  return plan;
}

}  // namespace

Result make_initial_result(const Case& test_case) {
  return {test_case.id, test_case.generator->get_operator().name, test_case.config};
}

void clear_diagnosis(Result& result) {
  if (!result.diagnosis) return;
  const Diagnosis observed = *std::exchange(result.diagnosis, std::nullopt);
  const auto add_line = [&](const std::string& line) {
    result.reason += (result.reason.empty() ? "" : "\n") + line;
  };
  if (observed.has_cause()) add_line(observed.kind + ": " + observed.text);
  add_line("`lanecheck verify` looks for the cause");
}

CaseRun::CaseRun(const Case& test_case, const RecordedCall& golden, Launcher& launcher, int64_t guard_bytes,
                 int schedule_index)
    : case_(test_case),
      golden_(golden),
      launcher_(launcher),
      schedule_index_(schedule_index),
      image_(golden.op->name, golden.call, *golden.validated_call,
             make_launch_plan(test_case, *golden.validated_call), guard_bytes) {}

CaseRun::~CaseRun() {
  // Small cases reuse the pages, which saves faulting them in again.
  constexpr int64_t kMaxRetainedBytes = 64 << 20;
  if (image_.get_spec().get_byte_count() > kMaxRetainedBytes) launcher_.get_memory().discard_all_pages();
}

Result CaseRun::verify_outputs(bool log_lanes) {
  Result result = make_initial_result(case_);
  try {
    run_and_compare(result, log_lanes);
  } catch (const UnsupportedCaseError& unsupported) {
    result.verdict = Verdict::skipped;
    result.reason = unsupported.what();
  } catch (const KernelFailure& failure) {
    result.reason = failure.what();
    failure_kind_ = failure.kind;
  } catch (const InvalidInputError& error) {
    result.reason = fmt::format("the plugin's declaration is wrong: {}", error.what());
  }
  return result;
}

// Only for the built-in kernels on generated inputs.
std::optional<ExpectedDispatch> CaseRun::predict_dispatch() const {
  if (!launcher_.has_builtin_kernels() || !case_.is_generated) return std::nullopt;
  // The choice of kernel depends on this device's limit, which may differ from its architecture's.
  Target device = *golden_.target;
  device.shared_memory_bytes = launcher_.get_device().shared_memory_bytes;
  return case_.generator->predict_dispatch(case_.config, device, launcher_.get_device().get_plugin_backend());
}

void CaseRun::run_and_compare(Result& result, bool log_lanes) {
  if (const auto& forms = golden_.validated_call->get_forms();
      !forms.empty() && launcher_.has_builtin_kernels())
    throw UnsupportedCaseError("the built-in kernels do not implement the form " + *forms.begin());
  const std::optional<ExpectedDispatch> expected_dispatch = predict_dispatch();
  if (expected_dispatch && !expected_dispatch->skip_reason.empty())
    throw UnsupportedCaseError(expected_dispatch->skip_reason);
  const PlanReply plan = launcher_.plan_call(image_.get_spec());
  result.reason = plan.message;
  if (!plan.is_supported) {
    if (expected_dispatch)
      throw KernelFailure(
          fmt::format("{} was expected to run, but: {}", expected_dispatch->kernel, result.reason));
    throw UnsupportedCaseError(result.reason.empty() ? "the plugin does not support the case"
                                                     : result.reason);
  }
  image_.add_workspace(plan.workspace_bytes);
  if (image_.get_spec().get_byte_count() > launcher_.get_device().memory_bytes) {
    throw UnsupportedCaseError(fmt::format("needs {} MiB, and the device has {} free",
                                           image_.get_spec().get_byte_count() >> 20,
                                           launcher_.get_device().memory_bytes >> 20));
  }

  recipe_ = plan.recipe.empty() ? nullptr : &golden_.op->find_recipe(plan.recipe);
  const bool overrides_recipe = recipe_ != nullptr && recipe_ != &case_.get_recipe() &&
                                golden_.validated_call->check_recipe_support(*recipe_).has_value();
  expected_ = overrides_recipe ? golden_.validated_call->run_model(*recipe_) : golden_.written;

  RunReply reply = launch_kernel(log_lanes);
  result.kernel = reply.kernel;
  emulator_report_ = std::move(reply.emulator_report);
  outputs_ = image_.collect_outputs(map_memory());
  for (const auto& [buffer, offset] : reply.unmirrored_writes)
    outputs_.add_unexpected_write(image_.describe_unexpected_write(buffer, offset, 1));
  compute_verdict(get_pass_criteria(), outputs_, result);
  if (emulator_report_ && !emulator_report_->instruction_evidence.empty())
    result.evidence += (result.evidence.empty() ? "" : ", ") + emulator_report_->instruction_evidence;
  apply_launch_rules(expected_dispatch, result);
  if (result.verdict == Verdict::bounded && launcher_.supports_shadows()) check_unrounded_run(result);
  if (result.has_passed() && is_vacuous_pass())
    throw UnsupportedCaseError("a kernel that does nothing would pass: the call changes no element");
}

// Outputs are poisoned before the launch, except those that overwrite an input that the kernel must read.
bool CaseRun::is_vacuous_pass() const {
  const ValidatedCall& validated_call = *golden_.validated_call;
  const std::map<std::string, std::string> aliases = make_launch_plan(case_, validated_call).aliases;
  const auto has_poison = [&](const Output& output) {
    return output.written.size() > 0 && output.kind != Output::Kind::in_place &&
           !aliases.contains(output.name);
  };
  if (std::ranges::any_of(validated_call.get_outputs(), has_poison)) return false;
  return std::ranges::all_of(get_initial_values(validated_call, aliases), [&](const auto& initial) {
    return would_pass_unwritten(get_pass_criteria(), outputs_.written, initial.first, initial.second);
  });
}

RunReply CaseRun::launch_kernel(bool log_lanes) {
  const std::string& mode = case_.config.get_string("launch");
  std::byte* memory = map_memory();
  if (mode != "once") {
    const Call priming_call = case_.make_call(/*is_priming=*/true);
    image_.mirror_inputs(priming_call.inputs);
    image_.write_inputs(memory, priming_call.inputs);
    send_run_request({.mode = mode == "graph" ? LaunchMode::capture : LaunchMode::direct,
                      .keep_buffers = true,
                      .log_lanes = log_lanes});
  }
  image_.write_inputs(memory, golden_.call.inputs);
  image_.poison_outputs(memory, expected_);
  return send_run_request(
      {.mode = mode == "graph" ? LaunchMode::replay : LaunchMode::direct, .log_lanes = log_lanes});
}

// A finding is a mismatch even with correct outputs, since it may corrupt them on another GPU. So is the
// dispatch of an unexpected kernel.
void CaseRun::apply_launch_rules(const std::optional<ExpectedDispatch>& expected_dispatch,
                                 Result& result) const {
  if (emulator_report_ && !emulator_report_->findings.empty()) {
    const std::vector<ReportedFinding>& findings = emulator_report_->findings;
    std::vector<std::string> texts;
    texts.reserve(findings.size());
    for (const ReportedFinding& finding : findings) texts.push_back(finding.text);
    texts.resize(std::min(texts.size(), Difference::kMaxListedCount));
    result.verdict = Verdict::mismatch;
    result.diagnosis = {findings.front().kind, Confidence::confirmed,
                        fmt::format("{}", fmt::join(texts, "\n"))};
  } else if (expected_dispatch && (result.kernel != expected_dispatch->kernel || recipe_ == nullptr ||
                                   recipe_->name != expected_dispatch->recipe)) {
    result.verdict = Verdict::mismatch;
    result.diagnosis = {"wrong-kernel", Confidence::confirmed,
                        fmt::format("{} ran with {}, where {} was expected with recipe {}", result.kernel,
                                    recipe_ == nullptr ? "no recipe" : "recipe " + recipe_->name,
                                    expected_dispatch->kernel, expected_dispatch->recipe)};
  }
}

std::byte* CaseRun::reset_memory() {
  std::byte* memory = map_memory();
  image_.write_inputs(memory, golden_.call.inputs);
  return memory;
}

RunReply CaseRun::send_run_request(RunSettings settings) {
  settings.schedule_seed = case_.get_seed() + schedule_index_;
  return launcher_.run_call({image_.get_spec(), std::move(settings)});
}

}  // namespace lanecheck
