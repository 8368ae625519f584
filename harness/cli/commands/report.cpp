#include "golden/files/atomic_file.h"
#include "harness/cli/commands/json_output.h"
#include "harness/report/markup.h"
#include "harness/report/merge.h"
#include "harness/report/text.h"
#include "harness/text_format.h"

namespace lanecheck {

ExitStatus run_report_command(const ReportOptions& options) {
  const RunReport report = merge_reports(options.input_paths);
  for (const CaseReport& case_report : report.cases) {
    if (case_report.result.has_failed())
      fmt::print("{}", escape_control_characters(case_report.text, "\n\t"));
  }
  fmt::print("{}", format_summary(report));
  write_run_report(options, report);
  if (!options.html_path.empty()) write_atomically(options.html_path, format_html_report(report));
  if (!options.junit_path.empty()) write_atomically(options.junit_path, format_junit_report(report));
  return get_exit_status(report.cases);
}

}  // namespace lanecheck
