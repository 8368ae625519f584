#include "harness/verdict/bound_check.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <span>
#include <utility>

#include "harness/verdict/compare.h"
#include "harness/verdict/ulp_bias.h"
#include "reference/numerics/convert.h"

namespace lanecheck {
namespace {

// A set of magnitudes, with open addressing. It is many times faster than a sort or std::unordered_set.
class MagnitudeSet {
 public:
  explicit MagnitudeSet(int64_t max_count) : entries_(max_count + max_count / 2 + 1, kEmpty) {}

  void prefetch_entry(double magnitude) const { __builtin_prefetch(&entries_[get_home_index(magnitude)]); }

  // Returns whether the magnitude is new.
  bool insert(double magnitude) {
    size_t index = get_home_index(magnitude);
    while (entries_[index] != kEmpty && entries_[index] != magnitude)
      index = index + 1 < entries_.size() ? index + 1 : 0;
    return std::exchange(entries_[index], magnitude) == kEmpty;
  }

 private:
  static constexpr double kEmpty = -1;

  size_t get_home_index(double magnitude) const {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    const auto bits = std::bit_cast<uint64_t>(magnitude);
    const uint64_t hash = (bits ^ bits >> 32) * kGoldenRatio;
    return static_cast<size_t>(static_cast<unsigned __int128>(hash) * entries_.size() >> 64);
  }

