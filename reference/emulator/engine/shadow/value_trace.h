// Runs kernels with their usual bits, and finds the inputs from which an output element was computed.
#pragma once

#include <optional>
#include <vector>

#include "reference/emulator/core/memory.h"
#include "reference/emulator/engine/shadow/shadow.h"
#include "reference/numerics/dtype.h"

namespace lanecheck::emulator::engine {

class ValueGraph;

// The tag of a value that was not recorded.
constexpr Tag kUnknownNode = kMinTag;

// A global load or store by one warp.
struct TracedAccess {
  SourceLine source;
  std::string kernel;
  int launch_index;
  Index3 block;
  int first_thread;
  int first_lane;
  std::vector<SourceLine> index_lines;  // Those that compute its address and its mask, nearest first.
};

// A load of a byte that no traced launch wrote. A float is represented by its last byte.
struct InputUse {
  Address address;
  int32_t access_index;
  int32_t lane;
  int32_t cut_index;  // -1 if the value reaches the element, else the line in `cut_lines` that discards it.
};

// The backward slice of one element. Addresses and branch conditions are not part of it.
struct Dependencies {
  std::vector<TracedAccess> accesses;
  int32_t store_index = -1;  // In `accesses`, or -1 if no traced launch wrote the element.
  int32_t store_lane = 0;
  std::vector<InputUse> inputs;
  std::vector<SourceLine> lines;  // Those that compute the element.
  std::vector<SourceLine> cut_lines;
  // The most roundings of a sum that each line applies in succession.
  std::vector<std::pair<SourceLine, int>> accumulators;
  // The lines that compute an f32 value of which only the upper half is then used, as bf16.
  std::vector<SourceLine> truncated_lines;
  bool is_complete = true;  // False if the element depends on a value that was not recorded.
};

class ValueTrace final : public Shadow {
 public:
  // Of a launch with more blocks, it records a sample. The others store kUnknownNode.
  explicit ValueTrace(uint64_t block_limit = UINT64_MAX);
  ~ValueTrace() override;

  std::unique_ptr<TagTracker> create_tracker(GroupExecutor& executor) override;

  // `includes_cut_paths` adds the inputs whose values the kernel computed with, and then discarded.
  Dependencies find_dependencies(const void* element, DType type, bool includes_cut_paths);

  const uint64_t max_block_count;

 private:
  std::unique_ptr<ValueGraph> graph_;
};

}  // namespace lanecheck::emulator::engine
