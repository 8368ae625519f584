#include "harness/run/journal.h"

#include <cerrno>
#include <cstring>

#include "golden/files/digest.h"
#include "harness/report/json.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

std::string prepend_digest(const std::string& text) { return compute_text_digest(text) + " " + text; }

}  // namespace

Journal::Journal(std::filesystem::path file, bool resume, double time_limit)
    : file_(std::move(file)), time_limit_(time_limit) {
  std::ifstream lines(file_);
  for (std::string line; resume && std::getline(lines, line);) {
    // A truncated or altered line is ignored, so its case runs again.
    const std::string text = line.substr(line.find(' ') + 1);
    if (line != prepend_digest(text)) continue;
    const CaseReport report = parse_case_report(text);
    loaded_reports_[report.result.id] = report;
  }
  std::error_code error;
  std::filesystem::create_directories(file_.parent_path(), error);
  if (error)
    throw EnvironmentError(
        fmt::format("cannot create {}: {}", file_.parent_path().string(), error.message()));
  if (!resume) std::filesystem::remove(file_, error);
  stream_.open(file_, std::ios::app);
  require_no_write_error();
}

void Journal::require_no_write_error() const {
  if (!stream_)
    throw EnvironmentError(fmt::format("cannot write {}: {}", file_.string(), std::strerror(errno)));
}

const CaseReport* Journal::find_reusable_report(const std::string& case_id) const {
  if (!loaded_reports_.contains(case_id)) return nullptr;
  const CaseReport& report = loaded_reports_.at(case_id);
  return report.failure_kind == FailureKind::timeout && report.time_limit != time_limit_ ? nullptr : &report;
}

void Journal::append_report(const CaseReport& report) {
  if (report.failure_kind == FailureKind::killed) return;
  const std::string line = "\n" + prepend_digest(serialize_case_report(report));
  const std::scoped_lock lock(mutex_);
  stream_.clear();  // After another thread's error, nothing would be written and errno would not be set.
  stream_ << line << std::flush;
  require_no_write_error();
}

void Journal::remove_file() {
  stream_.close();
  std::error_code ignored;
  std::filesystem::remove(file_, ignored);
}

}  // namespace lanecheck
