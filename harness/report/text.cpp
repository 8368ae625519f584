#include "harness/report/text.h"

#include <fmt/ranges.h>

#include <sstream>

#include "harness/text_format.h"

namespace lanecheck {
namespace {

std::string indent_lines(const std::string& lines, int space_count) {
  std::istringstream stream(lines);
  std::string text;
  for (std::string line; std::getline(stream, line);) text += std::string(space_count, ' ') + line + "\n";
  return text;
}

std::string format_difference(const Difference& difference) {
  std::string text = fmt::format("  {}: {}", difference.tensor, fmt::group_digits(difference.count));
  if (difference.total_count > 0) text += fmt::format(" of {}", fmt::group_digits(difference.total_count));
  text += fmt::format(" {}{}{}\n", difference.description, difference.location.empty() ? "" : ", ",
                      difference.location);
  for (const MismatchedElement& element : difference.examples) {
    text += fmt::format("    [{}] is {}, expected {}\n", fmt::join(element.coordinates, ","), element.actual,
                        element.expected);
  }
  return text;
}

std::string format_diagnosis(const Diagnosis& diagnosis) {
  std::string text = !diagnosis.has_cause()
                         ? "  cause: unknown\n"
                         : fmt::format("  cause ({}): {}\n", get_name(diagnosis.confidence), diagnosis.kind);
  text += indent_lines(diagnosis.text, 4);
  for (const Diagnosis::Tie& tie : diagnosis.ties)
    text += fmt::format("    fits as well: {}: {}\n", tie.kind, tie.text);
  return text;
}

std::string format_bound_width(const std::string& output, double width) {
  return fmt::format("{}: the bound's radius is {:.3g}% of the RMS", output, 100 * width);
}

std::string format_unchecked_outputs(const std::vector<std::string>& outputs) {
  return fmt::format("unchecked outputs: {}", fmt::join(outputs, ", "));
}

// Empty unless the verdict is `bounded`.
std::map<std::string, double> get_passed_bound_widths(const Result& result) {
  return result.verdict == Verdict::bounded ? result.bound_width : std::map<std::string, double>();
}

// A line for each set of unchecked outputs, and one for the widest bound of each output.
std::vector<std::string> summarize_caveats(const std::vector<CaseReport>& cases) {
  constexpr size_t kMaxListedCases = 3;
  std::map<std::vector<std::string>, std::vector<std::string>> ids_by_unchecked;
  std::map<std::string, std::pair<double, std::string>> widest_by_output;
  for (const CaseReport& report : cases) {
    const Result& result = report.result;
    if (!result.unchecked.empty()) ids_by_unchecked[result.unchecked].push_back(result.id);
    for (const auto& [output, width] : get_passed_bound_widths(result))
      widest_by_output[output] = std::max(widest_by_output[output], {width, result.id});
  }
  std::vector<std::string> lines;
  lines.reserve(ids_by_unchecked.size() + widest_by_output.size());
  for (const auto& [outputs, ids] : ids_by_unchecked)
    lines.push_back(
        fmt::format("{} (in {})", format_unchecked_outputs(outputs), join_truncated(ids, kMaxListedCases)));
  for (const auto& [output, widest] : widest_by_output)
    lines.push_back(
        fmt::format("{} at most (in {})", format_bound_width(output, widest.first), widest.second));
  return lines;
}

}  // namespace

std::string format_verdict_line(const Result& result) {
  std::vector<std::string> notes;
  if (!result.recipe.empty()) notes.push_back("recipe " + result.recipe);
  if (!result.kernel.empty()) notes.push_back("kernel " + result.kernel);
  std::string line = fmt::format("{}: {}", get_name(result.verdict), result.id);
  if (!notes.empty()) line += fmt::format(" ({})", fmt::join(notes, ", "));
  return escape_control_characters(line) + "\n";
}

std::string format_details(const Result& result) {
  std::string text = indent_lines(result.reason, 2);
  for (const Difference& difference : result.differences) text += format_difference(difference);
  for (const auto& [output, width] : get_passed_bound_widths(result))
    text += indent_lines(format_bound_width(output, width), 2);
  if (result.diagnosis) text += format_diagnosis(*result.diagnosis);
  if (!result.unchecked.empty()) text += indent_lines(format_unchecked_outputs(result.unchecked), 2);
  return escape_control_characters(text, "\n\t");
}

std::string format_result(const Result& result) {
  return format_verdict_line(result) + format_details(result);
}

CaseReport make_case_report(Result result) {
  std::string text = format_result(result);
  return {std::move(result), std::move(text)};
}

std::string format_caveats(const Result& result) {
  std::string text;
  for (const auto& [output, width] : get_passed_bound_widths(result))
    text += format_bound_width(output, width) + "\n";
  if (!result.unchecked.empty()) text += format_unchecked_outputs(result.unchecked) + "\n";
  return text;
}

std::string format_summary(const RunReport& report) {
  std::map<std::string, int> skip_count_by_reason;
  std::map<std::string, std::set<std::string>> recipes_by_evidence;
  for (const CaseReport& case_report : report.cases) {
    const Result& result = case_report.result;
    if (result.verdict == Verdict::skipped) ++skip_count_by_reason[result.reason];
    if (!result.evidence.empty())
      recipes_by_evidence[result.evidence].insert(result.recipe.empty() ? "no recipe" : result.recipe);
  }
  std::string text;
  const auto add_line = [&](const std::string& line) { text += escape_control_characters(line) + "\n"; };
  if (report.unchecked_rules && !report.unchecked_rules->empty())
    add_line(fmt::format("lane rules not checked: {}", fmt::join(*report.unchecked_rules, "; ")));
  const SelectionSummary selection = report.selection.value_or(SelectionSummary());
  if (selection.gpu_only_count > 0)
    add_line(fmt::format("left to a GPU, as too large for the emulator: {}", selection.gpu_only_count));
  for (const std::string& note : selection.exclusion_notes) add_line(note);
  for (const auto& [reason, count] : skip_count_by_reason)
    add_line(fmt::format("skipped {}: {}", count, reason));
  for (const std::string& line : summarize_caveats(report.cases)) add_line(line);
  for (const auto& [evidence, recipes] : recipes_by_evidence)
    add_line(fmt::format("evidence for {}: {}", fmt::join(recipes, ", "), evidence));

  std::vector<std::string> counts;
  counts.reserve(kVerdictNames.size());
  for (const std::string_view name : kVerdictNames)
    counts.push_back(fmt::format("{} {}", count_verdict(report.cases, parse_verdict(name)), name));
  return text + fmt::format("{}\n", fmt::join(counts, ", "));
}

}  // namespace lanecheck
