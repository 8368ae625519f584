// Reports as JSON. docs/json.md lists the keys.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "harness/report/report.h"

namespace lanecheck {

nlohmann::json convert_to_json(const Params& params);
nlohmann::json convert_to_json(const CaseReport& report);
nlohmann::json convert_to_json(const std::vector<CaseReport>& reports);
// With `summary`, the number of cases by verdict.
nlohmann::json convert_to_json(const RunReport& report);

std::string serialize_case_report(const CaseReport& report);
std::string serialize_run_report(const RunReport& report);

// These two throw InvalidInputError. The errors of the second name the file.
CaseReport parse_case_report(const std::string& text);
RunReport read_run_report(const std::string& file);

}  // namespace lanecheck
