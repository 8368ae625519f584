#pragma once

#include "harness/report/report.h"

namespace lanecheck {

// Merges the JSON files of a run's shards, or of several runs of `check`. Throws InvalidInputError for a
// missing or duplicate shard, and for files of different runs.
RunReport merge_reports(const std::vector<std::string>& files);

}  // namespace lanecheck
