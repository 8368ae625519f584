#include <algorithm>

#include "harness/diagnosis/hypothesis.h"
#include "harness/verdict/bound_check.h"
#include "harness/verdict/compare.h"
#include "reference/error.h"
#include "reference/parallel.h"

namespace lanecheck::diagnosis {
namespace {

using ValidatedCalls = std::vector<std::unique_ptr<ValidatedCall>>;
// What a call gives for an element of any output.
using PredictionSource = std::function<Bound(const std::string& output, int64_t index, size_t call)>;

bool has_same_footprint(const Output& first, const Output& second) {
  const int64_t columns = first.written.get_shape()[1];
  if (first.written.get_row_offsets() != second.written.get_row_offsets() ||
      first.written.get_shape() != second.written.get_shape())
    return false;
  for (int64_t i = 0; first.shape != second.shape && first.written.size() > 0 && i < columns; ++i) {
    if (first.written.get_flat_index(i) != second.written.get_flat_index(i)) return false;
  }
  return true;
}

bool is_nearer(double actual, double predicted, double observed, double reference) {
  constexpr double kMaxErrorRatio = 0.7;
  if (!std::isfinite(actual)) return std::isnan(actual) ? std::isnan(predicted) : predicted == actual;
  const double error =
      std::isfinite(observed - reference) ? std::abs(observed - reference) : std::abs(actual) / 4;
  return std::abs(actual - predicted) <= kMaxErrorRatio * error;
}

class HypothesisEvaluator {
 public:
  HypothesisEvaluator(const MismatchContext& context, const Hypothesis& hypothesis)
      : context_(context), hypothesis_(hypothesis) {}

  std::optional<MatchResult> evaluate_match() {
    try {
      for (const Call& call : hypothesis_.calls)
        validated_calls_.push_back(context_.criteria.op.validate_call(call, context_.criteria.target));
    } catch (const InvalidInputError&) {
      return std::nullopt;  // the hypothesis gives an invalid call
    }
    if (!collect_outputs()) return std::nullopt;
    if (validated_calls_.empty()) return compare_predictions({}, hypothesis_.is_predictor_exact);

    if (!hypothesis_.is_bound_only) {
      if (!run_prefilter()) return std::nullopt;
      for (const Recipe* recipe : list_recipes()) {
        if (const std::optional<MatchResult> match = compare_predictions(run_models(*recipe), /*exact=*/true))
          return match;
      }
    }
    // If the correct call's bound holds, a match with another bound is no evidence.
    if (!context_.violates_bound() && context_.outputs.unexpected_writes.empty()) return std::nullopt;
    std::vector<Bounds> bounds;
    for (const auto& validated_call : validated_calls_)
      bounds.push_back(validated_call->compute_bounds(actual_outputs_));
    return compare_predictions(
        [&](const std::string& output, int64_t i, size_t call) { return bounds[call].at(output)[i]; },
        /*exact=*/false);
  }

 private:
  const ValidatedCall& get_placement_call() const {
    return validated_calls_.empty() ? context_.validated_call : *validated_calls_.front();
  }

  // Reads the outputs at the hypothesis's footprints. Returns false if a write remains unexplained.
  bool collect_outputs() {
    const KernelOutputs& outputs = context_.outputs;
    const bool checks_unexpected_writes = !hypothesis_.explains_unexpected_writes;
    if (checks_unexpected_writes && outputs.unexpected_writes.size() > outputs.corrupted_outputs.size())
      return false;
    for (const Output& output : get_placement_call().get_outputs()) {
      const std::string& name = output.name;
      if (!outputs.written.contains(name)) continue;
      if (hypothesis_.actual_outputs.contains(name)) {
        actual_outputs_[name] = hypothesis_.actual_outputs.at(name);
      } else if (output.kind == Output::Kind::out_of_place ||
                 has_same_footprint(output, context_.validated_call.find_output(name))) {
        if (checks_unexpected_writes && outputs.corrupted_outputs.contains(name)) return false;
        actual_outputs_[name] = outputs.written.at(name).view_with_dtype(output.dtype);
      } else if (std::ranges::count(context_.get_failing_slices(), name, &FailingSlice::output) > 0) {
        if (compare_unwritten_elements(name, context_.get_tensor_after(name),
                                       context_.get_tensor_before(name), &output)
                .count > 0)
          return false;
        actual_outputs_[name] =
            output.written.gather_elements(context_.get_tensor_after(name)).view_with_dtype(output.dtype);
        changed_footprint_outputs_.insert(name);
      }
    }
    return std::ranges::all_of(context_.get_failing_slices(), [&](const FailingSlice& failing_slice) {
      return actual_outputs_.contains(failing_slice.output);
    });
  }

  std::vector<const Recipe*> list_recipes() const {
    std::vector<const Recipe*> usable;
    const Recipe* declared = context_.criteria.recipe;
    for (const Recipe& recipe : context_.criteria.op.recipes) {
      const bool is_requested =
          declared != nullptr ? &recipe == declared : context_.diagnoser.make_approximate_model == nullptr;
      const auto is_supported = [&](const auto& validated_call) {
        return validated_call->check_recipe_support(recipe).has_value();
      };
      if (is_requested && std::ranges::all_of(validated_calls_, is_supported)) usable.push_back(&recipe);
    }
    return usable;
  }

  PredictionSource run_models(const Recipe& recipe) const {
    std::vector<Tensors> results;
    for (const auto& validated_call : validated_calls_) {
      throw_if_cancelled();
      results.push_back(validated_call->run_model(recipe));
    }
    return [results](const std::string& output, int64_t i, size_t call) {
      return make_exact_bound(results[call].at(output).get_value(i));
    };
  }

