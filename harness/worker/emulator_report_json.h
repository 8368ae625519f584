// The JSON keys of the emulator's report, which the worker protocol and the commands' reports share.
#pragma once

#include "harness/json_mapping.h"
#include "harness/worker/emulator_report.h"

namespace lanecheck {

// As [begin, end].
inline nlohmann::json write_json(const Range& range) { return {range.begin, range.end}; }

inline void read_json(const nlohmann::json& source, std::string_view key, Range& range) {
  require_json_type(source.is_array() && source.size() == 2, key, "a pair of integers");
  read_json(source.front(), key, range.begin);
  read_json(source.back(), key, range.end);
}

void map_fields(auto& mapper, ReportedFinding& finding) {
  mapper.map_field("kind", finding.kind);
  mapper.map_field("text", finding.text);
  mapper.map_field("kernel", finding.kernel);
  mapper.map_field("source", finding.source);
  mapper.map_field("block", finding.block_index);
  mapper.map_field("lane", finding.thread);
  mapper.map_field("count", finding.count);
  mapper.map_optional_field("buffer", finding.buffer);
  mapper.map_optional_field("shuffle_width", finding.shuffle_width);
}

void map_fields(auto& mapper, AccessRun& run) {
  mapper.map_field("tensor", run.tensor);
  mapper.map_field("at", run.coordinates);
  mapper.map_field("count", run.count);
  mapper.map_field("source", run.source);
}

void map_fields(auto& mapper, ChannelRun& run) {
  mapper.map_field("tensor", run.tensor);
  mapper.map_field("first", run.first);
  mapper.map_field("count", run.count);
}

void map_fields(auto& mapper, LaneRecord& lane) {
  mapper.map_field("thread", lane.thread);
  mapper.map_field("loads", lane.loads);
  mapper.map_field("stores", lane.stores);
  mapper.map_field("reads", lane.shuffle_sources);
  mapper.map_field("shared_reads", lane.shared_memory_sources);
  mapper.map_field("holds", lane.owned_channels);
}

void map_fields(auto& mapper, LaunchRecord& launch) {
  mapper.map_field("kernel", launch.kernel);
  mapper.map_field("grid", launch.grid_size);
  mapper.map_field("block", launch.block_size);
  mapper.map_field("wave_size", launch.wave_size);
  mapper.map_field("shared_bytes", launch.shared_bytes);
  mapper.map_field("lanes", launch.lanes);
}

void map_fields(auto& mapper, ReportedSliceStep& step) {
  mapper.map_field("action", step.action);
  mapper.map_field("source", step.source);
  mapper.map_field("launch", step.launch_number);
  mapper.map_field("kernel", step.kernel);
  mapper.map_field("block", step.block_index);
  mapper.map_field("blocks", step.block_count);
  mapper.map_field("threads", step.threads);
  mapper.map_field("last_thread", step.last_thread);
  mapper.map_field("from_threads", step.source_threads);
  mapper.map_field("elements", step.elements);
}

}  // namespace lanecheck
