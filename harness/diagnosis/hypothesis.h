#pragma once

#include <cmath>

#include "harness/diagnosis/mismatch_context.h"

namespace lanecheck::diagnosis {

// A named fault is a special case of some general form, so the two do not tie: the earlier rank wins.
enum class Rank { named, parameter, fitted, unwritten, general };

// The bound that one of a hypothesis's calls gives for an element of the output under test.
using CallPrediction = std::function<Bound(int64_t index, size_t call)>;
// The bound of an element if the hypothesis is true.
using ElementPredictor =
    std::function<Bound(const FailingSlice& slice, int64_t index, const CallPrediction& expected)>;

// A possible fault, described by how to compute the output that it would give.
struct Hypothesis {
  std::string kind;
  std::string text;
  Rank rank = Rank::named;
  // The calls that the kernel computed in effect; the first gives the footprints. May be empty.
  std::vector<Call> calls{};
  ElementPredictor predictor{};     // by default, what the first call gives
  bool is_predictor_exact = false;  // with no calls: it gives single values, not bounds
  Tensors actual_outputs{};         // outputs to compare instead of the observed ones
  std::string undefined_reason{};   // follows "the other 12", if `predictor` leaves elements undefined
  bool is_bound_only = false;       // no recipe models it, so only the calls' bounds apply
  bool explains_unexpected_writes = false;
  std::vector<LaneExchange> exchanges{};
  // One of many that are tried, so it must also explain the errors: see ErrorFit.
  bool needs_evidence = false;
  int64_t parameter_count = 0;  // of values that were fitted to the outputs
  bool is_symptom = false;      // many faults give such outputs, so it is at most `likely`
};

// How a hypothesis reproduces the failing slices.
struct MatchResult {
  bool exact = false;            // bit for bit under a recipe; otherwise within its own bound
  int64_t reproduced_count = 0;  // of the elements that the verdict counted as wrong
  int64_t undefined_count = 0;   // of the same
  double evidence = 0;           // from ErrorFit, if the hypothesis needs it
};

// Nothing unless the hypothesis reproduces every element that it defines, and explains all unexpected writes.
std::optional<MatchResult> evaluate_hypothesis(const MismatchContext& context, const Hypothesis& hypothesis);

// Regresses the observed errors on the predicted ones. A tolerance alone would accept any prediction for
// errors that are about as small as it is.
class ErrorFit {
 public:
  // `independence` is below 1 if several elements show the same error.
  void add_element(const FailingSlice& slice, int64_t index, double predicted, double independence = 1);
  // The log-likelihood ratio of the prediction to the formula's value. 0 unless the slope is near 1.
  double get_evidence() const;

 private:
  double sample_count_ = 0;
  // Weighted sums of squares.
  double errors_ = 0;
  double changes_ = 0;
  double residuals_ = 0;
};
inline constexpr double kLikelyEvidence = 8;
inline constexpr double kConfirmedEvidence = 20;

inline Bound make_exact_bound(double value) {
  return {value, static_cast<float>(value), static_cast<float>(value), 0, std::isnan(value)};
}

// For an element that the hypothesis leaves undefined.
inline Bound make_unbounded() { return {NAN, -INFINITY, INFINITY, NAN, true}; }
inline bool is_unbounded(const Bound& bound) {
  return std::isnan(bound.systematic_error) && bound.low == -INFINITY && bound.high == INFINITY;
}

// The stored values within `radius` of a value before its rounding.
Bound make_bound_around(double value, double radius, DType dtype);
// How far from its value an element may have been before its rounding.
double get_radius(const Bound& bound, DType dtype);
// For each segment of a rotated slice, by index / channel_count, the ulp of its largest value. Under another
// factor the products round differently, and where they cancel that is far more than the result's ulp.
std::vector<double> compute_segment_ulps(const FailingSlice& slice);

// The constant with `digit_count` significant decimal digits that is nearest to an estimate.
double round_to_digits(double estimate, int digit_count);

}  // namespace lanecheck::diagnosis
