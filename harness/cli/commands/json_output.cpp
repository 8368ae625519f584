#include "harness/cli/commands/json_output.h"

#include <filesystem>

#include "golden/files/atomic_file.h"
#include "harness/json_mapping.h"
#include "harness/report/report_files.h"

namespace lanecheck {

void write_json_report(const CommonOptions& options, nlohmann::json report) {
  if (options.json_path.empty()) return;
  report["version"] = 1;
  report["written_by"] = format_report_author(options.command_name);
  write_atomically(options.json_path, serialize_json(report, 1) + "\n");
}

void write_run_report(const CommonOptions& options, const RunReport& report) {
  if (!options.json_path.empty()) write_json_report(options, convert_to_json(report));
}

void write_preliminary_report(const CommonOptions& options, const RunReport& report) {
  std::error_code ignored;
  if (!std::filesystem::is_other(options.json_path, ignored) &&
      !std::filesystem::is_symlink(options.json_path, ignored))
    write_run_report(options, report);
}

nlohmann::json convert_to_json(const Case& test_case) {
  return {{"id", test_case.id},
          {"op", test_case.generator->get_operator().name},
          {"config", convert_to_json(test_case.config)}};
}

}  // namespace lanecheck
