#include <fmt/format.h>

#include <map>

#include "harness/report/figures.h"
#include "harness/report/markup.h"
#include "harness/report/status.h"
#include "harness/report/text.h"

namespace lanecheck {
namespace {

// Later failures have no figures, which bounds the page's size when every case fails.
constexpr int kMaxIllustratedFailures = 200;

constexpr std::string_view kStyle = R"(
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; color: #1c2128; }
pre { background: #f4f5f7; padding: .75rem; white-space: pre-wrap; overflow-wrap: anywhere; }
h3 { font: 600 15px ui-monospace, monospace; overflow-wrap: anywhere; border-top: 1px solid #ccd; padding-top: 1rem; }
th { text-align: right; padding-right: .5rem; font: 13px ui-monospace, monospace; vertical-align: baseline; }
.lines { white-space: pre-line; }
.grid { display: flex; flex-wrap: wrap; gap: 2px; margin-bottom: .75rem; }
.grid a { width: 13px; height: 13px; font-size: 10px; line-height: 13px; text-align: center; text-decoration: none; }
.chip { display: inline-block; padding: 0 .4rem; margin: 1px; font-size: 13px; border-radius: 3px; }
.exact { background: #bfe3c8; } .bounded { background: #bcd7f5; } .skipped { background: #dcdee2; }
.mismatch { background: #c62828; color: #fff; } .error { background: #5b2a86; color: #fff; } .partly { background: #ffd9a0; }
figure { margin: .75rem 0; } figcaption { font-size: 13px; }
.map { width: 100%; background: #e6f3e9; fill: #c62828; shape-rendering: crispEdges; }
.lanes { width: 100%; font: 10px ui-monospace, monospace; text-anchor: middle; }
rect.busy { fill: #bcd7f5; } rect.idle { fill: #eceef1; } rect.wrong { fill: #f5b5b5; }
line.right { stroke: #8a94a3; } line.wrong { stroke: #c62828; stroke-width: 1.4; } line.should { stroke: #1b7f3b; stroke-dasharray: 3 3; stroke-width: .7; }
)";

struct NumberedResult {
  size_t number;  // in the anchor of its section
  const Result* result;
};

std::string format_verdict_grid(const std::vector<NumberedResult>& results) {
  std::string cells;
  for (const auto& [number, result] : results) {
    const bool has_failed = result->has_failed();
    cells += fmt::format(R"(<a class="{0}" title="{0}: {1}"{2}>{3}</a>)", get_name(result->verdict),
                         escape_xml(result->id), has_failed ? fmt::format(R"( href="#case{}")", number) : "",
                         has_failed ? "×" : "");
  }
  return fmt::format("<div class=\"grid\">{}</div>\n", cells);
}

// Failures by the value of each setting. A value with which every case fails indicates the cause.
std::string format_setting_table(const std::vector<NumberedResult>& results) {
  struct CaseCounts {
    int failed_count = 0;
    int run_count = 0;
  };
  std::map<std::string, std::map<Value, CaseCounts>> counts_by_setting;
  for (const auto& [number, result] : results) {
    for (const auto& [key, value] : result->config) {
      CaseCounts& counts = counts_by_setting[key][value];
      counts.failed_count += result->has_failed() ? 1 : 0;
      counts.run_count += result->verdict == Verdict::skipped ? 0 : 1;
    }
  }
  std::string rows;
  for (const auto& [key, counts_by_value] : counts_by_setting) {
    if (counts_by_value.size() < 2) continue;
    rows += fmt::format("<tr><th>{}</th><td>", escape_xml(key));
    for (const auto& [value, counts] : counts_by_value) {
      const char* style = counts.run_count == 0                     ? "skipped"
                          : counts.failed_count == 0                ? "exact"
                          : counts.failed_count == counts.run_count ? "mismatch"
                                                                    : "partly";
      rows += fmt::format(R"(<span class="chip {}"><b>{}</b> {}/{}</span>)", style,
                          escape_xml(to_string(value)), counts.failed_count, counts.run_count);
    }
    rows += "</td></tr>\n";
  }
  return rows.empty() ? "" : fmt::format("<p>Failed / run, by setting:</p><table>{}</table>\n", rows);
}

std::string format_failure_section(size_t number, const CaseReport& report, bool is_illustrated) {
  std::string section =
      fmt::format("<section id=\"case{}\"><h3>{}</h3>\n", number, escape_xml(report.result.id));
  if (is_illustrated) {
    for (const Difference& difference : report.result.differences) section += draw_error_map(difference);
    section += draw_lane_exchanges(report);
  }
  section += fmt::format("<pre>{}</pre>\n", escape_xml(report.text));
  if (report.reproducer)
    section += fmt::format("<p>The smallest case with the same failure:</p><pre>{}</pre>\n",
                           escape_xml(report.reproducer->replay_command));
  return section + "</section>\n";
}

}  // namespace

std::string format_html_report(const RunReport& report) {
  std::map<std::string, std::vector<NumberedResult>> results_by_op;
  std::string failure_sections;
  std::string caveat_rows;
  size_t number = 0;
  int failed_count = 0;
  for (const CaseReport& case_report : report.cases) {
    const Result& result = case_report.result;
    results_by_op[result.op].push_back({++number, &result});
    if (result.has_failed()) {
      failure_sections +=
          format_failure_section(number, case_report, ++failed_count <= kMaxIllustratedFailures);
    } else if (const std::string caveats = format_caveats(result); !caveats.empty()) {
      caveat_rows += fmt::format("<tr><th>{}</th><td class=\"lines\">{}</td></tr>\n", escape_xml(result.id),
                                 escape_xml(caveats));
    }
  }

  std::string page = fmt::format(
      "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><meta name=\"viewport\" "
      "content=\"width=device-width\">\n"
      "<title>lanecheck: {0}, {1}</title><style>{2}</style>\n<h1>lanecheck: {0}, {1}</h1>\n<p>",
      escape_xml(report.device.empty() ? report.backend : report.device), escape_xml(report.target), kStyle);
  for (const std::string_view name : kVerdictNames)
    page += fmt::format(R"(<span class="chip {0}">{1} {0}</span>)", name,
                        count_verdict(report.cases, parse_verdict(name)));
  page += fmt::format("</p><pre>{}</pre>\n", escape_xml(format_summary(report)));
  if (const std::optional<std::string> error = find_skip_error(report.cases))
    page += fmt::format("<p class=\"chip error\">{}</p>\n", escape_xml(*error));
  for (const auto& [op, results] : results_by_op)
    page += fmt::format("<h2>{}</h2>\n{}{}", escape_xml(op), format_verdict_grid(results),
                        format_setting_table(results));
  if (!failure_sections.empty()) page += "<h2>Failures</h2>\n" + failure_sections;
  if (!caveat_rows.empty())
    page += "<h2>Passes with a bound or with unchecked outputs</h2>\n<table>" + caveat_rows + "</table>\n";
  return page + "</html>\n";
}

}  // namespace lanecheck
