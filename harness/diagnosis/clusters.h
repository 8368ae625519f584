#pragma once

#include "harness/diagnosis/mismatch_context.h"

namespace lanecheck::diagnosis {

// "channel 3", or "channels 16-47 and 64-95". `indices` ascend.
std::string format_index_set(std::string_view noun, const std::vector<int64_t>& indices);

// For each index that should be used, the one that is.
using IndexMap = std::map<int64_t, int64_t>;
// The simplest formula for a map, such as ", off by +1" or ", modulo 32". Empty if none fits.
std::string format_index_formula(const IndexMap& map);
// The formula, and a line with the first changes: "position 3 acts as 4, 9 as 10".
std::string format_index_map(std::string_view noun, const IndexMap& map);

// The rows, segments and channels that hold a slice's wrong elements.
struct ErrorCluster {
  std::vector<int64_t> rows;
  std::vector<int64_t> segments;
  std::vector<int64_t> channels;

  explicit ErrorCluster(const FailingSlice& slice);
  int64_t size() const { return std::ssize(rows) * std::ssize(segments) * std::ssize(channels); }
};

// "in channels 16-47 and 64-95 of every head"
std::string format_error_location(const FailingSlice& slice);
// The errors' size, density and sign.
std::string format_error_statistics(const FailingSlice& slice);

}  // namespace lanecheck::diagnosis
