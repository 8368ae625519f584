#include "harness/report/status.h"

#include <algorithm>
#include <map>

#include "reference/error.h"

namespace lanecheck {
namespace {

bool has_failed_case(const std::vector<CaseReport>& cases) {
  return std::ranges::any_of(cases, &Result::has_failed, &CaseReport::result);
}

}  // namespace

std::optional<std::string> find_skip_error(const std::vector<CaseReport>& cases) {
  if (cases.empty()) return "nothing ran: the report has no case";
  const size_t skipped_count = count_verdict(cases, Verdict::skipped);
  if (has_failed_case(cases) || !is_mostly_skipped(skipped_count, cases.size())) return std::nullopt;

  std::map<std::string, size_t> count_by_reason;
  for (const CaseReport& report : cases) {
    if (report.result.verdict == Verdict::skipped) ++count_by_reason[report.result.reason];
  }
  const auto& [reason, count] =
      *std::ranges::max_element(count_by_reason, {}, [](const auto& entry) { return entry.second; });
  if (skipped_count == cases.size()) return fmt::format("nothing ran: every case was skipped: {}", reason);
  return fmt::format(
      "no pass: {} of {} cases were skipped ({}: {}); select the supported cases with --op, --case, "
      "--exclude or --matrix",
      skipped_count, cases.size(), count, reason);
}

ExitStatus get_exit_status(const std::vector<CaseReport>& cases) {
  if (const std::optional<std::string> error = find_skip_error(cases)) throw InvalidInputError(*error);
  return has_failed_case(cases) ? kFailed : kPassed;
}

}  // namespace lanecheck
