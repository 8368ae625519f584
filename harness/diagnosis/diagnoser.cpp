#include "harness/diagnosis/diagnoser.h"

#include <fmt/ranges.h>

#include <ranges>

#include "harness/diagnosis/mismatch_context.h"

namespace lanecheck::diagnosis {
namespace {

// The first axis gives the rows and the last one the channels. Any axes between them form the segments.
OutputSlice make_slice(const Output& output) {
  std::vector<NamedAxis> axes = output.axes;
  if (axes.empty()) axes.push_back({"element", output.written.size()});
  if (axes.size() == 1) axes.insert(axes.begin(), {"row", 1});
  const auto middle_axes = std::span(axes).subspan(1, axes.size() - 2);
  int64_t segment_count = 1;
  for (const NamedAxis& axis : middle_axes) segment_count *= axis.size;
  return {.output = output.name,
          .axes = {axes.front().name,
                   fmt::to_string(fmt::join(middle_axes | std::views::transform(&NamedAxis::name), "/")),
                   axes.back().name},
          .row_coordinates = make_indices(axes.front().size),
          .segment_count = segment_count,
          .channel_count = axes.back().size};
}

}  // namespace

std::vector<OutputSlice> list_output_slices(const ValidatedCall& validated_call) {
  return validated_call.get_outputs() | std::views::transform(make_slice) | std::ranges::to<std::vector>();
}

}  // namespace lanecheck::diagnosis
