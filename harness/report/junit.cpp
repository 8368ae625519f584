#include <fmt/format.h>

#include "harness/report/markup.h"
#include "harness/report/status.h"
#include "harness/report/text.h"

namespace lanecheck {
namespace {

std::string format_test_case(const CaseReport& report) {
  const Result& result = report.result;
  std::string xml =
      fmt::format(R"(<testcase classname="{}" name="{}">)", escape_xml(result.op), escape_xml(result.id));
  if (result.verdict == Verdict::skipped)
    xml += fmt::format("<skipped message=\"{}\"/>", escape_xml(result.reason));
  if (result.has_failed()) {
    xml += fmt::format(
        "<{0} message=\"{1}\">{2}</{0}>", result.verdict == Verdict::mismatch ? "failure" : "error",
        escape_xml(result.diagnosis ? result.diagnosis->kind : result.reason), escape_xml(report.text));
  }
  if (const std::string caveats = format_caveats(result); !caveats.empty())
    xml += fmt::format("<system-out>{}</system-out>", escape_xml(caveats));
  return xml + "</testcase>\n";
}

}  // namespace

std::string format_junit_report(const RunReport& report) {
  // A CI page shows skipped tests as a success, so a run with too many gets a test that fails.
  const std::optional<std::string> skip_error = find_skip_error(report.cases);
  const int64_t extra_count = skip_error ? 1 : 0;
  std::string xml = fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n"
      "<testsuite name=\"lanecheck {} {}\" tests=\"{}\" failures=\"{}\" errors=\"{}\" skipped=\"{}\">\n",
      escape_xml(report.backend), escape_xml(report.target), report.cases.size() + extra_count,
      count_verdict(report.cases, Verdict::mismatch),
      count_verdict(report.cases, Verdict::error) + extra_count,
      count_verdict(report.cases, Verdict::skipped));
  for (const CaseReport& case_report : report.cases) xml += format_test_case(case_report);
  if (skip_error) {
    xml += fmt::format(
        "<testcase classname=\"lanecheck\" name=\"most cases ran\"><error message=\"{}\"/></testcase>\n",
        escape_xml(*skip_error));
  }
  return xml + fmt::format("<system-out>{}</system-out>\n</testsuite>\n</testsuites>\n",
                           escape_xml(format_summary(report)));
}

}  // namespace lanecheck
