// The bound for declared truncation also admits small logic errors, so fitting it proves nothing. Truncation
// is reported only if the errors have its size and shape. See docs/diagnosis.md.
#include <fmt/format.h>

#include <cmath>
#include <numbers>
#include <span>
#include <unordered_set>

#include "harness/diagnosis/hypotheses/hypotheses.h"
#include "reference/numerics/convert.h"
#include "reference/parallel.h"

namespace lanecheck::diagnosis {
namespace {

constexpr double kHalfUlp = 0x1p-8;  // of bf16, relative to a power of two
// The mean relative error of one truncation, for magnitudes that are log-uniform over a binade.
constexpr double kTruncationLoss = kHalfUlp / (2 * std::numbers::ln2);

// The parameter with which a call declares truncation, if its operator has it.
constexpr const char* kRoundingParameter = "bf16_rounding";

// One element that bf16 cannot represent. Every member is divided by the expected size of its noise.
struct TruncationSample {
  double loss;  // of magnitude, from the reference value to the output
  double magnitude;
  double ulp;
  double radius;  // of the bound without truncation
};

// The least-squares fit of  loss = b·ulp + f·magnitude,  with one b in all and one factor f for each segment
// of each row. Truncating the result gives b = 0.5, and each earlier truncation adds kTruncationLoss to f.
// An error that shrinks the values by a factor gives b = 0.
class TruncationFit {
 public:
  void add_slice(const FailingSlice& slice) {
    for (int64_t row = 0; row < slice.count_rows(); ++row) {
      throw_if_cancelled();
      for (int64_t segment = 0; segment < slice.segment_count; ++segment) {
        add_segment(collect_samples(slice, slice.get_index(row, segment, 0)),
                    (slice.intermediate_rounding_count + 0.5) * kTruncationLoss);
      }
    }
  }

  // Whether the factors and the remaining noise are no larger than truncations can make them.
  bool matches_size() const {
    constexpr double kDeviations = 4;
    const double margin = kDeviations * std::sqrt(noise_ / static_cast<double>(sample_count_) / magnitudes_);
    return !has_outlier_segment_ && noise_ <= noise_limit_ &&
           factor_sum_ / magnitudes_ >= -kTruncationLoss / 2 - margin &&
           factor_sum_ / magnitudes_ <= factor_limit_ / magnitudes_ + margin;
  }

  // Whether the losses follow the ulp, which doubles at each power of two, and not just the magnitude.
  bool matches_shape() const {
    // A factor of 1 − kTruncationLoss reproduces about 91% of a truncated result's elements.
    constexpr int64_t kMinSampleCount = 128;
    if (sample_count_ >= kMinSampleCount && 50 * truncated_count_ >= 49 * sample_count_) return true;
    constexpr double kDeviations = 4;
    return is_shape_possible() && get_ulp_coefficient() > kDeviations * std::sqrt(shape_variance_) / ulps_;
  }

  bool is_shape_possible() const { return get_ulp_coefficient() > 0.25; }

 private:
  double get_ulp_coefficient() const { return 0.5 + ulp_sum_ / ulps_; }

  std::vector<TruncationSample> collect_samples(const FailingSlice& slice, int64_t first_index) {
    double squares = 0;
    for (int64_t i = first_index; i < first_index + slice.channel_count; ++i) {
      if (std::isfinite(slice.get_reference_value(i)))
        squares += slice.get_reference_value(i) * slice.get_reference_value(i);
    }
    const double rms = std::sqrt(squares / static_cast<double>(slice.channel_count));
    // Identical segments repeat the same errors, which is no further evidence.
    if (!visited_segments_.insert(static_cast<float>(rms)).second) return {};

    std::vector<TruncationSample> samples;
    for (int64_t i = first_index; i < first_index + slice.channel_count; ++i) {
      const Bound& bound = slice.get_bound(i);
      const double magnitude = std::abs(bound.value);
      const double actual = slice.actual.get_value(i) * std::copysign(1.0, bound.value);
      const double radius = (static_cast<double>(bound.high) - bound.low) / 2;
      if (!std::isnormal(static_cast<float>(magnitude)) || !std::isfinite(actual + radius) ||
          round_to(DType::bf16, magnitude) == magnitude)
        continue;
      const double ulp = get_ulp(DType::bf16, magnitude);
      if (actual == std::floor(magnitude / ulp) * ulp) ++truncated_count_;
      // Errors from before the last step have the size of the whole segment's values.
      const double noise = magnitude + rms / 2;
      samples.push_back({(magnitude - actual) / noise, magnitude / noise, ulp / noise, radius / noise});
    }
    return samples;
  }

