// `check`, `lanes` and `explain` for a capture file. See docs/captures.md.
#pragma once

#include "golden/files/case_file.h"
#include "harness/cli/commands.h"
#include "reference/error.h"

namespace lanecheck {

// Returns function(), and prefixes `context` to its InvalidInputError.
template <class Function>
auto attribute_errors(const std::string& context, Function function) {
  try {
    return function();
  } catch (const InvalidInputError& error) {
    throw_invalid_input("{}: {}", context, error.what());
  }
}

// Nothing if `argument` names an operator, or a file that is no capture. Errors name the file.
std::optional<CaseFile> read_capture_argument(const std::string& argument);

ExitStatus check_capture(const CheckCommandOptions& options, CaseFile file);
ExitStatus show_capture_lanes(const LanesOptions& options, CaseFile file);
ExitStatus explain_capture(const ExplainOptions& options, CaseFile file);

}  // namespace lanecheck
