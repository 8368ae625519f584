#include "harness/run/verifier.h"

#include <memory>
#include <set>

#include "harness/report/text.h"
#include "harness/run/stopwatch.h"

namespace lanecheck {
namespace {

constexpr int kMinRunsPerMismatch = 3;

// The runs of one case. The result is that of the first failure, or else of the last run.
class RepeatedRuns {
 public:
  RepeatedRuns(const Case& test_case, const RecordedCall& golden, Launcher& launcher, int64_t guard_bytes,
               int repeat_count) {
    while (run_count_ < std::max(repeat_count, failure_count_ > 0 ? kMinRunsPerMismatch : 1)) {
      // The runs that only confirm a failure use its schedule.
      const int schedule = run_count_ < repeat_count ? run_count_ : first_failed_index_;
      const Verdict verdict = execute_run(
          std::make_unique<CaseRun>(test_case, golden, launcher, guard_bytes, schedule), repeat_count > 1);
      if (verdict == Verdict::error || verdict == Verdict::skipped) break;
    }
  }

  bool has_failed() const { return failure_count_ > 0; }

  void diagnose_first_failure(double max_seconds) {
    first_failed_run_->diagnose_result(result_, is_deterministic(), max_seconds);
  }

  CaseReport make_report() const {
    Result result = result_;
    if (!is_deterministic()) {
      result.reason = fmt::format(
          "{}the result changes between repeats: {} runs gave {} different results, and {} failed",
          result.verdict == Verdict::error ? result.reason + "\n" : "", run_count_, outcomes_.size(),
          failure_count_);
    }
    CaseReport report = make_case_report(std::move(result));
    if (result_.verdict == Verdict::bounded) report.output_digest = last_output_digest_;
    if (run_count_ > 1) report.is_deterministic = is_deterministic();
    if (result_.verdict == Verdict::error) report.failure_kind = first_failed_run_->get_failure_kind();
    if (first_failed_index_ > 0) report.first_failed_run = first_failed_index_ + 1;
    report.unchecked_rules = last_emulator_report_.unchecked_rules;
    if (has_failed()) report.lane_maps = make_lane_maps(last_emulator_report_);
    return report;
  }

 private:
  bool is_deterministic() const { return outcomes_.size() <= 1; }

  Verdict execute_run(std::unique_ptr<CaseRun> run, bool is_repeated) {
    const Result result = run->verify_outputs(/*log_lanes=*/has_failed());
    if (run->get_emulator_report()) last_emulator_report_ = *run->get_emulator_report();
    if (is_repeated || has_failed() || result.verdict != Verdict::exact) {
      last_output_digest_ = compute_digest({}, run->get_outputs().written);
      outcomes_.emplace(result.verdict, last_output_digest_);
    }
    if (!has_failed()) result_ = result;
    if (result.has_failed() && failure_count_++ == 0) {
      first_failed_run_ = std::move(run);
      first_failed_index_ = run_count_;
    }
    ++run_count_;
    return result.verdict;
  }

  Result result_{};
  std::unique_ptr<CaseRun> first_failed_run_;
  int first_failed_index_ = 0;
  int run_count_ = 0;
  int failure_count_ = 0;
  std::set<std::pair<Verdict, std::string>> outcomes_;
  std::string last_output_digest_;
  EmulatorReport last_emulator_report_;
};

}  // namespace

Verifier::Verifier(VerifierOptions options)
    : options_(std::move(options)),
      committed_digests_(options_.digest_directory),
      remaining_diagnosis_seconds_(options_.diagnosis_seconds) {}

CaseReport Verifier::verify_case(const Case& test_case, Launcher& launcher) {
  const Golden golden = options_.store.load_golden(test_case, options_.target);
  if (const std::optional<std::string> error = find_digest_error(test_case, golden.digest)) {
    Result result = make_initial_result(test_case);
    result.reason = *error;
    return make_case_report(std::move(result));
  }

  RepeatedRuns runs(test_case, golden.recorded_call, launcher, options_.guard_bytes, options_.repeat_count);
  if (runs.has_failed()) {
    const Stopwatch stopwatch;
    runs.diagnose_first_failure(remaining_diagnosis_seconds_);
    remaining_diagnosis_seconds_ -= stopwatch.get_elapsed_seconds();
  }
  return runs.make_report();
}

std::optional<std::string> Verifier::find_digest_error(const Case& test_case,
                                                       const std::string& digest) const {
  const std::optional<std::string> committed = committed_digests_.find_digest(
      test_case.generator->get_operator().name, test_case.get_golden_key(options_.target));
  if (committed == digest || (!committed && !options_.needs_digests)) return std::nullopt;
  return fmt::format(
      "the golden has digest {}, but {} is committed: {}", digest, committed.value_or("none"),
      committed ? "the model or its inputs have changed" : "`golden --record` adds that of a new case");
}

}  // namespace lanecheck
