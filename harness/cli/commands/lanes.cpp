#include "harness/cli/commands/json_output.h"
#include "harness/cli/commands/replay.h"
#include "harness/cli/commands/worker_selection.h"
#include "harness/report/text.h"
#include "harness/run/case_run.h"
#include "harness/run/stopwatch.h"
#include "harness/text_format.h"

namespace lanecheck {

ExitStatus run_lanes_command(const LanesOptions& options) {
  if (!options.cases.arguments.empty()) {
    if (const auto capture = read_capture_argument(options.cases.arguments.front()))
      return show_capture_lanes(options, *capture);
  }
  require(options.launch_number == 0, "--launch applies only to a capture");
  const KernelSelection& kernels = options.kernels;
  const std::unique_ptr<Worker> worker = start_worker(options, kernels, /*is_traced=*/true);
  const Target& target = select_backend_target(options, kernels);
  const GoldenStore store = open_golden_store(kernels.golden_directory);

  std::vector<CaseReport> reports;
  double remaining_seconds = options.diagnosis_seconds;
  for (const Case& test_case : select_cases(options.installation, options.cases, target)) {
    const Golden golden = store.load_golden(test_case, target);
    CaseRun run(test_case, golden.recorded_call, *worker, kDefaultGuardBytes);
    Result result = run.verify_outputs(/*log_lanes=*/true);
    // The diagnosis may launch the kernel again, without the log.
    const std::optional<EmulatorReport> emulator_report = run.get_emulator_report();
    const Stopwatch stopwatch;
    run.diagnose_result(result, /*is_deterministic=*/true, remaining_seconds);
    remaining_seconds -= stopwatch.get_elapsed_seconds();
    CaseReport& report = reports.emplace_back(make_case_report(std::move(result)));
    if (emulator_report) {
      report.findings = emulator_report->findings;
      report.lane_maps = make_lane_maps(*emulator_report);
    }
    fmt::print("{}", report.text);
    for (const LaneMap& map : report.lane_maps)
      fmt::print("{}", escape_control_characters(format_lane_map(map), "\n"));
  }
  write_json_report(
      options, {{"backend", kernels.backend}, {"target", target.name}, {"cases", convert_to_json(reports)}});
  return get_exit_status(reports);
}

}  // namespace lanecheck
