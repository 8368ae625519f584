#include "harness/diagnosis/clusters.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "harness/text_format.h"
#include "reference/numerics/convert.h"

namespace lanecheck::diagnosis {
namespace {

std::vector<int64_t> find_set_indices(const std::vector<bool>& flags) {
  std::vector<int64_t> indices;
  for (int64_t i = 0; i < std::ssize(flags); ++i) {
    if (flags[i]) indices.push_back(i);
  }
  return indices;
}

bool is_periodic(const std::vector<Range>& runs) {
  const int64_t period = runs[1].begin - runs[0].begin;
  for (size_t i = 1; i < runs.size(); ++i) {
    if (runs[i].begin - runs[i - 1].begin != period || runs[i].size() != runs[0].size()) return false;
  }
  return true;
}

}  // namespace

std::string format_index_set(std::string_view noun, const std::vector<int64_t>& indices) {
  constexpr size_t kMaxRunCount = 6;
  const std::vector<Range> runs = group_into_ranges(indices);
  const std::vector<std::string> items = format_ranges(runs);

  if (items.size() == 1) return fmt::format("{}{} {}", noun, indices.size() > 1 ? "s" : "", items.front());
  if (items.size() <= kMaxRunCount)
    return fmt::format("{}s {} and {}", noun, fmt::join(items.begin(), items.end() - 1, ", "), items.back());
  if (is_periodic(runs))
    return fmt::format("{}s {}, {}, {} ... {}", noun, items[0], items[1], items[2], items.back());
  return fmt::format("{} {}s from {} to {}", indices.size(), noun, indices.front(), indices.back());
}

std::string format_index_formula(const IndexMap& map) {
  if (map.empty()) return "";
  const auto fits = [&](const std::function<int64_t(int64_t)>& formula) {
    return std::ranges::all_of(map, [&](const auto& entry) { return formula(entry.first) == entry.second; });
  };
  const auto [last, used] = *map.rbegin();
  if (fits([&](int64_t i) { return i + used - last; }))
    return last == used ? "" : fmt::format(", off by {:+}", used - last);
  if (fits([&](int64_t) { return used; })) return fmt::format(", always {}", used);
  if (map.size() < 3) return "";
  if (fits([&](int64_t i) { return last + used - i; })) return ", in reverse order";
  if (fits([&](int64_t i) { return i ^ last ^ used; })) return fmt::format(", XOR {}", last ^ used);
  if (fits([&](int64_t i) { return std::min(i, used); })) return fmt::format(", clamped to {}", used);
  // Every small constant, and then the powers of two.
  for (int64_t k = 2; k <= std::max(last, used); k = k < 512 ? k + 1 : 2 * k) {
    if (fits([&](int64_t i) { return i % k; })) return fmt::format(", modulo {}", k);
    if (fits([&](int64_t i) { return i / k; })) return fmt::format(", divided by {}", k);
    if (fits([&](int64_t i) { return i * k; })) return fmt::format(", times {}", k);
    if (fits([&](int64_t i) { return i / k * k; }))
      return fmt::format(", rounded down to a multiple of {}", k);
  }
  for (const DType dtype : {DType::bf16, DType::f16}) {
    if (fits([&](int64_t i) {
          return std::llround(round_to(dtype, static_cast<double>(i), Overflow::saturate));
        }))
      return fmt::format(", rounded to {}", get_name(dtype));
  }
  return "";
}

std::string format_index_map(std::string_view noun, const IndexMap& map) {
  constexpr size_t kMaxListedCount = 10;
  std::vector<std::string> changes;
  for (const auto& [index, used] : map) {
    if (index != used)
      changes.push_back(fmt::format("{} {}as {}", index, changes.empty() ? "acts " : "", used));
  }
  return fmt::format("{}\n{} {}", format_index_formula(map), noun,
                     join_truncated(std::move(changes), kMaxListedCount));
}

ErrorCluster::ErrorCluster(const FailingSlice& slice) {
  std::vector<bool> in_row(slice.count_rows());
  std::vector<bool> in_segment(slice.segment_count);
  std::vector<bool> in_channel(slice.channel_count);
  for (const int64_t i : slice.wrong_indices)
    in_row[slice.get_row(i)] = in_segment[slice.get_segment(i)] = in_channel[slice.get_channel(i)] = true;
  rows = find_set_indices(in_row);
  segments = find_set_indices(in_segment);
  channels = find_set_indices(in_channel);
}

std::string format_error_location(const FailingSlice& slice) {
  const ErrorCluster cluster(slice);
  const SliceAxes& axes = slice.axes;
  const auto format_axis = [](const std::string& name, const std::vector<int64_t>& indices, int64_t size) {
    return std::ssize(indices) < size ? format_index_set(name, indices) : "every " + name;
  };
  std::vector<std::string> parts;
  if (std::ssize(cluster.channels) < slice.channel_count || axes.segment.empty())
    parts.push_back(format_axis(axes.channel, cluster.channels, slice.channel_count));
  if (!axes.segment.empty())
    parts.push_back(format_axis(axes.segment, cluster.segments, slice.segment_count));
  if (!slice.part.empty()) parts.push_back(slice.part);
  std::string text = fmt::format("in {}", fmt::join(parts, " of "));
  if (std::ssize(cluster.rows) == slice.count_rows()) return text;
  std::vector<int64_t> coordinates = cluster.rows;
  for (int64_t& row : coordinates) row = slice.row_coordinates[row];
  return text + ", at " + format_index_set(axes.row, coordinates);
}

std::string format_error_statistics(const FailingSlice& slice) {
  int64_t nonfinite_count = 0;
  int64_t zero_count = 0;
  int64_t toward_zero_count = 0;
  std::vector<double> ulps;
  for (const int64_t i : slice.wrong_indices) {
    const double actual = slice.actual.get_value(i);
    const double error = std::abs(actual - slice.get_reference_value(i)) /
                         get_ulp(slice.actual.get_dtype(), slice.get_reference_value(i));
    if (!std::isfinite(actual)) {
      ++nonfinite_count;
    } else if (actual == 0) {
      ++zero_count;
    } else if (std::isfinite(error)) {
      ulps.push_back(error);
      if (std::abs(actual) < std::abs(slice.get_reference_value(i))) ++toward_zero_count;
    }
  }

  std::vector<std::string> statistics{fmt::format("{:.3g}% of the elements there are wrong",
                                                  100.0 * static_cast<double>(slice.wrong_indices.size()) /
                                                      static_cast<double>(ErrorCluster(slice).size()))};
  if (nonfinite_count > 0) statistics.push_back(fmt::format("{} are NaN or infinite", nonfinite_count));
  if (zero_count > 0) statistics.push_back(fmt::format("{} are zero", zero_count));
  if (!ulps.empty()) {
    std::ranges::sort(ulps);
    statistics.push_back(
        fmt::format("{} are off by a median of {:.3g} ulp and at most {:.3g}, {} of them toward zero",
                    ulps.size(), ulps[ulps.size() / 2], ulps.back(), toward_zero_count));
  }
  return fmt::format("{} {}: {}", slice.output, format_error_location(slice), fmt::join(statistics, "; "));
}

}  // namespace lanecheck::diagnosis
