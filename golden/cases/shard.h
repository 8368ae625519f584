#pragma once

#include "golden/cases/case.h"

namespace lanecheck {

// One of several parts of a selection, of about equal cost, and the same on every machine.
struct Shard {
  int index = 1;
  int count = 1;

  // Parses "I/N". An empty text selects all cases.
  static Shard parse_text(const std::string& text);

  // Throws InvalidInputError if there are more shards than cases.
  std::vector<Case> select_cases(const std::vector<Case>& cases) const;
};

}  // namespace lanecheck
