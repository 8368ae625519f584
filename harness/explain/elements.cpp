#include "harness/explain/elements.h"

#include <algorithm>
#include <sstream>

#include "harness/text_format.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

using Box = std::vector<std::pair<int64_t, int64_t>>;  // first and last, by axis

void merge_along_axis(size_t axis, std::vector<Box>& boxes) {
  std::map<Box, std::vector<Range>> by_other_axes;
  for (Box& box : boxes) {
    const auto [first, last] = std::exchange(box[axis], {});
    by_other_axes[box].push_back({first, last + 1});
  }
  boxes.clear();
  for (const auto& [box, ranges] : by_other_axes) {
    for (const Range& range : merge_ranges(ranges))
      boxes.emplace_back(box)[axis] = {range.begin, range.end - 1};
  }
}

}  // namespace

Elements expand_element_ranges(const ElementRanges& ranges) {
  Elements elements;
  for (const auto& [name, tensor_ranges] : ranges) {
    for (const Range& range : tensor_ranges) {
      for (int64_t index = range.begin; index < range.end; ++index) elements[name].push_back(index);
    }
  }
  return elements;
}

ElementRanges compress_into_ranges(const Elements& elements) {
  ElementRanges ranges;
  for (const auto& [name, indices] : elements) {
    if (!indices.empty()) ranges[name] = group_into_ranges(indices);
  }
  return ranges;
}

std::vector<std::string> format_boxes(const std::string& tensor, const Shape& shape,
                                      const std::vector<int64_t>& indices) {
  std::vector<Box> boxes;
  for (const int64_t index : indices) {
    Box& box = boxes.emplace_back();
    for (const int64_t coordinate : unravel_index(index, shape)) box.emplace_back(coordinate, coordinate);
  }
  for (size_t axis = shape.size(); axis-- > 0;) merge_along_axis(axis, boxes);
  std::ranges::sort(boxes);

  std::vector<std::string> names;
  for (const Box& box : boxes) {
    std::vector<std::string> intervals;
    for (const auto& [first, last] : box) intervals.push_back(format_range({first, last + 1}));
    names.push_back(fmt::format("{}[{}]", tensor, fmt::join(intervals, ",")));
  }
  return names;
}

NamedElement parse_element(const std::string& text) {
  std::istringstream stream(text);
  NamedElement element;
  std::getline(stream, element.tensor, '[');
  char separator = ',';
  while (separator == ',' && stream >> element.coordinates.emplace_back() >> separator) {
  }
  require(stream && separator == ']' && !(stream >> separator),
          "--at is {:?}; it must name one element, such as 'q_out[0,0,16]'", text);
  return element;
}

}  // namespace lanecheck
