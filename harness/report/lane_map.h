#pragma once

#include <set>

#include "harness/worker/emulator_report.h"

namespace lanecheck {

// The lane log of one launch, with a summary of its first wave.
struct LaneMap {
  LaunchRecord launch;
  int64_t channels_per_lane = 0;  // the maximum
  int active_lane_count = 0;
  std::set<int64_t> partner_distances{};  // between a lane and the sources of its shuffles
};

// One for each logged launch.
std::vector<LaneMap> make_lane_maps(const EmulatorReport& report);

// The loads, stores and source lanes of each active lane of the first wave.
std::string format_lane_map(const LaneMap& map);

}  // namespace lanecheck
