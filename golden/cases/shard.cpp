#include "golden/cases/shard.h"

#include <algorithm>
#include <numeric>
#include <sstream>

namespace lanecheck {

Shard Shard::parse_text(const std::string& text) {
  Shard shard;
  if (text.empty()) return shard;
  std::istringstream stream(text);
  char slash = 0;
  stream >> shard.index >> slash >> shard.count;
  require(stream && stream.eof() && slash == '/' && shard.index >= 1 && shard.index <= shard.count,
          "--shard is {:?}; it must be I/N with I from 1 to N", text);
  return shard;
}

// Assigns the cases, in descending order of cost, to the shard with the lowest total cost.
std::vector<Case> Shard::select_cases(const std::vector<Case>& cases) const {
  require(count <= std::ssize(cases), "--shard has {} shards, but only {} cases are selected", count,
          cases.size());
  // A case has a fixed cost, and a sparse input is mostly untouched.
  std::vector<int64_t> costs;
  costs.reserve(cases.size());
  for (const Case& test_case : cases)
    costs.push_back((1 << 20) + (test_case.has_sparse_inputs() ? 16 << 20 : test_case.estimate_bytes()));
  std::vector<size_t> order(cases.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return costs[i]; });

  std::vector<int64_t> loads(count);
  std::vector<bool> is_selected(cases.size());
  for (const size_t i : order) {
    const auto min_load = std::ranges::min_element(loads);
    *min_load += costs[i];
    is_selected[i] = min_load - loads.begin() == index - 1;
  }
  std::vector<Case> selected;
  for (size_t i = 0; i < cases.size(); ++i) {
    if (is_selected[i]) selected.push_back(cases[i]);
  }
  return selected;
}

}  // namespace lanecheck
