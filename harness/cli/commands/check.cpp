#include "harness/run/check.h"

#include <cstdio>

#include "harness/capture/capture_format.h"
#include "harness/cli/commands/json_output.h"
#include "harness/cli/commands/replay.h"
#include "harness/report/text.h"

namespace lanecheck {
namespace {

CaseFile read_file_with_overrides(const CheckCommandOptions& options) {
  const std::vector<std::string>& arguments = options.arguments;
  const bool has_op = !arguments.empty() && !arguments.front().contains('=');
  CaseFile file = read_case_file(options.file, has_op ? arguments.front() : "");
  for (const auto& [key, value] : parse_params({arguments.begin() + (has_op ? 1 : 0), arguments.end()}))
    file.params[key] = value;
  return file;
}

RunReport make_check_report(const Result& result, const Target& target) {
  return {.backend = "file", .target = std::string(target.name), .cases = {make_case_report(result)}};
}

}  // namespace

ExitStatus run_check_command(const CheckCommandOptions& options) {
  const Target* target = options.target.empty() ? nullptr : &find_target(options.target);
  const CaseFile file = attribute_errors(options.file, [&] { return read_file_with_overrides(options); });
  if (is_capture(file)) return check_capture(options, file);
  require(options.replay.launch_number == 0, "--launch applies only to a capture");
  Result result{};
  try {
    const RecordedCall recorded_call = RecordedCall::make_from_file(file, target);
    target = recorded_call.target;
    CheckOptions check_options = make_check_options(file, recorded_call);
    if (!options.recipe.empty()) check_options.recipe = options.recipe;
    for (const std::string& names : options.omitted) check_options.omitted.merge(parse_omitted(names));
    check_options.diagnosis_seconds = options.diagnosis_seconds;
    check_options.on_verdict = [&](const Result& undiagnosed) {
      fmt::print("{}", format_verdict_line(undiagnosed));
      std::fflush(stdout);
      if (undiagnosed.has_failed())
        write_preliminary_report(options, make_check_report(undiagnosed, *target));
    };
    result = check_recorded_call(recorded_call, options.file, check_options);
  } catch (const InvalidInputError& error) {
    throw_invalid_input("{}: {}", options.file, error.what());
  }

  fmt::print("{}", format_details(result));
  if (!result.evidence.empty()) fmt::print("  evidence on {}: {}\n", target->name, result.evidence);
  const RunReport report = make_check_report(result, *target);
  write_run_report(options, report);
  return get_exit_status(report.cases);
}

}  // namespace lanecheck
