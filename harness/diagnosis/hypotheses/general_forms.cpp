#include <fmt/ranges.h>

#include <algorithm>

#include "harness/diagnosis/clusters.h"
#include "harness/diagnosis/hypotheses/hypotheses.h"
#include "harness/text_format.h"
#include "harness/verdict/bound_check.h"
#include "reference/numerics/convert.h"
#include "reference/parallel.h"

namespace lanecheck::diagnosis {
namespace {

// A partition of a slice's elements into groups of one size, by some of their three coordinates.
struct Grouping {
  bool by_row;
  bool by_segment;
  bool by_channel;

  int64_t count_groups(const OutputSlice& slice) const {
    return (by_row ? slice.count_rows() : 1) * (by_segment ? slice.segment_count : 1) *
           (by_channel ? slice.channel_count : 1);
  }
  int64_t count_members(const OutputSlice& slice) const {
    return (by_row ? 1 : slice.count_rows()) * (by_segment ? 1 : slice.segment_count) *
           (by_channel ? 1 : slice.channel_count);
  }

  int64_t get_index(const OutputSlice& slice, int64_t group, int64_t member) const {
    const auto pop_coordinate = [&](bool from_group, int64_t size) {
      int64_t& number = from_group ? group : member;
      return std::exchange(number, number / size) % size;
    };
    const int64_t channel = pop_coordinate(by_channel, slice.channel_count);
    const int64_t segment = pop_coordinate(by_segment, slice.segment_count);
    return slice.get_index(pop_coordinate(by_row, slice.count_rows()), segment, channel);
  }

  // The group and the member.
  std::pair<int64_t, int64_t> locate_element(const OutputSlice& slice, int64_t index) const {
    std::pair<int64_t, int64_t> location{0, 0};
    const auto push_coordinate = [&](bool in_group, int64_t size, int64_t coordinate) {
      int64_t& number = in_group ? location.first : location.second;
      number = number * size + coordinate;
    };
    push_coordinate(by_row, slice.count_rows(), slice.get_row(index));
    push_coordinate(by_segment, slice.segment_count, slice.get_segment(index));
    push_coordinate(by_channel, slice.channel_count, slice.get_channel(index));
    return location;
  }

  // "head and token", for example. Empty if the slice lacks one of the axes.
  std::string format_axes(const SliceAxes& axes) const {
    if (by_segment && axes.segment.empty()) return "";
    std::vector<std::string> names;
    if (by_segment) names.push_back(axes.segment);
    if (by_row) names.push_back(axes.row);
    if (by_channel) names.push_back(axes.channel);
    return names.empty() ? "tensor" : fmt::to_string(fmt::join(names, " and "));
  }

  std::string format_name(const OutputSlice& slice, int64_t group) const {
    const int64_t first = get_index(slice, group, 0);
    std::vector<std::string> items;
    if (by_row)
      items.push_back(fmt::format("{} {}", slice.axes.row, slice.row_coordinates[slice.get_row(first)]));
    if (by_segment) items.push_back(fmt::format("{} {}", slice.axes.segment, slice.get_segment(first)));
    if (by_channel) items.push_back(fmt::format("{} {}", slice.axes.channel, slice.get_channel(first)));
    return items.empty() ? "all" : fmt::format("{}", fmt::join(items, " "));
  }

