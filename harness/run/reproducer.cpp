#include "harness/run/reproducer.h"

#include <cctype>

#include "harness/run/case_run.h"
#include "harness/run/check.h"
#include "harness/run/shrink.h"
#include "harness/run/stopwatch.h"

namespace lanecheck {
namespace {

// Equal for two failures with one cause. Digits are removed, since sizes and offsets depend on the case.
std::string get_failure_signature(const Result& result) {
  std::string signature = result.verdict == Verdict::error ? result.reason
                          : result.diagnosis->has_cause()  ? result.diagnosis->kind
                          : result.differences.empty()     ? ""
                                                           : result.differences.front().description;
  std::erase_if(signature, [](unsigned char character) { return std::isdigit(character) != 0; });
  return signature;
}

class ReproducerSearch {
 public:
  ReproducerSearch(Launcher& launcher, const ReproducerOptions& options)
      : launcher_(launcher), options_(options) {}

  // The first case that fails sets the verdict and cause that later ones must have.
  bool reproduces_failure(const Case& trial) {
    if (is_deadline_exceeded()) return false;
    RecordedCall recorded_call;
    try {
      recorded_call = RecordedCall::make_from_model(trial, options_.target);
    } catch (const InvalidInputError&) {
      return false;
    }
    for (int schedule = 0; schedule < options_.repeat_count && !is_deadline_exceeded(); ++schedule) {
      CaseRun run(trial, recorded_call, launcher_, options_.guard_bytes, schedule);
      Result result = run.verify_outputs();
      if (result.has_passed()) continue;
      if (!matches_first_failure(run, result)) return false;
      recorded_call.written = run.get_outputs().written;
      recorded_call.full_outputs = run.get_outputs().corrupted_outputs;
      latest_reproducer_ = {trial, schedule + 1, recorded_call.make_case_file(trial)};
      if (!result.recipe.empty()) latest_reproducer_->file->attributes["recipe"] = result.recipe;
      return true;
    }
    return false;
  }

  const std::optional<Reproducer>& get_latest_reproducer() const { return latest_reproducer_; }

 private:
  double get_remaining_seconds() const { return options_.max_seconds - stopwatch_.get_elapsed_seconds(); }
  bool is_deadline_exceeded() const { return get_remaining_seconds() < 0; }

  bool matches_first_failure(CaseRun& run, Result& result) {
    if (!result.has_failed() || (latest_reproducer_ && result.verdict != verdict_)) return false;
    if (options_.is_diagnosed && result.verdict == Verdict::mismatch)
      run.diagnose_result(result, /*is_deterministic=*/true, get_remaining_seconds());
    if (latest_reproducer_) return get_failure_signature(result) == signature_;
    verdict_ = result.verdict;
    signature_ = get_failure_signature(result);
    return true;
  }

  Launcher& launcher_;
  const ReproducerOptions& options_;
  Stopwatch stopwatch_;
  Verdict verdict_ = Verdict::error;
  std::string signature_;
  std::optional<Reproducer> latest_reproducer_;
};

}  // namespace

std::optional<Reproducer> find_reproducer(const Case& failing_case, Launcher& launcher,
                                          const ReproducerOptions& options) {
  ReproducerSearch search(launcher, options);
  if (!search.reproduces_failure(failing_case)) return std::nullopt;
  shrink_case(failing_case, options.target,
              [&](const Case& trial) { return search.reproduces_failure(trial); });
  Reproducer reproducer = *search.get_latest_reproducer();
  if (!has_mismatch(*reproducer.file)) reproducer.file.reset();
  return reproducer;
}

}  // namespace lanecheck
