// Reports as HTML and JUnit XML.
#pragma once

#include <string_view>

#include "harness/report/report.h"

namespace lanecheck {

// One page that needs no other file and runs no script.
std::string format_html_report(const RunReport& report);

std::string format_junit_report(const RunReport& report);

// For use as text or as a quoted attribute, in HTML and XML.
std::string escape_xml(std::string_view text);

}  // namespace lanecheck
