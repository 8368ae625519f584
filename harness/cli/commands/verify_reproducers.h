// The option --shrink of `verify`.
#pragma once

#include "harness/cli/commands.h"

namespace lanecheck {

// Reduces the first failure of each operator and cause to a minimal case, saves and prints that, and adds it
// to `report`, whose cases correspond to `cases`.
void add_reproducers(const VerifyOptions& options, const std::vector<Case>& cases, Launcher& launcher,
                     RunReport& report);

}  // namespace lanecheck
