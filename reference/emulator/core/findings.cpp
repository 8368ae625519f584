#include "reference/emulator/core/findings.h"

#include <algorithm>
#include <array>
#include <utility>

namespace lanecheck::emulator {

std::string_view get_kind_name(FindingKind kind) {
  constexpr auto kNames = std::to_array<std::string_view>({"shuffle-inactive-lane",
                                                           "bad-shuffle-width",
                                                           "mask-omits-caller",
                                                           "divergent-collective",
                                                           "divergent-barrier",
                                                           "launch-limit-exceeded",
                                                           "misaligned-address",
                                                           "instruction-not-on-target",
                                                           "out-of-bounds",
                                                           "missing-barrier-race",
                                                           "uninitialised-shared-read",
                                                           "wrong-stream",
                                                           "uninitialised-global-read",
                                                           "async-copy-not-awaited",
                                                           "deadlock",
                                                           "timeout",
                                                           "index-overflow",
                                                           "assertion-failed",
                                                           "invalid-operand",
                                                           "load-not-awaited"});
  return kNames.at(std::to_underlying(kind));
}

Finding* FindingList::add(Finding finding) {
  for (Finding& existing : findings_) {
    if (existing.kind == finding.kind && locations_->is_same_position(existing.location, finding.location) &&
        locations_->is_same_position(existing.kernel, finding.kernel)) {
      existing.count += finding.count;
      return nullptr;
    }
  }
  return &findings_.emplace_back(std::move(finding));
}

void FindingList::merge(const std::vector<FindingList>& thread_lists) {
  std::vector<Finding> launch_findings;
  for (const FindingList& list : thread_lists) {
    launch_findings.append_range(list.findings_);
    coverage_gaps_.insert_range(list.coverage_gaps_);
  }
  std::ranges::stable_sort(launch_findings, {}, &Finding::block_sequence);
  for (Finding& finding : launch_findings) add(std::move(finding));
}

}  // namespace lanecheck::emulator