  std::vector<int64_t> count_errors_by_group(const FailingSlice& slice) const {
    std::vector<int64_t> counts(count_groups(slice));
    for (const int64_t i : slice.wrong_indices) ++counts[locate_element(slice, i).first];
    return counts;
  }
};

// The fewest unknowns first.
constexpr std::array<Grouping, 6> kGroupings{{{false, false, false},
                                              {false, true, false},
                                              {true, false, false},
                                              {false, false, true},
                                              {true, true, false},
                                              {false, true, true}}};

std::string format_axes(const HypothesisTester& tester, const Grouping& grouping) {
  return grouping.format_axes(tester.context.get_failing_slices().front().axes);
}

// An unknown that is inferred from fewer elements could be fitted to noise.
constexpr int64_t kMinMemberCount = 4;
constexpr int64_t kCancellationInterval = 4096;  // elements

// Lists the first few groups for which `format_group` returns a text.
template <class T, class Describe>
std::string list_changes(const FailingSlice& slice, const std::vector<T>& values, Describe format_group) {
  constexpr size_t kMaxListedCount = 6;
  std::vector<std::string> items;
  for (int64_t group = 0; group < std::ssize(values); ++group) {
    const std::string item = format_group(group, values[group]);
    if (!item.empty()) items.push_back(item);
  }
  return fmt::format("\n{}{}: {}", slice.output, slice.part.empty() ? "" : " (" + slice.part + ")",
                     join_truncated(std::move(items), kMaxListedCount));
}

// For each group, the group whose correct values it contains. Empty if some group has no source.
std::vector<int64_t> infer_sources(const FailingSlice& slice, const Grouping& grouping) {
  constexpr int64_t kMaxComparisons = int64_t{1} << 26;
  const int64_t group_count = grouping.count_groups(slice);
  const int64_t member_count = grouping.count_members(slice);
  const std::vector<int64_t> wrong_counts = grouping.count_errors_by_group(slice);
  const auto matches_source = [&](int64_t group, int64_t source) {
    for (int64_t member = 0; member < member_count; ++member) {
      if (!is_within_bound(slice.get_bound(grouping.get_index(slice, source, member)),
                           slice.actual.get_value(grouping.get_index(slice, group, member))))
        return false;
    }
    return true;
  };

  std::vector<int64_t> sources = make_indices(group_count);
  int64_t comparison_count = 0;
  int64_t distance = 0;
  for (int64_t group = 0; group < group_count; ++group) {
    if (wrong_counts[group] == 0) continue;
    throw_if_cancelled();
    // A constant, such as a flushed zero, does not show where it came from.
    const auto get_value = [&](int64_t member) {
      return slice.actual.get_value(grouping.get_index(slice, group, member));
    };
    int64_t equal_count = 1;
    while (equal_count < member_count && !(std::abs(get_value(equal_count) - get_value(0)) > 0))
      ++equal_count;
    if (member_count > 1 && equal_count == member_count) return {};
    // The previous group's distance is the best guess.
    int64_t attempt_count = 0;
    while (attempt_count < group_count &&
           !matches_source(group, (group + distance + attempt_count) % group_count))
      ++attempt_count;
    comparison_count += attempt_count;
    if (attempt_count == group_count || comparison_count > kMaxComparisons) return {};
    distance = (distance + attempt_count) % group_count;
    sources[group] = (group + distance) % group_count;
  }
  const bool one_to_one = std::ssize(std::set(sources.begin(), sources.end())) == group_count;
  return member_count >= kMinMemberCount || one_to_one ? sources : std::vector<int64_t>();
}

bool test_permutation(HypothesisTester& tester, const Grouping& grouping) {
  std::map<const FailingSlice*, std::vector<int64_t>> sources;
  std::string text =
      fmt::format("the correct values are stored at another {}", format_axes(tester, grouping));
  for (const FailingSlice& slice : tester.context.get_failing_slices()) {
    sources[&slice] = infer_sources(slice, grouping);
    if (slice.wrong_indices.empty() || sources.at(&slice).empty()) return false;
    IndexMap map;
    for (const int64_t source : sources.at(&slice)) map.emplace(std::ssize(map), source);
    if (sources.size() == 1) text += format_index_formula(map);
    text += list_changes(slice, sources.at(&slice), [&](int64_t group, int64_t source) {
      return group == source
                 ? ""
                 : grouping.format_name(slice, group) + " holds " + grouping.format_name(slice, source);
    });
  }
  return tester.test_hypothesis(
      {.kind = "permuted",
       .text = text,
       .rank = Rank::general,
       .predictor = [&](const FailingSlice& slice, int64_t i, const CallPrediction&) {
         const auto [group, member] = grouping.locate_element(slice, i);
         return slice.get_bound(grouping.get_index(slice, sources.at(&slice)[group], member));
       }});
}

struct FactorFit {
  double factor;            // NaN if the group has too few usable elements
  double error_squares;     // of the ratios around 1
  double residual_squares;  // of the ratios around `factor`
  double weight_sum;
  int64_t element_count;
};

// Least squares over the ratios of actual to reference values, each weighted by how closely its bound fixes
// it.
FactorFit fit_factor(const FailingSlice& slice, const Grouping& grouping, int64_t group) {
  const DType dtype = slice.actual.get_dtype();
  double sum = 0;
  double squares = 0;
  double weights = 0;
  int64_t count = 0;
  for (int64_t member = 0; member < grouping.count_members(slice); ++member) {
    if (member % kCancellationInterval == 0) throw_if_cancelled();
    const int64_t i = grouping.get_index(slice, group, member);
    const Bound& bound = slice.get_bound(i);
    const double actual = slice.actual.get_value(i);
    const double error = actual / bound.value - 1;
    const double uncertainty =
        get_radius(bound, dtype) / std::abs(bound.value) + get_ulp(dtype, actual) / std::abs(actual);
    if (!std::isfinite(error + uncertainty) || std::abs(actual) >= get_max_finite(dtype)) continue;
    const double weight = 1 / (uncertainty * uncertainty);
    sum += weight * error;
    squares += weight * error * error;
    weights += weight;
    ++count;
  }
  return {count >= kMinMemberCount ? 1 + sum / weights : NAN, squares, squares - sum * sum / weights, weights,
          count};
}

// An F-test of whether each segment of each row has its own factor, which `factors` only averages.
bool has_factor_for_each_row(const FailingSlice& slice, const Grouping& grouping,
                             const std::vector<double>& factors) {
  constexpr Grouping kEachSegment{true, true, false};
  constexpr double kMaxVarianceRatio = 6;
  double between_squares = 0;
  double within_squares = 0;
  double segment_count = 0;
  double degrees_of_freedom = 0;
  for (int64_t segment = 0; segment < kEachSegment.count_groups(slice); ++segment) {
    const double common_factor =
        factors[grouping.locate_element(slice, kEachSegment.get_index(slice, segment, 0)).first];
    const FactorFit fit = fit_factor(slice, kEachSegment, segment);
    if (common_factor == 1 || std::isnan(fit.factor)) continue;
    between_squares += fit.weight_sum * std::pow(fit.factor - common_factor, 2);
    within_squares += fit.residual_squares;
    ++segment_count;
    degrees_of_freedom += static_cast<double>(fit.element_count - 1);
  }
  return between_squares * degrees_of_freedom > kMaxVarianceRatio * within_squares * segment_count;
}

bool test_factors(HypothesisTester& tester, const Grouping& grouping) {
  if (!tester.tests_generic_factors) return false;
  std::map<const FailingSlice*, std::vector<double>> factors;
  std::map<const FailingSlice*, std::vector<double>> ulps;
  std::string text =
      fmt::format("the values are off by one factor for each {}", format_axes(tester, grouping));
  int64_t factor_count = 0;
  double error_squares = 0;
  double residual_squares = 0;
  bool varies_by_row = grouping.by_row;
  for (const FailingSlice& slice : tester.context.get_failing_slices()) {
    const std::vector<int64_t> wrong_counts = grouping.count_errors_by_group(slice);
    const auto wrong_group_count =
        std::ranges::count_if(wrong_counts, [](int64_t count) { return count > 0; });
    // A factor near 1 would only widen the bound around a few isolated errors.
    if (4 * std::ssize(slice.wrong_indices) < wrong_group_count * grouping.count_members(slice)) return false;
    factor_count += wrong_group_count;
    varies_by_row = varies_by_row || (grouping.by_segment && slice.count_rows() == 1);

    std::vector<double>& group_factors = factors[&slice] = std::vector<double>(wrong_counts.size(), 1);
    for (int64_t group = 0; group < std::ssize(wrong_counts); ++group) {
      if (wrong_counts[group] == 0) continue;
      const FactorFit fit = fit_factor(slice, grouping, group);
      if (std::isnan(fit.factor) || fit.factor == 0) return false;
      group_factors[group] = fit.factor;
      error_squares += fit.error_squares;
      residual_squares += fit.residual_squares;
    }
    if (!grouping.by_row && !grouping.by_channel && has_factor_for_each_row(slice, grouping, group_factors))
      return false;
    ulps[&slice] = compute_segment_ulps(slice);
    text += list_changes(slice, group_factors, [&](int64_t group, double factor) {
      return factor == 1 ? "" : fmt::format("{} times {:.4g}", grouping.format_name(slice, group), factor);
    });
  }
  // The factors must rest on many more errors than there are factors, and account for most of their size.
  // The best factor for a truncated result leaves 0.28 of the squared error.
  constexpr int64_t kMinWrongCount = 16;
  constexpr double kMaxResidualShare = 0.2;
  if (tester.context.count_wrong_elements() < std::max(kMinWrongCount, kMinMemberCount * factor_count) ||
      residual_squares > kMaxResidualShare * error_squares)
    return false;

  return tester.test_hypothesis(
      {.kind = "scaled",
       .text = text + "\nthis describes the errors, and does not identify the faulty step",
       .rank = Rank::general,
       .predictor =
           [&](const FailingSlice& slice, int64_t i, const CallPrediction&) {
             const Bound& bound = slice.get_bound(i);
             const DType dtype = slice.actual.get_dtype();
             const double factor = factors.at(&slice)[grouping.locate_element(slice, i).first];
             if (factor == 1) return bound;
             // The factor itself is known only to one ulp.
             const double radius = get_radius(bound, dtype) + ulps.at(&slice)[i / slice.channel_count] +
                                   get_ulp(dtype, bound.value);
             return bound.may_be_nan
                        ? make_unbounded()
                        : make_bound_around(factor * bound.value, std::abs(factor) * radius, dtype);
           },
       // Any error in a per-row normalisation gives each row its own factor.
       .is_symptom = varies_by_row});
}

}  // namespace

void test_general_forms(HypothesisTester& tester) {
  const MismatchContext& context = tester.context;
  if (!tester.accepts_rank(Rank::general) || !context.violates_bound() ||
      context.count_wrong_elements() < kMinMemberCount)
    return;
  for (const auto test_form : {test_permutation, test_factors}) {
    for (const Grouping& grouping : kGroupings) {
      if (!format_axes(tester, grouping).empty() && test_form(tester, grouping)) break;
    }
  }
}

}  // namespace lanecheck::diagnosis
