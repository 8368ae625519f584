#include <omp.h>

#include <algorithm>
#include <optional>

#include "harness/cli/commands/json_output.h"
#include "harness/cli/commands/verify_reproducers.h"
#include "harness/cli/commands/worker_selection.h"
#include "harness/report/progress.h"
#include "harness/report/text.h"
#include "harness/run/build_digest.h"
#include "harness/run/journal.h"
#include "harness/run/schedule.h"
#include "harness/run/worker_pool.h"
#include "harness/text_format.h"

namespace lanecheck {
namespace {

bool is_traced_run(const VerifyOptions& options) {
  const bool is_small = options.cases.matrix.empty() || options.cases.matrix == "smoke";
  const bool is_compiled = options.kernels.backend == "ptx" || options.kernels.backend == "amdgcn";
  return options.force_traced || ((is_small || is_compiled) && !options.force_untraced);
}

// Without cases. It identifies the run.
RunReport make_report_header(const VerifyOptions& options, const DeviceInfo& device,
                             const SelectedShard& shard) {
  const std::string settings = fmt::format("{} {} {} {}", options.repeat_count, options.guard_bytes,
                                           options.force_traced, options.force_untraced);
  return {
      .backend = device.backend,
      .target = device.target,
      .device = device.name,
      .build_digest = compute_build_digest(options.installation, device, options.kernels.plugin, settings),
      .selection = shard.summary,
      .shard = shard.id};
}

void start_pool_workers(WorkerPool& pool, int64_t case_count) {
  pool.start_workers(static_cast<int>(std::min<int64_t>(omp_get_max_threads(), case_count)));
  const int gpu_count = pool.get_gpu_count();
  fmt::print("backend {}{}\n", format_device(pool.get_device()),
             gpu_count > 1 ? fmt::format(", {} GPUs", gpu_count) : "");
  for (const auto& [ordinal, error] : pool.get_start_errors()) {
    fmt::print("a worker did not start on device {}, so the run continues without it: {}\n", ordinal,
               escape_control_characters(error));
  }
}

// Null if the cache directory is not writable, since the verdicts do not depend on the journal.
std::unique_ptr<Journal> open_journal(const VerifyOptions& options, const RunReport& header) {
  try {
    const std::string name = compute_text_digest(serialize_run_report(header)) + ".jsonl";
    auto journal = std::make_unique<Journal>(get_cache_directory() / "runs" / name, options.resume,
                                             options.kernels.time_limit);
    if (options.resume) fmt::print("resuming after {} finished cases\n", journal->get_loaded_count());
    return journal;
  } catch (const EnvironmentError& error) {
    fmt::print("this run cannot be resumed: {}\n", escape_control_characters(error.what()));
    return nullptr;
  }
}

// `journal` may be null.
std::vector<CaseReport> verify_cases(const VerifyOptions& options, const std::vector<Case>& cases,
                                     Verifier& verifier, WorkerPool& pool, Journal* journal) {
  const auto load_or_verify = [&](const Case& test_case, Worker& worker) {
    if (const CaseReport* loaded = journal != nullptr ? journal->find_reusable_report(test_case.id) : nullptr)
      return *loaded;
    CaseReport report = verifier.verify_case(test_case, worker);
    if (report.failure_kind == FailureKind::timeout) report.time_limit = options.kernels.time_limit;
    if (journal != nullptr) journal->append_report(report);
    return report;
  };

  std::vector<CaseReport> reports(cases.size());
  Progress progress("verify", cases.size());
  for_each_case(cases, pool.get_worker_count(), [&](size_t index, int thread) {
    CaseReport& report = reports[index] = load_or_verify(cases[index], pool.get_worker(thread));
    const bool is_printed =
        report.result.has_failed() || cases.size() == 1 || report.is_deterministic == false;
    progress.advance_step(is_printed ? report.text : "");
    if (!report.result.has_failed()) report.text.clear();
  });
  return reports;
}

void merge_unchecked_rules(RunReport& report) {
  std::set<std::string>& rules = report.unchecked_rules.emplace();
  for (CaseReport& case_report : report.cases)
    rules.insert_range(std::exchange(case_report.unchecked_rules, {}));
}

}  // namespace

ExitStatus run_verify_command(const VerifyOptions& options) {
  WorkerPool pool(start_worker(options, options.kernels, is_traced_run(options)));
  const DeviceInfo& device = pool.get_device();
  const Target& target = find_target(device.target);
  Verifier verifier({.store = open_golden_store(options.kernels.golden_directory),
                     .digest_directory = options.installation.get_digest_directory(),
                     .needs_digests = has_committed_digests(options.cases, target),
                     .target = target,
                     .guard_bytes = options.guard_bytes,
                     .repeat_count = options.repeat_count,
                     .diagnosis_seconds = options.diagnosis_seconds});
  const SelectedShard shard = select_shard(options.installation, options.cases, target, device.is_emulated());
  RunReport report = make_report_header(options, device, shard);
  start_pool_workers(pool, std::ssize(shard.cases));
  const std::unique_ptr<Journal> journal = open_journal(options, report);

  report.cases = verify_cases(options, shard.cases, verifier, pool, journal.get());
  merge_unchecked_rules(report);
  add_reproducers(options, shard.cases, pool.get_worker(0), report);

  fmt::print("{}", format_summary(report));
  write_run_report(options, report);
  if (journal != nullptr) journal->remove_file();
  // The selection is not empty, so other shards have its cases, and `report` requires every shard.
  if (shard.cases.empty()) {
    fmt::print("every case of this shard is left to a GPU\n");
    return kPassed;
  }
  return get_exit_status(report.cases);
}

}  // namespace lanecheck
