#include "harness/report/lane_map.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "harness/text_format.h"

namespace lanecheck {
namespace {

// Selects LaneRecord::loads or LaneRecord::stores.
using AccessKind = std::vector<AccessRun> LaneRecord::*;

// The tensor of rank 2 or more that the most lanes access, or an empty string.
std::string find_main_tensor(const std::vector<LaneRecord>& lanes, AccessKind accesses) {
  std::vector<std::string> tensors;  // in the order of their first access, which breaks ties
  std::map<std::string, std::set<int>> threads_by_tensor;
  for (const LaneRecord& lane : lanes) {
    for (const AccessRun& run : lane.*accesses) {
      if (run.coordinates.size() < 2) continue;
      if (!threads_by_tensor.contains(run.tensor)) tensors.push_back(run.tensor);
      threads_by_tensor[run.tensor].insert(lane.thread);
    }
  }
  const auto get_thread_count = [&](const std::string& tensor) { return threads_by_tensor[tensor].size(); };
  return tensors.empty() ? "" : std::ranges::max(tensors, {}, get_thread_count);
}

// A lane owns the channels that it stores in the main tensor, or that it loads if no lane stores one.
void set_owned_channels(std::vector<LaneRecord>& lanes) {
  const AccessKind accesses =
      find_main_tensor(lanes, &LaneRecord::stores).empty() ? &LaneRecord::loads : &LaneRecord::stores;
  const std::string tensor = find_main_tensor(lanes, accesses);
  for (LaneRecord& lane : lanes) {
    std::set<ChannelRun> channels;
    for (const AccessRun& run : lane.*accesses) {
      if (run.tensor == tensor) channels.insert({tensor, run.coordinates.back(), run.count});
    }
    lane.owned_channels.assign(channels.begin(), channels.end());
  }
}

std::vector<int64_t> get_partner_lanes(const LaneRecord& lane) {
  std::vector<int64_t> partners = lane.shuffle_sources;
  std::erase(partners, lane.thread);
  return partners;
}

bool is_active_in_first_wave(const LaneRecord& lane, int wave_size) {
  return lane.thread < wave_size &&
         (!lane.loads.empty() || !lane.stores.empty() || !get_partner_lanes(lane).empty());
}

LaneMap make_lane_map(const LaunchRecord& launch) {
  LaneMap map{launch};
  set_owned_channels(map.launch.lanes);
  for (const LaneRecord& lane : map.launch.lanes) {
    if (!is_active_in_first_wave(lane, launch.wave_size)) continue;
    ++map.active_lane_count;
    for (const ChannelRun& run : lane.owned_channels)
      map.channels_per_lane = std::max(map.channels_per_lane, run.count);
    for (const int64_t partner : get_partner_lanes(lane))
      map.partner_distances.insert(std::abs(partner - lane.thread));
  }
  return map;
}

std::string format_range_list(const std::vector<Range>& ranges) {
  constexpr size_t kMaxListedRanges = 6;
  return ranges.empty() ? "-" : join_truncated(format_ranges(ranges), kMaxListedRanges);
}

// The first run of each tensor, and the number of further runs: "q[0,0,4-7] +1".
std::string format_access_runs(const std::vector<AccessRun>& runs) {
  std::vector<std::string> texts;
  std::set<std::string> listed_tensors;
  for (const AccessRun& run : runs) {
    if (!listed_tensors.insert(run.tensor).second) continue;
    std::vector<Range> ranges;
    for (const int64_t coordinate : run.coordinates) ranges.push_back({coordinate, coordinate + 1});
    if (!ranges.empty()) ranges.back().end = ranges.back().begin + run.count;
    const auto further_count = std::ranges::count(runs, run.tensor, &AccessRun::tensor) - 1;
    texts.push_back(fmt::format("{}[{}]{}", run.tensor, fmt::join(format_ranges(ranges), ","),
                                further_count > 0 ? fmt::format(" +{}", further_count) : ""));
  }
  return texts.empty() ? "-" : fmt::format("{}", fmt::join(texts, " "));
}

std::string format_lane(const LaneRecord& lane) {
  std::vector<Range> channels;
  channels.reserve(lane.owned_channels.size());
  for (const ChannelRun& run : lane.owned_channels) channels.push_back({run.first, run.first + run.count});
  std::string text =
      fmt::format("  {:>4}  holds {}; reads lanes {}", lane.thread, format_range_list(channels),
                  format_range_list(group_into_ranges(get_partner_lanes(lane))));
  if (!lane.shared_memory_sources.empty())
    text += ", and through shared memory " + format_range_list(group_into_ranges(lane.shared_memory_sources));
  return text + fmt::format("\n        loads  {}\n        stores {}\n", format_access_runs(lane.loads),
                            format_access_runs(lane.stores));
}

}  // namespace

std::vector<LaneMap> make_lane_maps(const EmulatorReport& report) {
  std::vector<LaneMap> maps;
  maps.reserve(report.launches.size());
  for (const LaunchRecord& launch : report.launches) maps.push_back(make_lane_map(launch));
  return maps;
}

std::string format_lane_map(const LaneMap& map) {
  const LaunchRecord& launch = map.launch;
  std::string text =
      fmt::format("  {}: grid {}, block {}, waves of {}\n  first wave: width {}, {} lanes, {}\n",
                  launch.kernel, fmt::join(launch.grid_size, " x "), fmt::join(launch.block_size, " x "),
                  launch.wave_size, map.channels_per_lane, map.active_lane_count,
                  map.partner_distances.empty()
                      ? "no exchanges"
                      : fmt::format("partners {} apart", fmt::join(map.partner_distances, ", ")));
  for (const LaneRecord& lane : launch.lanes) {
    if (is_active_in_first_wave(lane, launch.wave_size)) text += format_lane(lane);
  }
  return text;
}

}  // namespace lanecheck
