#pragma once

#include <functional>

#include "golden/cases/case.h"

namespace lanecheck {

// Reduces `failing_case` until `is_failing` is false for every smaller value and default of each setting.
Case shrink_case(Case failing_case, const Target& target, const std::function<bool(const Case&)>& is_failing);

}  // namespace lanecheck
