#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>

#include "harness/report/report.h"

namespace lanecheck {

// The finished cases of a run in progress, one per line, from which --resume continues after an interruption.
class Journal {
 public:
  // With `resume`, loads the reports that `file` already has. `time_limit` is this run's, in seconds. Throws
  // EnvironmentError if the file cannot be opened.
  Journal(std::filesystem::path file, bool resume, double time_limit);

  size_t get_loaded_count() const { return loaded_reports_.size(); }

  // Null if the case must be run: it has no report, or timed out under another time limit.
  const CaseReport* find_reusable_report(const std::string& case_id) const;

  // Ignores a case whose worker was killed from outside. Thread-safe.
  void append_report(const CaseReport& report);

  void remove_file();

 private:
  void require_no_write_error() const;

  std::filesystem::path file_;
  double time_limit_;
  std::map<std::string, CaseReport> loaded_reports_;  // by case id
  std::ofstream stream_;
  std::mutex mutex_;
};

}  // namespace lanecheck
