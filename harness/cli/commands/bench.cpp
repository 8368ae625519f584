#include <omp.h>

#include <algorithm>

#include "harness/cli/commands/json_output.h"
#include "harness/cli/commands/worker_selection.h"
#include "harness/report/progress.h"
#include "harness/report/text.h"
#include "harness/run/case_run.h"
#include "harness/run/stopwatch.h"

namespace lanecheck {
namespace {

struct BenchmarkResult {
  std::optional<Result> verification;  // absent for a model
  std::optional<KernelTiming> timing;  // absent unless the verification passed
};

KernelTiming time_model(const Case& test_case, const ValidatedCall& validated_call) {
  constexpr size_t kMinRunCount = 5;
  constexpr double kMinTotalSeconds = 0.2;
  std::vector<double> seconds;
  const Stopwatch total_stopwatch;
  while (seconds.size() < kMinRunCount || total_stopwatch.get_elapsed_seconds() < kMinTotalSeconds) {
    const Stopwatch stopwatch;
    validated_call.run_model(test_case.get_recipe());
    seconds.push_back(stopwatch.get_elapsed_seconds());
  }
  std::ranges::sort(seconds);
  return {seconds[seconds.size() / 2]};
}

// Times the kernel only if it passes verification, and so does the kernel of `baseline` unless that is null.
// Sets `result` to the first verification that does not pass.
std::optional<KernelTiming> verify_and_time(const Case& test_case, const RecordedCall& golden, Worker& worker,
                                            Worker* baseline, Result& result) {
  CaseRun run(test_case, golden, worker, kDefaultGuardBytes);
  result = run.verify_outputs();
  if (!result.has_passed()) return std::nullopt;
  const Traffic traffic = golden.validated_call->get_traffic();
  TimeRequest request{run.get_image().get_spec(), traffic.read_bytes, traffic.written};
  if (baseline != nullptr) {
    const std::string& plugin = baseline->get_options().plugin;
    CaseRun baseline_run(test_case, golden, *baseline, kDefaultGuardBytes);
    if (Result baseline_result = baseline_run.verify_outputs(); !baseline_result.has_passed()) {
      result = std::move(baseline_result);
      result.reason = fmt::format("in {}{}{}", plugin, result.reason.empty() ? "" : ": ", result.reason);
      return std::nullopt;
    }
    request.baseline = {plugin, baseline_run.get_image().get_spec()};
  }
  run.reset_memory();
  return worker.time_call(request);
}

BenchmarkResult benchmark_kernel(const Case& test_case, const RecordedCall& golden, Worker& worker,
                                 Worker* baseline) {
  Result result = make_initial_result(test_case);
  std::optional<KernelTiming> timing;
  if (test_case.has_sparse_inputs()) {
    result.verdict = Verdict::skipped;
    result.reason = "a huge pool cannot be rotated through memory";
  } else {
    try {
      timing = verify_and_time(test_case, golden, worker, baseline, result);
    } catch (const KernelFailure& failure) {
      result.verdict = Verdict::error;
      result.reason = failure.what();
    }
  }
  clear_diagnosis(result);
  return {std::move(result), timing};
}

std::string format_timing_row(const std::string& case_id, const KernelTiming& timing, int64_t traffic_bytes) {
  const std::string copy_fraction =
      timing.copy_seconds ? fmt::format("{:.0f}%", 100 * *timing.copy_seconds / timing.seconds) : "-";
  std::string row = fmt::format("{:>11.2f}{:>9.1f}{:>10}", timing.seconds * 1e6,
                                static_cast<double>(traffic_bytes) / timing.seconds / 1e9, copy_fraction);
  if (const std::optional<BaselineTiming>& baseline = timing.baseline) {
    row += fmt::format("{:>12.2f}{:>8.3f} ({:.3f}-{:.3f})", baseline->seconds * 1e6, baseline->median_ratio,
                       baseline->min_ratio, baseline->max_ratio);
  }
  return fmt::format("{}  {}\n", row, case_id);
}

nlohmann::json convert_benchmark_to_json(const Case& test_case, const BenchmarkResult& benchmark,
                                         int64_t traffic_bytes) {
  nlohmann::json entry = benchmark.verification ? convert_to_json(CaseReport{*benchmark.verification})
                                                : convert_to_json(test_case);
  entry["bytes"] = traffic_bytes;
  if (benchmark.verification) entry["failed"] = benchmark.verification->has_failed();
  if (!benchmark.timing) return entry;
  entry["seconds"] = benchmark.timing->seconds;
  if (benchmark.timing->copy_seconds) entry["plain_seconds"] = *benchmark.timing->copy_seconds;
  if (const std::optional<BaselineTiming>& baseline = benchmark.timing->baseline) {
    entry["against"] = {{"seconds", baseline->seconds},
                        {"ratio", baseline->median_ratio},
                        {"least_ratio", baseline->min_ratio},
                        {"greatest_ratio", baseline->max_ratio}};
  }
  return entry;
}

// Null if the models are timed.
std::unique_ptr<Worker> start_gpu_worker(const BenchOptions& options) {
  if (options.kernels.backend == "cpu") {
    require(options.kernels.plugin.empty(),
            "--backend cpu times the models, so it cannot be used with --plugin");
    require(options.baseline_plugin.empty(),
            "--against compares kernels, so it cannot be used with --backend cpu");
    return nullptr;
  }
  std::unique_ptr<Worker> worker = start_worker(options, options.kernels, /*is_traced=*/false);
  if (!worker->get_device().is_emulated()) return worker;
  require(options.kernels.plugin.empty(),
          "the emulator's times say nothing about a kernel; bench needs a plugin built for a GPU");
  return nullptr;
}

// The baseline is verified in a separate worker, so that a crash is attributed to the right build.
std::unique_ptr<Worker> start_baseline_worker(const BenchOptions& options, const Worker* worker) {
  if (options.baseline_plugin.empty()) return nullptr;
  if (worker == nullptr) throw EnvironmentError("--against needs a GPU, and none was found");
  WorkerOptions worker_options = worker->get_options();
  worker_options.backend = worker->get_device().backend;
  worker_options.plugin = options.baseline_plugin;
  return std::make_unique<Worker>(worker_options);
}

}  // namespace

ExitStatus run_bench_command(const BenchOptions& options) {
  const std::unique_ptr<Worker> worker = start_gpu_worker(options);
  const std::unique_ptr<Worker> baseline = start_baseline_worker(options, worker.get());
  const DeviceInfo device =
      worker != nullptr ? worker->get_device() : DeviceInfo{"cpu", "cpu", options.target};
  const Target& target = select_target(device.target);
  const std::vector<Case> cases = select_cases(options.installation, options.cases, target);
  const GoldenStore store = open_golden_store(options.kernels.golden_directory);
  fmt::print("timing {}\n", worker != nullptr
                                ? format_device(device)
                                : fmt::format("the models on {} CPU threads", omp_get_max_threads()));
  fmt::print("{:>11}{:>9}{:>10}{}  case\n", "us", "GB/s", "of plain",
             baseline != nullptr ? fmt::format("{:>12}{:>8} {:<13}", "against us", "ratio", "(range)") : "");

  nlohmann::json entries = nlohmann::json::array();
  std::vector<CaseReport> verifications;
  Progress progress("bench", cases.size());
  for (const Case& test_case : cases) {
    const Golden golden = store.load_golden(test_case, target);
    const ValidatedCall& validated_call = *golden.recorded_call.validated_call;
    const BenchmarkResult benchmark =
        worker != nullptr ? benchmark_kernel(test_case, golden.recorded_call, *worker, baseline.get())
                          : BenchmarkResult{std::nullopt, time_model(test_case, validated_call)};
    const Traffic traffic = validated_call.get_traffic();
    const int64_t traffic_bytes = traffic.read_bytes + traffic.written;
    progress.advance_step(benchmark.timing ? format_timing_row(test_case.id, *benchmark.timing, traffic_bytes)
                                           : format_result(*benchmark.verification));
    entries.push_back(convert_benchmark_to_json(test_case, benchmark, traffic_bytes));
    if (benchmark.verification) verifications.push_back({*benchmark.verification});
  }
  write_json_report(
      options,
      {{"backend", device.backend}, {"device", device.name}, {"target", target.name}, {"cases", entries}});
  return worker != nullptr ? get_exit_status(verifications) : kPassed;
}

}  // namespace lanecheck
