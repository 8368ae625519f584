// Writes the file of --json.
#pragma once

#include <nlohmann/json.hpp>

#include "harness/cli/commands.h"
#include "harness/report/json.h"

namespace lanecheck {

// These do nothing without --json.
void write_json_report(const CommonOptions& options, nlohmann::json report);
void write_run_report(const CommonOptions& options, const RunReport& report);

// The same, before a slow step that only adds to the report. Does nothing for a pipe, which can take only
// one.
void write_preliminary_report(const CommonOptions& options, const RunReport& report);

// The keys `id`, `op` and `config`, for a case that has no verdict.
nlohmann::json convert_to_json(const Case& test_case);

}  // namespace lanecheck
