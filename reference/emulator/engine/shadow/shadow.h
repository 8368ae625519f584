// State that follows values through the launches of one call. docs/equivalence.md describes its two uses.
#pragma once

#include <compare>
#include <memory>
#include <string>

#include "reference/emulator/engine/shadow/tag_store.h"

namespace lanecheck::emulator::engine {

class GroupExecutor;
class TagTracker;

struct SourceLine {
  std::string path;
  int line;

  auto operator<=>(const SourceLine&) const = default;
};

class Shadow {
 public:
  virtual ~Shadow() = default;

  // For one thread of a launch.
  virtual std::unique_ptr<TagTracker> create_tracker(GroupExecutor& executor) = 0;

  TagStore global_tags;
  int launch_count = 0;
};

}  // namespace lanecheck::emulator::engine
