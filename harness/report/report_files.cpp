#include "harness/report/report_files.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "reference/error.h"

namespace lanecheck {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// In the order of ReportFormat.
constexpr std::array<std::string_view, 3> kReportOptions{"--json", "--html", "--junit"};

// The members of the root object, with arrays and objects left empty.
json read_root_members(const fs::path& file) {
  const auto is_root_member = [](int depth, json::parse_event_t, const json&) { return depth <= 1; };
  return json::parse(std::ifstream(file), is_root_member, /*allow_exceptions=*/false);
}

bool is_json_report_of(const fs::path& file, std::string_view command) {
  json root = read_root_members(file);
  if (!root.is_object() || root["version"] != 1) return false;
  // Reports from release 0.1.0 name no command, so `report` must take each for a possible input.
  if (!root.contains("written_by"))
    return command != "report" && root.contains("target") &&
           (root.contains("cases") || root.contains("units"));
  const auto is_written_by = [&](std::string_view name) {
    return root["written_by"] == format_report_author(name);
  };
  // These two write the same schema.
  if (command == "verify" || command == "check") return is_written_by("verify") || is_written_by("check");
  return is_written_by(command);
}

bool is_report_of(const fs::path& file, ReportFormat format, std::string_view command) {
  if (format == ReportFormat::json) return is_json_report_of(file, command);
  std::string header(256, '\0');
  std::ifstream(file).read(header.data(), std::ssize(header));
  return format == ReportFormat::html
             ? header.starts_with("<!doctype html>") && header.contains("\n<title>lanecheck: ")
             : header.starts_with("<?xml ") && header.contains("\n<testsuite name=\"lanecheck ");
}

void require_replaceable(const ReportPath& report, std::string_view command) {
  std::error_code ignored;
  const fs::file_status status = fs::status(report.path, ignored);
  // A pipe, a terminal and an empty file, as from mktemp, have no contents to lose.
  if (!fs::exists(status) || (fs::is_other(status) && !fs::is_block_file(status))) return;
  require(fs::is_regular_file(status) &&
              (fs::is_empty(report.path, ignored) || is_report_of(report.path, report.format, command)),
          "{0} would overwrite {1}, which is not a report from `lanecheck {2} {0}`; name another file, or "
          "remove it",
          kReportOptions.at(static_cast<size_t>(report.format)), report.path, command);
}

}  // namespace

std::optional<ReportFormat> find_report_format(std::string_view option_name) {
  const auto* const option = std::ranges::find(kReportOptions, option_name);
  if (option == kReportOptions.end()) return std::nullopt;
  return static_cast<ReportFormat>(option - kReportOptions.begin());
}

std::string format_report_author(std::string_view command_name) {
  return fmt::format("lanecheck {}", command_name);
}

void remove_older_reports(const CommandPaths& paths) {
  std::error_code ignored;
  for (const auto& [path, format] : paths.reports) {
    const auto is_same_file = [&](const std::string& input) { return fs::equivalent(path, input, ignored); };
    if (fs::is_regular_file(fs::symlink_status(path, ignored)) &&
        std::ranges::none_of(paths.inputs, is_same_file) && is_report_of(path, format, paths.command_name))
      fs::remove(path, ignored);
  }
}

void validate_report_paths(const CommandPaths& paths) {
  std::set<fs::path> resolved_paths;
  for (const ReportPath& report : paths.reports) {
    require_replaceable(report, paths.command_name);
    std::error_code error;
    const fs::path resolved = fs::weakly_canonical(fs::absolute(report.path), error);
    require(error || fs::is_other(resolved, error) || resolved_paths.insert(resolved).second,
            "{} is named for two reports", report.path);
  }
}

}  // namespace lanecheck