  PredictionSource make_approximate_models() const {
    std::vector<ApproximateModel> approximate_models;
    for (const auto& validated_call : validated_calls_)
      approximate_models.push_back(context_.diagnoser.make_approximate_model(*validated_call));
    return [approximate_models](const std::string& output, int64_t i, size_t call) {
      return make_exact_bound(approximate_models[call](output, i));
    };
  }

  Bound predict_element(const FailingSlice& slice, int64_t index, const PredictionSource& source) const {
    if (!hypothesis_.predictor) return source(slice.output, index, 0);
    return hypothesis_.predictor(slice, index,
                                 [&](int64_t i, size_t call) { return source(slice.output, i, call); });
  }

  // Samples the wrong elements of a few segments, which rejects most hypotheses without running an oracle.
  bool run_prefilter() const {
    constexpr int kSampledSegmentCount = 3;
    const FailingSlice& slice = context_.get_failing_slices().front();
    const bool has_approximate_model = context_.diagnoser.make_approximate_model != nullptr;
    if (slice.wrong_indices.empty() || changed_footprint_outputs_.contains(slice.output) ||
        (!has_approximate_model && list_recipes().empty()))
      return true;

    const PredictionSource source =
        has_approximate_model ? make_approximate_models() : run_models(*list_recipes().front());
    const Tensor& actual = actual_outputs_.at(slice.output);
    int miss_count = 0;
    for (int k = 0; k < kSampledSegmentCount && 2 * miss_count < kSampledSegmentCount; ++k) {
      const int64_t sample =
          slice.wrong_indices[slice.wrong_indices.size() * (2 * k + 1) / (2 * kSampledSegmentCount)];
      const int64_t first = sample - slice.get_channel(sample);
      int64_t balance = 0;
      for (int64_t i = first; i < first + slice.channel_count; ++i) {
        if (!slice.is_wrong[i]) continue;
        const Bound predicted = predict_element(slice, i, source);
        if (is_unbounded(predicted)) continue;
        balance += is_nearer(actual.get_value(i), predicted.value, slice.actual.get_value(i),
                             slice.get_reference_value(i))
                       ? 1
                       : -1;
      }
      if (balance < 0) ++miss_count;
    }
    return 2 * miss_count < kSampledSegmentCount;
  }

  std::optional<MatchResult> compare_predictions(const PredictionSource& source, bool exact) const {
    MatchResult match{exact};
    int64_t defined_mismatch_count = 0;
    bool has_non_nan = false;
    const bool checks_bias = !exact && !(hypothesis_.needs_evidence && validated_calls_.empty());
    ErrorFit fit;
    for (const FailingSlice& slice : context_.get_failing_slices()) {
      const Tensor& actual = actual_outputs_.at(slice.output);
      const bool is_footprint_changed = changed_footprint_outputs_.contains(slice.output);
      std::vector<Bound> bounds(checks_bias ? actual.size() : 0, make_unbounded());
      for (int64_t row = 0; row < actual.size() / slice.width; ++row) {
        throw_if_cancelled();
        for (int64_t i = slice.get_index(row, 0, 0); i < slice.get_index(row, slice.segment_count, 0); ++i) {
          const Bound bound = predict_element(slice, i, source);
          const double value = actual.get_value(i);
          const bool has_wrong_zero_sign = exact && value == 0 && bound.low == bound.high &&
                                           std::signbit(value) != std::signbit(bound.low);
          if (!is_within_bound(bound, value) || has_wrong_zero_sign) return std::nullopt;
          if (checks_bias) bounds[i] = bound;
          // Under another type or footprint the element is no longer the one that `slice` holds.
          if (hypothesis_.needs_evidence && !is_footprint_changed)
            fit.add_element(
                slice, i,
                actual.get_dtype() == slice.actual.get_dtype() ? bound.value : slice.actual.get_value(i));
          if (is_footprint_changed || context_.is_mismatch(slice, i))
            ++(is_unbounded(bound) ? match.undefined_count : match.reproduced_count);
          if (!is_footprint_changed && (!slice.is_wrong[i] || is_unbounded(bound))) continue;
          ++defined_mismatch_count;
          has_non_nan = has_non_nan || !std::isnan(value);
        }
      }
      if (checks_bias && check_bias(get_placement_call().find_output(slice.output), actual, bounds).count > 0)
        return std::nullopt;
    }
    // Leaving the wrong elements undefined explains nothing.
    constexpr int64_t kMinReproducedCount = 8;
    if (defined_mismatch_count < std::min(kMinReproducedCount, context_.count_wrong_elements()))
      return std::nullopt;
    if (defined_mismatch_count == 0 && hypothesis_.actual_outputs.empty()) return std::nullopt;
    match.evidence = changed_footprint_outputs_.empty() ? fit.get_evidence() : kConfirmedEvidence;
    if (hypothesis_.needs_evidence &&
        !(match.evidence >= (validated_calls_.empty() ? kLikelyEvidence : kConfirmedEvidence)))
      return std::nullopt;
    // Any call that reads poison gives NaN, so NaN alone does not tell which was made.
    if (defined_mismatch_count > 0 && !has_non_nan && !validated_calls_.empty())
      match.undefined_count += std::exchange(match.reproduced_count, 0);
    return match;
  }

  const MismatchContext& context_;
  const Hypothesis& hypothesis_;
  ValidatedCalls validated_calls_;
  Tensors actual_outputs_;
  std::set<std::string> changed_footprint_outputs_;  // outputs whose footprint the hypothesis changes
};

}  // namespace

std::optional<MatchResult> evaluate_hypothesis(const MismatchContext& context, const Hypothesis& hypothesis) {
  throw_if_cancelled();
  return HypothesisEvaluator(context, hypothesis).evaluate_match();
}

}  // namespace lanecheck::diagnosis