  std::vector<double> entries_;
};

BiasEstimate estimate_mean_bias(const Output& output, const Tensor& actual,
                                const std::vector<Bound>& bounds) {
  // Truncation has a bias of 0.5 ulp and rounding has none, so the limit is halfway.
  constexpr double kLimit = 0.25;
  constexpr int64_t kPrefetchDistance = 8;

  MagnitudeSet magnitudes(
      std::ranges::count_if(bounds, [](const Bound& bound) { return bound.high > bound.low; }));
  int64_t sample_count = 0;
  // Weighted sums, in ulps.
  double total_weight = 0;
  double sum = 0;
  double squares = 0;
  double systematic_error = 0;
  for (int64_t i = 0; i < actual.size(); ++i) {
    const Bound& bound = bounds[i];
    const double width = static_cast<double>(bound.high) - bound.low;
    if (!(width > 0)) continue;
    if (i + kPrefetchDistance < actual.size())
      magnitudes.prefetch_entry(std::abs(bounds[i + kPrefetchDistance].value));
    const double element = actual.get_value(i);
    // Equal values repeat one rounding, so they count once.
    if (!std::isfinite(width + bound.value + bound.systematic_error + element) ||
        !magnitudes.insert(std::abs(bound.value)))
      continue;
    const double nearest = round_to(output.dtype, bound.value, Overflow::saturate);
    const double ulp = get_ulp(output.dtype, nearest);
    const double error = (element - nearest) * std::copysign(1.0, bound.value) / ulp;
    const double weight = std::pow(ulp / width, 2);
    ++sample_count;
    total_weight += weight;
    sum += weight * error;
    squares += std::pow(weight * error, 2);
    systematic_error += weight * bound.systematic_error / ulp;
  }
  if (sample_count == 0) return {0, kLimit, 0};
  return {sum / total_weight,
          kLimit + (std::abs(systematic_error) + kBiasDeviations * std::sqrt(squares)) / total_weight,
          sample_count};
}

double compute_relative_radius(std::span<const Bound> bounds) {
  double radii = 0;
  double values = 0;
  for (const Bound& bound : bounds) {
    const double radius = (static_cast<double>(bound.high) - bound.low) / 2;
    if (!std::isfinite(radius + bound.value)) continue;
    radii += radius * radius;
    values += bound.value * bound.value;
  }
  return values > 0 ? std::sqrt(radii / values) : 0;
}

// Whether enough values are far enough from 0 that an output of zeros is wrong.
bool has_significant_values(DType dtype, std::span<const Bound> bounds) {
  // A few values can be near 0 by chance.
  constexpr int kMinValueCount = 8;
  constexpr double kCancellationRatio = 0x1p-20;
  const double zero_threshold = 4 * std::max<double>(get_ulp(dtype, 0), FLT_MIN);
  return std::ranges::count_if(bounds, [&](const Bound& bound) {
           const double width = std::min<double>(bound.high - bound.low, get_max_finite(dtype));
           return std::isfinite(bound.value) &&
                  std::abs(bound.value) > std::max(zero_threshold, kCancellationRatio * width);
         }) >= kMinValueCount;
}

bool accepts_false_zeros(DType dtype, std::span<const Bound> bounds) {
  return std::ranges::all_of(
             bounds,
             [](const Bound& bound) { return !std::isfinite(bound.value) || is_within_bound(bound, 0); }) &&
         has_significant_values(dtype, bounds);
}

// The indices of the runs of `length` elements that satisfy `predicate`.
template <class Predicate>
std::vector<int64_t> find_runs(std::span<const Bound> bounds, int64_t length, Predicate predicate) {
  std::vector<int64_t> indices;
  for (int64_t index = 0; index * length < std::ssize(bounds); ++index) {
    if (predicate(bounds.subspan(index * length, length))) indices.push_back(index);
  }
  return indices;
}

std::string get_axis_name(const Output& output, size_t axis) {
  return axis < output.axes.size() ? output.axes[axis].name : "row";
}

// "2 of its 5 tokens from token 3 on"
std::string format_rows(const Output& output, const std::vector<int64_t>& rows) {
  return fmt::format("{0} of its {1} {2}s from {2} {3} on", rows.size(), output.written.get_shape()[0],
                     get_axis_name(output, 0), rows.front());
}

// For an output with error groups. The bound must exclude zeros for each group separately.
std::string check_group_bound_width(const Output& output, const std::vector<Bound>& bounds) {
  const Shape shape = output.written.get_shape();
  const int64_t groups_per_row = shape[1] / output.error_group_size;
  const std::vector<int64_t> groups =
      find_runs(bounds, output.error_group_size,
                [&](std::span<const Bound> group) { return accepts_false_zeros(output.dtype, group); });
  if (!groups.empty()) {
    return fmt::format(
        "the bound is too wide to judge {0}: zeros would pass too, for {1} of its {2} {3}s from {3} {4} of "
        "{5} {6} on",
        output.name, groups.size(), shape[0] * groups_per_row, get_axis_name(output, 1),
        groups.front() % groups_per_row, get_axis_name(output, 0), groups.front() / groups_per_row);
  }
  const std::vector<int64_t> rows = find_runs(bounds, shape[1], [&](std::span<const Bound> row) {
    return compute_relative_radius(row) > 1 && has_significant_values(output.dtype, row);
  });
  if (rows.empty()) return {};
  return fmt::format("the bound is too wide to judge {}: its radius exceeds the values, for {}", output.name,
                     format_rows(output, rows));
}

}  // namespace

Difference find_bound_violations(const Output& output, const Tensor& actual,
                                 const std::vector<Bound>& bounds) {
  Difference difference{output.name, "written elements are outside the bound", 0, actual.size()};
  ErrorMapBuilder error_map(output.written.get_shape());
  for (int64_t i = 0; i < actual.size(); ++i) {
    const Bound& bound = bounds.at(i);
    if (is_within_bound(bound, actual.get_value(i))) continue;
    error_map.mark_error(i);
    if (++difference.count > static_cast<int64_t>(Difference::kMaxListedCount)) continue;
    difference.examples.push_back(
        {unravel_index(output.written.get_flat_index(i), output.shape), format_element(actual, i),
         fmt::format("{:.9g}, stored as {:.9g} to {:.9g}", bound.value, bound.low, bound.high)});
  }
  difference.map = error_map.build_map();
  return difference;
}

double compute_bound_usage(const Output& output, const Tensor& actual, const std::vector<Bound>& bounds) {
  double maximum = 0;
  for (int64_t i = 0; i < actual.size(); ++i) {
    const double element = actual.get_value(i);
    if (element == bounds[i].value) continue;
    const double nearest = round_to(output.dtype, bounds[i].value, Overflow::saturate);
    const double error = element - nearest;
    const double fraction = error / ((error > 0 ? bounds[i].high : bounds[i].low) - nearest);
    if (std::isfinite(fraction)) maximum = std::max(maximum, fraction);
  }
  return maximum;
}

double compute_bound_width(const std::vector<Bound>& bounds) { return compute_relative_radius(bounds); }

Difference check_bias(const Output& output, const Tensor& actual, const std::vector<Bound>& bounds) {
  const auto exceeds_limit = [](const BiasEstimate& bias) { return std::abs(bias.ulps) > bias.limit; };
  BiasEstimate bias = estimate_mean_bias(output, actual, bounds);
  if (!exceeds_limit(bias)) bias = estimate_ulp_bias(output, actual, bounds).value_or(bias);
  if (!exceeds_limit(bias)) {
    const int64_t count = std::ranges::count_if(bounds, &Bound::is_rejected);
    return {output.name, count > 0 ? "written elements are biased" : "", count, actual.size()};
  }
  return {output.name,
          fmt::format("written elements have a mean error {} zero of {:.2f} ulp; the limit is {:.2f} ulp",
                      bias.ulps < 0 ? "toward" : "away from", std::abs(bias.ulps), bias.limit),
          bias.element_count, actual.size()};
}

std::string check_vacuous_bound(const Output& output, const Tensor& actual,
                                const std::vector<Bound>& bounds) {
  if (output.error_group_size > 0) return check_group_bound_width(output, bounds);
  const Shape shape = output.written.get_shape();
  const std::vector<int64_t> rows = find_runs(
      bounds, shape[1], [&](std::span<const Bound> row) { return accepts_false_zeros(output.dtype, row); });
  if (rows.empty()) return {};

  const Tensor zeroed = actual.make_copy();
  for (const int64_t row : rows) {
    for (int64_t i = row * shape[1]; i < (row + 1) * shape[1]; ++i) zeroed.set_bits(i, 0);
  }
  if (check_bias(output, zeroed, bounds).count > 0) return {};
  return fmt::format("the bound is too wide to judge {}: zeros would pass too, for {}", output.name,
                     format_rows(output, rows));
}

void mark_inconclusive(const ValidatedCall& validated_call, const std::string& reason, Result& result) {
  std::vector<std::string> caches;
  for (const std::string& name : result.unchecked) {
    if (validated_call.find_output(name).kind == Output::Kind::partial_overwrite) caches.push_back(name);
  }
  result.verdict = Verdict::skipped;

  std::vector<std::string> advice;
  if (!caches.empty()) advice.push_back(fmt::format("record {} as outputs", fmt::join(caches, " and ")));
  const std::string& operator_advice = validated_call.get_operator().wide_bound_advice;
  advice.push_back(operator_advice.empty() ? "use data that does not cancel" : operator_advice);
  result.reason = fmt::format("{}; {}", reason, fmt::join(advice, ", or "));
}

}  // namespace lanecheck
