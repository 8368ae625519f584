#pragma once

#include <string_view>

#include "reference/tensor/tensor.h"

// Formats numbers and lists for messages.
namespace lanecheck {

// Groups `numbers`, in any order, into ascending ranges of consecutive values.
std::vector<Range> group_into_ranges(const std::vector<int64_t>& numbers);

// "3", or "16-47".
std::string format_range(Range range);
std::vector<std::string> format_ranges(const std::vector<Range>& ranges);

// Joins at most `max_item_count` items, as in "a, b and 5 more".
std::string join_truncated(std::vector<std::string> items, size_t max_item_count);

// Writes control characters as `\x1b`, so that a file name or a kernel's message cannot control a terminal or
// inject a line. Characters in `preserved` are not escaped.
std::string escape_control_characters(std::string_view text, std::string_view preserved = {});

}  // namespace lanecheck
