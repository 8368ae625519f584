#pragma once

#include <cmath>

#include "harness/verdict/result.h"

// Checks an output's written elements against the oracle's bounds. See docs/bounds.md.
namespace lanecheck {

inline bool is_within_bound(const Bound& bound, double value) {
  return std::isnan(value) ? bound.may_be_nan : value >= bound.low && value <= bound.high;
}

Difference find_bound_violations(const Output& output, const Tensor& actual,
                                 const std::vector<Bound>& bounds);

// The largest error as a fraction of the bound's extent on that side, both measured from the nearest value
// of the output's type. Elements whose bound contains only that value are ignored.
double compute_bound_usage(const Output& output, const Tensor& actual, const std::vector<Bound>& bounds);

// The RMS of the bounds' radii over the RMS of the values; 0 if those are all 0.
double compute_bound_width(const std::vector<Bound>& bounds);

// Tests the mean signed error, which reveals truncation even if every element is within its bound.
Difference check_bias(const Output& output, const Tensor& actual, const std::vector<Bound>& bounds);

// For an output that is within its bound: the reason why that is inconclusive, if zeros would also pass for
// some row. Empty otherwise.
std::string check_vacuous_bound(const Output& output, const Tensor& actual, const std::vector<Bound>& bounds);

// Sets the verdict to `skipped`, with `reason` and advice on how to narrow the bound.
void mark_inconclusive(const ValidatedCall& validated_call, const std::string& reason, Result& result);

}  // namespace lanecheck
