#include "harness/explain/influence.h"

#include <algorithm>
#include <deque>
#include <span>

namespace lanecheck {
namespace {

// Three levels of bisection that exclude nothing suggest a sum over the whole axis.
constexpr int kMaxUnproductiveTrials = 14;
constexpr int kMaxTrials = 96;

using Slices = std::span<const std::vector<int64_t>>;

std::vector<int64_t> concatenate_slices(Slices slices) {
  std::vector<int64_t> indices;
  for (const std::vector<int64_t>& slice : slices) indices.insert(indices.end(), slice.begin(), slice.end());
  return indices;
}

// Halves the range of one coordinate, breadth first.
std::vector<int64_t> bisect_axis(size_t axis, const std::vector<int64_t>& candidates, const Shape& shape,
                                 const std::function<bool(const std::vector<int64_t>&)>& changes_output) {
  std::map<int64_t, std::vector<int64_t>> by_coordinate;
  for (const int64_t index : candidates) by_coordinate[unravel_index(index, shape)[axis]].push_back(index);
  std::vector<std::vector<int64_t>> slices;
  slices.reserve(by_coordinate.size());
  for (auto& [coordinate, slice] : by_coordinate) slices.push_back(std::move(slice));

  std::vector<std::vector<int64_t>> retained;
  int trial_count = 0;
  int unproductive_count = 0;
  for (std::deque<Slices> pending{slices}; !pending.empty(); pending.pop_front()) {
    const Slices group = pending.front();
    if (group.size() == 1 || trial_count >= kMaxTrials || unproductive_count >= kMaxUnproductiveTrials) {
      retained.push_back(concatenate_slices(group));
      continue;
    }
    for (const Slices half : {group.first(group.size() / 2), group.subspan(group.size() / 2)}) {
      ++trial_count;
      unproductive_count = changes_output(concatenate_slices(half)) ? unproductive_count + 1 : 0;
      if (unproductive_count > 0) pending.push_back(half);
    }
  }
  return concatenate_slices(retained);
}

}  // namespace

std::vector<int64_t> find_influential_elements(
    std::vector<int64_t> candidates, const Shape& shape,
    const std::function<bool(const std::vector<int64_t>&)>& changes_output) {
  if (!changes_output(candidates)) return {};
  for (size_t axis = shape.size(); axis-- > 0 && !candidates.empty();)
    candidates = bisect_axis(axis, candidates, shape, changes_output);
  std::ranges::sort(candidates);
  return candidates;
}

}  // namespace lanecheck
