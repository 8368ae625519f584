#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "harness/report/report.h"

namespace lanecheck {

// `run` also returns its program's status.
enum ExitStatus : int { kPassed = 0, kFailed = 1, kInvalidInput = 2, kEnvironmentError = 3 };

// Such a run does not pass.
constexpr bool is_mostly_skipped(size_t skipped_count, size_t case_count) {
  return 2 * skipped_count > case_count;
}

// The error message if none of `cases` failed, but too few of them ran for a pass.
std::optional<std::string> find_skip_error(const std::vector<CaseReport>& cases);

// Throws InvalidInputError with the message of find_skip_error().
ExitStatus get_exit_status(const std::vector<CaseReport>& cases);

}  // namespace lanecheck
