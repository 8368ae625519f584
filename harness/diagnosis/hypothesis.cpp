#include "harness/diagnosis/hypothesis.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "reference/numerics/convert.h"

namespace lanecheck::diagnosis {

Bound make_bound_around(double value, double radius, DType dtype) {
  if (!std::isfinite(value + radius)) return make_unbounded();
  const Overflow overflow = is_quantized(dtype) ? Overflow::saturate : Overflow::ieee;
  // An infinite systematic error excludes the element from the bias test.
  return {value, static_cast<float>(round_to(dtype, value - radius, overflow)),
          static_cast<float>(round_to(dtype, value + radius, overflow)), INFINITY, false};
}

double get_radius(const Bound& bound, DType dtype) {
  return static_cast<double>(bound.high) - bound.low + get_ulp(dtype, bound.value) / 2;
}

std::vector<double> compute_segment_ulps(const FailingSlice& slice) {
  std::vector<double> ulps(slice.actual.size() / slice.channel_count);
  const DType dtype = is_quantized(slice.actual.get_dtype()) ? DType::bf16 : slice.actual.get_dtype();
  if (!slice.is_rotated) return ulps;
  slice.for_each_index([&](int64_t i) {
    double& ulp = ulps[i / slice.channel_count];
    if (std::isfinite(slice.get_reference_value(i)))
      ulp = std::max(ulp, get_ulp(dtype, slice.get_reference_value(i)));
  });
  return ulps;
}

void ErrorFit::add_element(const FailingSlice& slice, int64_t index, double predicted, double independence) {
  const DType dtype = slice.actual.get_dtype();
  if (is_quantized(dtype)) predicted = std::clamp(predicted, -get_max_finite(dtype), get_max_finite(dtype));
  const double actual = slice.actual.get_value(index);
  const double reference = slice.get_reference_value(index);
  const double noise = get_radius(slice.get_bound(index), dtype) + get_ulp(dtype, actual);
  if (!std::isfinite(actual + reference + predicted + noise)) return;
  sample_count_ += independence;
  errors_ += std::pow((actual - reference) / noise, 2);
  changes_ += std::pow((predicted - reference) / noise, 2);
  residuals_ += std::pow((actual - predicted) / noise, 2);
}

double ErrorFit::get_evidence() const {
  constexpr double kSlopeTolerance = 0.1;
  constexpr double kDeviations = 4;
  constexpr double kMinResidual = 1e-4;  // per sample; a closer prediction is no further evidence
  const double slope = (errors_ + changes_ - residuals_) / (2 * changes_);
  const double slope_deviation = std::sqrt(residuals_ / sample_count_ / changes_);
  if (!(std::abs(slope - 1) <= kSlopeTolerance + kDeviations * slope_deviation)) return 0;
  return sample_count_ / 2 * std::log(errors_ / (residuals_ + kMinResidual * sample_count_));
}

double round_to_digits(double estimate, int digit_count) {
  const std::string text = fmt::format("{:.{}g}", estimate, digit_count);
  std::from_chars(text.data(), text.data() + text.size(), estimate);  // strtod would depend on the locale
  return estimate;
}

}  // namespace lanecheck::diagnosis
