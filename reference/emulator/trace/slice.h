// The backward slice of a data-flow trace: the instructions and inputs on which some output elements depend.
// Registers are not traced, so all that a thread loads or receives counts as reaching all that it later
// stores or sends.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "reference/emulator/core/device.h"
#include "reference/emulator/trace/dataflow.h"

namespace lanecheck::emulator {

// Row-major indices, by tensor name.
using ElementSet = std::map<std::string, std::set<int64_t>>;

struct SliceQuery {
  ElementSet outputs;
  std::optional<ElementSet> inputs;  // If set, only the paths that start at these remain.
};

// What the threads of one launch do at one source line.
struct SliceStep {
  std::string action;
  // These four describe the last event.
  LocationId location;
  DataflowTrace::Block block;
  int last_thread;
  std::vector<int> source_threads;

  std::set<uint32_t> blocks{};
  std::set<int> threads{};
  ElementSet elements{};
};

struct Slice {
  std::vector<SliceStep> steps;  // Last first.
  ElementSet inputs;
};

// `device` ran the traced case.
Slice compute_slice(const DataflowTrace& trace, const EmulatedDevice& device, const SliceQuery& query);

}  // namespace lanecheck::emulator
