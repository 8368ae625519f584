#pragma once

#include <functional>
#include <optional>

#include "golden/cases/case.h"

namespace lanecheck {

// One value of an axis. It sets one key, or several that belong together, such as head counts.
struct Choice {
  std::string label;
  Params settings;
  int stage;  // 0, or which later addition brought it
};

struct Axis {
  std::string name;
  std::vector<Choice> choices;
};

// Returns no case if the settings are incompatible or the target cannot run them.
using CaseMaker = std::function<std::optional<Case>(const std::vector<const Choice*>&)>;

// Returns cases that cover each compatible pair of choices at least once. A pair gets a case of its own
// unless earlier cases cover it `pair_coverage` times. That case selects the other axes by a hash of the
// pair, among the choices of the pair's stage and earlier ones, so a later stage only adds cases.
std::vector<Case> expand_pairs(const std::vector<Axis>& axes, int pair_coverage,
                               const CaseMaker& make_row_case);

}  // namespace lanecheck
