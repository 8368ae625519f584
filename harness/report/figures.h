// The SVG figures of the HTML report. Each is empty if the report lacks its data, and throws
// InvalidInputError if a number is out of range.
#pragma once

#include "harness/report/report.h"

namespace lanecheck {

std::string draw_error_map(const Difference& difference);

// The shuffles of a failed case's first wave, with the wrong ones marked.
std::string draw_lane_exchanges(const CaseReport& report);

}  // namespace lanecheck
