// Reports as terminal text.
#pragma once

#include "harness/report/report.h"

namespace lanecheck {

// The verdict and the case, on one line.
std::string format_verdict_line(const Result& result);

// The lines that follow it: the differences, the cause, and the limits of what was checked.
std::string format_details(const Result& result);

// The verdict line and the details.
std::string format_result(const Result& result);

// Sets CaseReport::text to format_result().
CaseReport make_case_report(Result result);

// A line for the unchecked outputs, and one for the width of each bound of a `bounded` case.
std::string format_caveats(const Result& result);

// The excluded and skipped cases, the unchecked rules and outputs, the widest bounds, the evidence for the
// recipes, and the number of cases by verdict.
std::string format_summary(const RunReport& report);

}  // namespace lanecheck
