// Which existing files --json, --html and --junit may remove or overwrite: only reports of the same kind.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lanecheck {

enum class ReportFormat { json, html, junit };

// From an option's name, such as "--json".
std::optional<ReportFormat> find_report_format(std::string_view option_name);

// The value of a JSON report's key `written_by`.
std::string format_report_author(std::string_view command_name);

struct ReportPath {
  std::string path;
  ReportFormat format;
};

struct CommandPaths {
  std::string command_name;
  std::vector<std::string> inputs;  // every other argument, since any may be a path
  std::vector<ReportPath> reports{};
};

// Removes the reports that the command would replace, so that a failed run does not leave an older report.
void remove_older_reports(const CommandPaths& paths);

// Throws InvalidInputError if two reports have one path, or if one would overwrite anything but an older
// report.
void validate_report_paths(const CommandPaths& paths);

}  // namespace lanecheck
