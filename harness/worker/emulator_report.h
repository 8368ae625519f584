// The emulator's report on one case, parsed from the JSON of lc_runtime::lane_report.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "reference/tensor/tensor.h"

namespace lanecheck {

// Ranges of row-major element indices, by tensor name.
using ElementRanges = std::map<std::string, std::vector<Range>>;

// The first violation of one rule at one source location.
struct ReportedFinding {
  std::string kind;
  std::string text;
  std::string kernel;  // the source location of the launch
  std::string source;
  Shape block_index;
  int thread = 0;
  int64_t count = 0;
  std::string buffer;                // that was accessed, if the finding names one
  std::optional<int> shuffle_width;  // of an invalid shuffle
};

// Accesses of one lane to consecutive elements of a tensor.
struct AccessRun {
  std::string tensor;
  Shape coordinates;  // of the first element
  int64_t count = 0;
  std::string source;
};

struct ChannelRun {
  std::string tensor;
  int64_t first = 0;
  int64_t count = 0;

  auto operator<=>(const ChannelRun&) const = default;
};

struct LaneRecord {
  int thread = 0;
  std::vector<AccessRun> loads;
  std::vector<AccessRun> stores;
  std::vector<int64_t> shuffle_sources;
  std::vector<int64_t> shared_memory_sources;
  std::vector<ChannelRun> owned_channels;  // derived by make_lane_maps()
};

// The lane log of a launch's first block.
struct LaunchRecord {
  std::string kernel;
  Shape grid_size;
  Shape block_size;
  int wave_size = 0;
  int64_t shared_bytes = 0;
  std::vector<LaneRecord> lanes;
};

// Requests the backward slice of `element`. With `inputs`, only loads of those elements are followed.
struct SliceRequest {
  ElementRanges element;
  std::optional<ElementRanges> inputs{};
};

// The executions of one source line that contribute to a slice.
struct ReportedSliceStep {
  std::string action;
  std::string source;
  int launch_number = 0;
  std::string kernel;
  Shape block_index;
  int64_t block_count = 0;
  std::vector<Range> threads;
  int last_thread = 0;
  std::vector<Range> source_threads;
  ElementRanges elements;
};

struct ReportedSlice {
  std::vector<ReportedSliceStep> steps;  // the latest first
  ElementRanges inputs;
  std::optional<int64_t> exceeded_event_limit;  // set if the trace was truncated
};

struct EmulatorReport {
  std::vector<ReportedFinding> findings;
  std::vector<std::string> unchecked_rules;
  bool is_traced = false;
  std::vector<LaunchRecord> launches;  // empty unless the lane log was requested
  std::optional<ReportedSlice> slice;
  std::string instruction_evidence{};  // of compiled kernels, unless all of their instructions are measured
};

}  // namespace lanecheck
