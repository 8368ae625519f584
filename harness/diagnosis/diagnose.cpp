#include "harness/diagnosis/diagnose.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>

#include "harness/diagnosis/clusters.h"
#include "harness/diagnosis/hypotheses/hypotheses.h"
#include "reference/parallel.h"

namespace lanecheck {
namespace {

using namespace diagnosis;

// Every operator has these settings.
const std::vector<Ablation> kCommonAblations{
    {"strides", "", "dense", "stride-assumed-dense",
     "a stride is probably computed from the shape, not read from its tensor"},
    {"launch", "", "once", "stale-on-replay", "state from the previous call is probably reused"},
};

// Returns a diagnosis if exactly one ablation makes the case pass.
std::optional<Diagnosis> diagnose_by_ablation(const OperatorDiagnoser& diagnoser,
                                              const LaunchContext& launch) {
  std::vector<Diagnosis> candidates;
  for (const std::vector<Ablation>* ablations : {&kCommonAblations, &diagnoser.ablations}) {
    for (const Ablation& ablation : *ablations) {
      const bool is_applicable =
          ablation.failing_value == Value("") || launch.config.at(ablation.key) == ablation.failing_value;
      if (!is_applicable || launch.passes_with(ablation.key, ablation.passing_value) != true) continue;
      candidates.push_back({ablation.kind, Confidence::likely,
                            fmt::format("{}\nthe same case passes with {}={}", ablation.text, ablation.key,
                                        to_string(ablation.passing_value))});
    }
  }
  return candidates.size() == 1 ? std::optional(candidates.front()) : std::nullopt;
}

// Special values can hide a fault that ordinary values reveal.
std::optional<Diagnosis> diagnose_with_debug_settings(const OperatorDiagnoser& diagnoser,
                                                      const LaunchContext& launch) {
  std::vector<std::string> changes;
  for (const auto& [key, value] : diagnoser.debug_settings) {
    if (launch.config.at(key) != value) changes.push_back(fmt::format("{}={}", key, to_string(value)));
  }
  if (changes.empty() || !launch.rerun_case) return std::nullopt;
  std::optional<Diagnosis> found =
      launch.rerun_case(diagnoser.debug_settings, /*needs_diagnosis=*/true).diagnosis;
  if (!found || found->confidence != Confidence::confirmed) return std::nullopt;
  found->confidence = Confidence::likely;
  found->text = fmt::format("in a rerun with {}: {}", fmt::join(changes, " "), found->text);
  return found;
}

// Faults that give equal outputs on these inputs usually differ on ordinary ones.
Diagnosis resolve_tie(const MismatchContext& context, const Diagnosis& diagnosis) {
  if (diagnosis.confidence != Confidence::tied || context.launch == nullptr) return diagnosis;
  std::optional<Diagnosis> rerun = diagnose_with_debug_settings(context.diagnoser, *context.launch);
  if (!rerun || (rerun->kind != diagnosis.kind &&
                 !std::ranges::contains(diagnosis.ties, rerun->kind, &Diagnosis::Tie::kind)))
    return diagnosis;
  rerun->confidence = Confidence::confirmed;
  return *rerun;
}

Diagnosis diagnose_from_finding(const ReportedFinding& finding) {
  if (finding.shuffle_width == 64)
    return {"wave-size-mismatch", Confidence::confirmed,
            "a shuffle is written for 64 lanes, and the wave has 32"};
  return {finding.kind, Confidence::confirmed, ""};
}

// Several kinds of fault give a wrong address, and with it a race. Any other finding is a fault in itself.
bool is_secondary_finding(const ReportedFinding& finding) {
  return finding.kind == "out-of-bounds" || finding.kind == "missing-barrier-race" ||
         finding.kind == "uninitialised-shared-read";
}

void add_findings(const LaunchContext& launch, Diagnosis& diagnosis) {
  for (size_t i = 0; i < std::min(launch.findings.size(), Difference::kMaxListedCount); ++i) {
    const ReportedFinding& finding = launch.findings[i];
    if (!diagnosis.text.empty()) diagnosis.text += "\n";
    diagnosis.text += finding.kind == diagnosis.kind ? finding.text : finding.kind + ": " + finding.text;
  }
}

Diagnosis make_unknown_diagnosis(const HypothesisTester& tester) {
  std::vector<std::string> lines;
  for (const FailingSlice& slice : tester.context.get_failing_slices()) {
    if (!slice.wrong_indices.empty()) lines.push_back(format_error_statistics(slice));
  }
  lines.insert(lines.end(), tester.get_notes().begin(), tester.get_notes().end());
  return {.text = fmt::format("{}", fmt::join(lines, "\n"))};
}

// An exception in the diagnosis does not change the verdict.
Diagnosis make_failed_diagnosis(const std::exception& error) {
  return {.text = fmt::format("the search for a cause failed: {}", error.what())};
}

// The strongest kind of evidence first.
Diagnosis find_root_cause(const MismatchContext& context) {
  HypothesisTester tester(context);
  const LaunchContext* launch = context.launch;
  if (launch != nullptr) {
    // A GPU would reject this launch, so its outputs show nothing.
    const auto rejection =
        std::ranges::find(launch->findings, "launch-limit-exceeded", &ReportedFinding::kind);
    if (rejection != launch->findings.end()) return diagnose_from_finding(*rejection);
  }
  if (!context.get_failing_slices().empty()) {
    context.diagnoser.test_hypotheses(tester);
    test_rounding(tester);
    test_conversions(tester);
    if (launch != nullptr) test_launch(tester);
    test_misread_inputs(tester);
  }
  if (const auto named = tester.get_conclusion(); named && !tester.accepts_rank(Rank::fitted))
    return resolve_tie(context, *named);

  if (launch != nullptr && !launch->findings.empty()) {
    const auto fault = std::ranges::find_if_not(launch->findings, is_secondary_finding);
    if (fault != launch->findings.end()) return diagnose_from_finding(*fault);
    const ReportedFinding& first = launch->findings.front();
    if (const auto ablation_diagnosis = diagnose_by_ablation(context.diagnoser, *launch))
      return *ablation_diagnosis;
    return first.kind == "out-of-bounds" ? tester.get_likely_cause().value_or(diagnose_from_finding(first))
                                         : diagnose_from_finding(first);
  }

  test_unwritten(tester);
  test_general_forms(tester);
  test_moved_values(tester);
  if (const auto general = tester.get_conclusion()) return resolve_tie(context, *general);

  if (launch != nullptr) {
    if (!launch->is_deterministic)
      return {"missing-barrier-race", Confidence::likely,
              "a second launch on the same inputs gives different bits"};
    if (const auto ablation_diagnosis = diagnose_by_ablation(context.diagnoser, *launch))
      return *ablation_diagnosis;
    if (const auto debug_diagnosis = diagnose_with_debug_settings(context.diagnoser, *launch))
      return *debug_diagnosis;
  }
  return tester.get_likely_cause().value_or(make_unknown_diagnosis(tester));
}

// Whether CUDA or HIP rejected a grid, block or shared-memory size. The plugin interface and Python's
// exceptions carry only the vendor's message, with no error code.
bool is_launch_rejection(const std::string& vendor_message) {
  return std::ranges::any_of(
      std::array{"invalid configuration", "too many resources", "launch failed: invalid argument"},
      [&](const char* phrase) { return vendor_message.contains(phrase); });
}

void set_error_locations(const MismatchContext& context, Result& result) {
  std::map<std::string, std::vector<std::string>> locations;
  for (const FailingSlice& slice : context.get_failing_slices()) {
    if (!slice.wrong_indices.empty()) locations[slice.output].push_back(format_error_location(slice));
  }
  // Unexpected writes come last.
  for (size_t i = 0; i + context.outputs.unexpected_writes.size() < result.differences.size(); ++i) {
    Difference& difference = result.differences[i];
    difference.location = fmt::format("{}", fmt::join(locations[difference.tensor], "; "));
  }
}

}  // namespace

void diagnose_mismatch(const PassCriteria& criteria, const KernelOutputs& outputs,
                       const LaunchContext* launch, Result& result) {
  if (result.verdict != Verdict::mismatch) return;
  const bool has_findings = launch != nullptr && !launch->findings.empty();
  if (!has_findings && (result.differences.empty() || result.diagnosis->kind == "wrong-kernel")) return;

  try {
    const MismatchContext context(criteria, outputs, launch, get_diagnoser(criteria.op.name));
    set_error_locations(context, result);
    result.diagnosis = find_root_cause(context);
  } catch (const CancelledError&) {
    throw;
  } catch (const std::exception& error) {
    result.diagnosis = make_failed_diagnosis(error);
  }
  if (has_findings) add_findings(*launch, *result.diagnosis);
}

void diagnose_failure(const Operator& op, const LaunchContext& launch, Result& result) {
  if (is_launch_rejection(result.reason)) {
    result.diagnosis = {"launch-limit-exceeded", Confidence::likely,
                        "the device rejected the launch configuration"};
    return;
  }
  try {
    result.diagnosis = diagnose_by_ablation(get_diagnoser(op.name), launch);
  } catch (const CancelledError&) {
    throw;
  } catch (const std::exception& error) {
    result.diagnosis = make_failed_diagnosis(error);
  }
}

void run_timed_diagnosis(double seconds, Result& result, const std::function<void()>& find_cause) {
  using std::chrono::steady_clock;
  const auto deadline = steady_clock::now() + std::chrono::duration<double>(seconds);
  try {
    const CancellationScope scope([deadline] { return steady_clock::now() >= deadline; });
    throw_if_cancelled();
    find_cause();
  } catch (const CancelledError&) {
    throw_if_cancelled();  // An enclosing scope, such as that of Ctrl-C, cancels more than the diagnosis.
    if (result.diagnosis && !result.diagnosis->has_cause())
      result.diagnosis->text = "diagnosis stopped at its time limit; increase --diagnosis-time";
  }
}

}  // namespace lanecheck
