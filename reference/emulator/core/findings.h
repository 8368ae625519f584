// Rule violations, deduplicated by kind and source position.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "reference/emulator/core/locations.h"
#include "reference/emulator/core/tensor_map.h"
#include "reference/emulator/core/types.h"

namespace lanecheck::emulator {

enum class FindingKind {
  shuffle_inactive_lane,
  bad_shuffle_width,
  mask_omits_caller,
  divergent_collective,
  divergent_barrier,
  launch_limit_exceeded,
  misaligned_address,
  instruction_not_on_target,
  out_of_bounds,
  missing_barrier_race,
  uninitialised_shared_read,
  wrong_stream,
  uninitialised_global_read,
  async_copy_not_awaited,
  deadlock,
  timeout,
  index_overflow,
  assertion_failed,
  invalid_operand,
  load_not_awaited,
};

std::string_view get_kind_name(FindingKind kind);

// The first violation of one rule at one position in one kernel.
struct Finding {
  static constexpr int kNoThread = -1;

  FindingKind kind;
  LocationId kernel;  // Where it was launched.
  LocationId location;
  Index3 block{};
  uint64_t block_sequence = 0;  // The block's index in the schedule.
  int thread = kNoThread;       // kNoThread if the launch itself is invalid.
  int64_t count = 1;
  std::string message{};
  std::optional<TensorElement> element{};
  int shuffle_width = 0;  // For bad_shuffle_width.
};

// A reason that some rules were not checked.
enum class CoverageGap {
  untraced_kernel,
  missing_shared_symbols,
  truncated_race_history,
  compiled_kernel,
  unchecked_kernel
};

class FindingList {
 public:
  explicit FindingList(const LocationTable& locations) : locations_(&locations) {}

  // Adds its count to an equivalent finding, or appends it. Returns the appended finding, or null.
  Finding* add(Finding finding);
  // Adds the findings of one launch's threads in the order of the block schedule.
  void merge(const std::vector<FindingList>& thread_lists);
  void add_coverage_gap(CoverageGap gap) { coverage_gaps_.insert(gap); }

  // In the order of detection.
  const std::vector<Finding>& get_findings() const { return findings_; }
  bool has_coverage_gap(CoverageGap gap) const { return coverage_gaps_.contains(gap); }

 private:
  const LocationTable* locations_;
  std::vector<Finding> findings_;
  std::set<CoverageGap> coverage_gaps_;
};

}  // namespace lanecheck::emulator
