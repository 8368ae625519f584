#include "harness/cli/commands/verify_reproducers.h"

#include <set>
#include <tuple>

#include "harness/cli/commands/json_output.h"
#include "harness/run/reproducer.h"
#include "harness/text_format.h"

namespace lanecheck {
namespace {

std::string quote_for_shell(std::string_view text) {
  std::string quoted = "'";
  for (const char character : text) quoted += character == '\'' ? "'\\''" : std::string(1, character);
  return quoted + "'";
}

std::string format_replay_command(const VerifyOptions& options, const DeviceInfo& device,
                                  const Reproducer& reproducer) {
  std::string command = fmt::format("lanecheck verify {} --backend {} --target {}",
                                    reproducer.minimal_case.id, device.backend, device.target);
  if (reproducer.repeat_count > 1) command += fmt::format(" --repeat {}", reproducer.repeat_count);
  if (options.guard_bytes != kDefaultGuardBytes)
    command += fmt::format(" --guard-bytes {}", options.guard_bytes);
  if (!options.kernels.plugin.empty())
    command += " --plugin " + quote_for_shell(std::filesystem::absolute(options.kernels.plugin).string());
  return command;
}

// Sets report.file, and returns a line for the user.
std::string save_reproducer(const Reproducer& reproducer, const Target& target, ReproducerReport& report) {
  if (!reproducer.file) return "not saved, since a case file cannot show this failure";
  try {
    const std::filesystem::path path =
        GoldenStore(get_cache_directory() / "failures").get_path(reproducer.minimal_case, target);
    write_case_file(path, *reproducer.file);
    report.file = path;
    return "saved as " + report.file;
  } catch (const EnvironmentError& error) {
    return fmt::format("not saved: {}", error.what());
  }
}

void add_reproducer(const VerifyOptions& options, const Case& failing_case, Launcher& launcher,
                    CaseReport& report) {
  const DeviceInfo device = launcher.get_device();
  const Target& target = find_target(device.target);
  const int repeat_count = report.is_deterministic == false ? options.repeat_count : 1;
  const std::optional<Reproducer> reproducer = find_reproducer(
      failing_case, launcher,
      {target, options.guard_bytes, repeat_count, options.diagnosis_seconds > 0, options.kernels.time_limit});
  if (!reproducer) return;
  report.reproducer = {reproducer->minimal_case.id, format_replay_command(options, device, *reproducer)};
  const std::string save_status = save_reproducer(*reproducer, target, *report.reproducer);
  fmt::print("smallest case that fails as {} does:\n  {}\n  {}\n", failing_case.id,
             escape_control_characters(report.reproducer->replay_command),
             escape_control_characters(save_status));
}

}  // namespace

void add_reproducers(const VerifyOptions& options, const std::vector<Case>& cases, Launcher& launcher,
                     RunReport& report) {
  std::set<std::tuple<std::string, Verdict, std::string>> causes;
  for (size_t index = 0; index < cases.size() && std::ssize(causes) < options.max_reproducer_count; ++index) {
    CaseReport& case_report = report.cases.at(index);
    const Result& result = case_report.result;
    // A timeout is not reduced, since every candidate would take the time limit.
    if (!result.has_failed() || case_report.failure_kind.value_or(FailureKind::fault) != FailureKind::fault)
      continue;
    if (!causes.emplace(result.op, result.verdict, result.diagnosis ? result.diagnosis->kind : "").second)
      continue;
    if (causes.size() == 1) write_preliminary_report(options, report);
    try {
      add_reproducer(options, cases[index], launcher, case_report);
    } catch (const std::exception& error) {
      fmt::print("no smallest case for {}: {}\n", cases[index].id, escape_control_characters(error.what()));
    }
  }
}

}  // namespace lanecheck