  void add_segment(std::span<const TruncationSample> samples, double max_factor) {
    if (samples.empty()) return;
    double magnitudes = 0;
    double factor = 0;
    double ulp_slope = 0;
    for (const TruncationSample& sample : samples) {
      magnitudes += sample.magnitude * sample.magnitude;
      factor += sample.magnitude * (sample.loss - sample.ulp / 2);
      ulp_slope += sample.magnitude * sample.ulp;
    }
    factor /= magnitudes;
    ulp_slope /= magnitudes;

    double noise = 0;
    for (const TruncationSample& sample : samples) {
      const double residual = sample.loss - sample.ulp / 2 - factor * sample.magnitude;
      const double ulp = sample.ulp - ulp_slope * sample.magnitude;  // the part that no factor imitates
      ulps_ += ulp * ulp;
      ulp_sum_ += ulp * residual;
      shape_variance_ += std::pow(ulp * residual, 2);
      noise += residual * residual;
      // Six roundings to bf16, plus the oracle's other errors with a third of the radius as their deviation.
      noise_limit_ += sample.ulp * sample.ulp / 2 + sample.radius * sample.radius / 9;
    }
    constexpr double kDeviations = 6.5;
    constexpr size_t kMinSegmentSamples = 8;
    const double margin =
        kHalfUlp + kDeviations * std::sqrt(noise / static_cast<double>(samples.size()) / magnitudes);
    if (samples.size() >= kMinSegmentSamples && (factor < -margin || factor > max_factor + margin))
      has_outlier_segment_ = true;
    sample_count_ += std::ssize(samples);
    magnitudes_ += magnitudes;
    factor_sum_ += magnitudes * factor;
    factor_limit_ += magnitudes * max_factor;
    noise_ += noise;
  }

  std::unordered_set<float> visited_segments_;  // by their RMS
  int64_t sample_count_ = 0;
  int64_t truncated_count_ = 0;  // of samples that equal the truncated reference value
  bool has_outlier_segment_ = false;
  // Sums of squares and products over all samples.
  double magnitudes_ = 0;
  double factor_sum_ = 0;
  double factor_limit_ = 0;
  double ulps_ = 0;
  double ulp_sum_ = 0;
  double shape_variance_ = 0;
  double noise_ = 0;
  double noise_limit_ = 0;
};

// Each element is the declared recipe's, or the next bf16 value toward zero.
ElementPredictor make_lowered_recipe_predictor(const MismatchContext& context) {
  return [&context, model = context.validated_call.run_model(*context.criteria.recipe)](
             const FailingSlice& slice, int64_t index, const CallPrediction&) {
    if (slice.actual.get_dtype() != DType::bf16)
      return make_exact_bound(model.at(slice.output).get_value(index));
    const uint64_t bits =
        model.at(slice.output).get_bits(index) - (context.is_mismatch(slice, index) ? 1 : 0);
    return make_exact_bound(widen_bits(DType::bf16, bits));
  };
}

// The bound of a rounded store, extended by one bf16 value toward zero.
Bound predict_truncated_store(const FailingSlice& slice, int64_t index, const CallPrediction& /*expected*/) {
  Bound bound = slice.get_bound(index);
  if (slice.actual.get_dtype() != DType::bf16) return bound;
  const auto lower_magnitude = [](float value) {
    return widen_bits(DType::bf16, narrow_bits(DType::bf16, value) - 1);
  };
  if (bound.low > 0) bound.low = lower_magnitude(bound.low);
  if (bound.high < 0) bound.high = lower_magnitude(bound.high);
  bound.systematic_error = INFINITY;  // excludes the element from the bias test
  return bound;
}

}  // namespace

void test_truncation(HypothesisTester& tester) {
  const MismatchContext& context = tester.context;
  const Params& params = context.validated_call.get_params();
  const bool is_declarable = params.contains(kRoundingParameter);
  if (!tester.accepts_rank(Rank::fitted) ||
      (is_declarable && params.get_string(kRoundingParameter) == "truncate"))
    return;
  TruncationFit fit;
  for (const FailingSlice& slice : context.get_failing_slices()) {
    if (slice.actual.get_dtype() == DType::bf16) fit.add_slice(slice);
  }
  if (!fit.matches_size()) return;
  if (!fit.matches_shape()) {
    if (fit.is_shape_possible()) {
      tester.add_note(
          "the errors have the size of a truncation to bf16, but there are too few elements to distinguish "
          "that from a factor just under 1; use a larger case");
    }
    return;
  }

  Hypothesis hypothesis{.kind = "bf16-truncation",
                        .text = "f32 is narrowed to bf16 by dropping bits, not by rounding to nearest even"};
  if (is_declarable)
    hypothesis.text += fmt::format("\nif that is intended, declare {}=truncate", kRoundingParameter);
  if (context.violates_bound() && !is_declarable) {
    hypothesis.predictor = predict_truncated_store;
  } else if (context.violates_bound()) {
    hypothesis.calls = {context.copy_call()};
    hypothesis.calls.front().params[kRoundingParameter] = "truncate";
    hypothesis.is_bound_only = true;
  } else if (context.criteria.recipe != nullptr) {
    hypothesis.predictor = make_lowered_recipe_predictor(context);
    hypothesis.is_predictor_exact = true;
  } else {
    return;
  }
  tester.test_hypothesis(hypothesis);
}

}  // namespace lanecheck::diagnosis
