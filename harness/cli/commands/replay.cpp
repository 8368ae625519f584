#include "harness/cli/commands/replay.h"

#include <omp.h>

#include <cstdio>

#include "harness/capture/capture_format.h"
#include "harness/capture/capture_reader.h"
#include "harness/cli/commands/json_output.h"
#include "harness/program/replay_explanation.h"
#include "harness/program/replay_verdict.h"
#include "harness/report/text.h"
#include "harness/text_format.h"

namespace lanecheck {
namespace {

class CaptureCommand {
 public:
  using ReportLaunch = std::function<void(LaunchReplay&, CaseReport&)>;

  CaptureCommand(const CommonOptions& options, const ReplayOptions& replay_options, std::string path,
                 CaseFile file)
      : options_(options),
        path_(std::move(path)),
        reader_(attribute_errors(path_, [&] { return std::make_unique<CaptureReader>(std::move(file)); })),
        launch_options_{.timeout_seconds = replay_options.time_limit},
        launch_numbers_{1, reader_->get_launch_count() + 1} {
    const Target& target = reader_->get_target();
    require(options.target.empty() || &find_target(options.target) == &target,
            "{} was captured on {}, not {}", path_, target.name, options.target);
    const int64_t number = replay_options.launch_number;
    require(number < launch_numbers_.end, "--launch is {}, but {} has launches 1 to {}", number, path_,
            reader_->get_launch_count());
    if (number != 0) launch_numbers_ = {number, number + 1};
  }

  const emulator::ptx::LaunchOptions& get_launch_options() const { return launch_options_; }

  // Keeps the first launch if none has the tensor, so that the error lists its tensors.
  void select_last_launch_with(const std::string& tensor) {
    int64_t number = launch_numbers_.end - 1;
    while (number > launch_numbers_.begin &&
           !std::ranges::contains(reader_->read_launch(number - 1).tensors, tensor, &CapturedTensor::name))
      --number;
    launch_numbers_ = {number, number + 1};
  }

  // `add_details` follows each launch's verdict.
  ExitStatus replay_launches(bool log_lanes, const ReportLaunch& add_details) const {
    RunReport report{.backend = "capture", .target = std::string(reader_->get_target().name)};
    for (int64_t number = launch_numbers_.begin; number < launch_numbers_.end; ++number) {
      const std::string id = fmt::format("{} launch {}", path_, number);
      report.cases.push_back(
          attribute_errors(id, [&] { return replay_launch(number, id, log_lanes, add_details); }));
      std::fflush(stdout);
    }
    if (report.cases.size() > 1) fmt::print("{}", format_summary(report));
    write_run_report(options_, report);
    return get_exit_status(report.cases);
  }

 private:
  CaseReport replay_launch(int64_t number, const std::string& id, bool log_lanes,
                           const ReportLaunch& add_details) const {
    const CapturedLaunch launch = reader_->read_launch(number - 1);
    LaunchReplay replay(launch, reader_->get_target(), omp_get_max_threads());
    replay.run_launch({.log_lanes = log_lanes}, launch_options_);
    Result result = compute_replay_verdict(replay);
    result.id = id;
    CaseReport report = make_case_report(std::move(result));
    const EmulatorReport emulator_report = get_emulator_report(replay);
    report.findings = emulator_report.findings;
    report.lane_maps = make_lane_maps(emulator_report);
    if (add_details) add_details(replay, report);

    std::string details;
    for (const LaneMap& map : report.lane_maps) details += format_lane_map(map);
    if (report.explanation) details += format_explanation(*report.explanation);
    fmt::print("{}{}", report.text, escape_control_characters(details, "\n"));
    return report;
  }

  const CommonOptions& options_;
  std::string path_;
  std::unique_ptr<CaptureReader> reader_;
  emulator::ptx::LaunchOptions launch_options_;
  Range launch_numbers_;  // From 1.
};

void require_only_capture(bool has_other_settings, const std::string& path) {
  require(!has_other_settings, "{} is a capture, which takes no parameters, recipe, plugin or case selection",
          path);
}

}  // namespace

std::optional<CaseFile> read_capture_argument(const std::string& argument) {
  const auto get_op_name = [](const CaseGenerator* generator) { return generator->get_operator().name; };
  std::error_code error;
  if (std::ranges::contains(get_all_generators(), argument, get_op_name) ||
      !std::filesystem::exists(argument, error))
    return std::nullopt;
  CaseFile file = attribute_errors(argument, [&] { return read_case_file(argument); });
  return is_capture(file) ? std::optional(std::move(file)) : std::nullopt;
}

ExitStatus check_capture(const CheckCommandOptions& options, CaseFile file) {
  require_only_capture(!options.arguments.empty() || !options.recipe.empty() || !options.omitted.empty(),
                       options.file);
  return CaptureCommand(options, options.replay, options.file, std::move(file))
      .replay_launches(/*log_lanes=*/false, {});
}

ExitStatus show_capture_lanes(const LanesOptions& options, CaseFile file) {
  const CaseSelection& cases = options.cases;
  const std::string& path = cases.arguments.front();
  require_only_capture(cases.arguments.size() > 1 || !options.kernels.plugin.empty() ||
                           !cases.globs.empty() || !cases.excluded_globs.empty() ||
                           !(cases.matrix + cases.model + cases.op + cases.shard).empty(),
                       path);
  return CaptureCommand(options, {options.launch_number, options.kernels.time_limit}, path, std::move(file))
      .replay_launches(/*log_lanes=*/true, {});
}

ExitStatus explain_capture(const ExplainOptions& options, CaseFile file) {
  const std::string& path = options.arguments.front();
  require_only_capture(options.arguments.size() > 1 || !options.kernels.plugin.empty(), path);
  const NamedElement element = parse_element(options.element);
  CaptureCommand command(options, {options.launch_number, options.kernels.time_limit}, path, std::move(file));
  command.select_last_launch_with(element.tensor);
  return command.replay_launches(/*log_lanes=*/false, [&](LaunchReplay& replay, CaseReport& report) {
    report.explanation = explain_captured_element(element, replay, command.get_launch_options());
  });
}

}  // namespace lanecheck
