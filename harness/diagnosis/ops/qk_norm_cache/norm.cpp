// Each hypothesis is a formula for the square of the value that a head is divided by.
#include <fmt/format.h>

#include <algorithm>
#include <cfloat>

#include "harness/diagnosis/hypotheses/hypotheses.h"
#include "harness/diagnosis/ops/common/rotation.h"
#include "reference/numerics/convert.h"

namespace lanecheck::diagnosis {
namespace {

class NormTester {
 public:
  explicit NormTester(RotationTester& rotation)
      : rotation_(rotation),
        slice_(*rotation.heads.front().slice),
        inputs_(rotation.tester.context.validated_call.get_inputs()),
        params_(rotation.tester.context.validated_call.get_params()),
        qkv_(inputs_.at("qkv")),
        head_dim_(rotation.head_dim),
        head_count_(qkv_.get_dim(1) / head_dim_),
        eps_(params_.get_real("eps")),
        prefix_sums_(qkv_.size()) {
    for (int64_t i = 0; i < qkv_.size(); ++i) {
      if (i % qkv_.get_dim(1) == 0) throw_if_cancelled();
      prefix_sums_[i] = (i % head_dim_ == 0 ? 0 : prefix_sums_[i - 1]) + std::pow(qkv_.get_value(i), 2);
    }
  }

  // Sums that cover other elements than the head's. `h` numbers the heads of all tokens consecutively.
  void test_reductions() {
    const auto test_sum = [&](const char* kind, const std::string& text,
                              const std::function<double(int64_t h, int64_t c)>& get_mean) {
      test_denominator({kind, "the sum of squares " + text},
                       [&](int64_t h, int64_t c) { return get_mean(h, c) + eps_; });
    };
    const char* const wave = "wave-size-mismatch";
    for (int64_t width = head_dim_ / 2; width >= 8 && width % 2 == 0; width /= 2) {
      const std::string part = 2 * width == head_dim_ ? "half" : fmt::format("group of {} channels", width);
      test_sum(wave, fmt::format("stops early, so each {} of a head has its own", part),
               [&](int64_t h, int64_t c) {
                 return get_partial_mean(h, {c / width * width, c / width * width + width});
               });
    }
    for (int64_t count = 8; count < head_dim_; count += 8) {
      test_sum(2 * count == head_dim_ ? wave : kKind,
               fmt::format("covers only the first {} of a head's {} channels", count, head_dim_),
               [&](int64_t h, int64_t) { return get_partial_mean(h, {0, count}); });
    }
    const auto get_neighbor = [&](int64_t h, int64_t index) {
      return index < head_count_ ? get_mean(h - h % head_count_ + index) : NAN;
    };
    test_sum(wave, "takes one step too many, in which a lane adds its own sum",
             [&](int64_t h, int64_t) { return 2 * get_mean(h); });
    test_sum(wave, "runs over the two heads that share a wave",
             [&](int64_t h, int64_t) { return get_mean(h) + get_neighbor(h, (h % head_count_) ^ 1); });
    test_sum(wave, "runs over the two heads that share a wave",
             [&](int64_t h, int64_t) { return get_mean(h) + get_mean(h ^ 1); });
    test_sum(wave, "runs over the two tokens that share a wave", [&](int64_t h, int64_t) {
      return get_mean(h) + get_mean(((h / head_count_) ^ 1) * head_count_ + h % head_count_);
    });
    test_sum(wave, "is read from the lower half of the wave, which holds another head",
             [&](int64_t h, int64_t) { return get_neighbor(h, h % head_count_ / 2 * 2); });
    int64_t summed_head = -1;
    double running_sum = 0;
    test_sum("low-precision-intermediate",
             fmt::format("is accumulated in {}", get_name(rotation_.activation)), [&](int64_t h, int64_t) {
               for (int64_t c = std::exchange(summed_head, h) == h ? head_dim_ : 0; c < head_dim_; ++c)
                 running_sum = round_to(
                     rotation_.activation,
                     (c > 0 ? running_sum : 0) +
                         round_to(rotation_.activation, std::pow(qkv_.get_value(h * head_dim_ + c), 2)));
               return running_sum / static_cast<double>(head_dim_);
             });
    const int64_t q_count = params_.get_integer("q_heads");
    const auto get_part = [&](int64_t h) {
      return h % head_count_ < q_count ? Range{0, q_count}
                                       : Range{q_count, q_count + params_.get_integer("kv_heads")};
    };
    test_sum(kKind, "is that of the first head of Q or K, for all its heads",
             [&](int64_t h, int64_t) { return get_neighbor(h, get_part(h).begin); });
    test_sum(kKind, "runs over all heads of Q or K, not over each head", [&](int64_t h, int64_t) {
      double sum = 0;
      for (int64_t index = get_part(h).begin; index < get_part(h).end; ++index) sum += get_neighbor(h, index);
      return sum / static_cast<double>(get_part(h).size());
    });
  }

  // Functions of the correct mean square.
  void test_formulas() {
    const auto test_formula = [&](const char* kind, const std::string& text, int64_t parameter_count,
                                  const std::function<double(double)>& formula) {
      test_denominator({.kind = kind,
                        .text = text,
                        .rank = parameter_count > 0 ? Rank::fitted : Rank::parameter,
                        .parameter_count = parameter_count},
                       [&](int64_t h, int64_t) { return formula(get_mean(h)); });
    };
    test_formula(kKind, "heads are not normalised", 0, [](double) { return 1.0; });
    test_formula(kKind, "heads are divided by the mean square, not by its root", 0,
                 [&](double mean) { return std::pow(mean + eps_, 2); });
    test_formula(kKind, "heads are multiplied by the RMS, not divided by it", 0,
                 [&](double mean) { return 1 / (mean + eps_); });
    for (const DType dtype : {DType::bf16, DType::f16}) {
      const auto format_text = [&](const char* name) {
        return fmt::format("{} is rounded to {}, which gives each head a common error", name,
                           get_name(dtype));
      };
      const char* const kind = "low-precision-intermediate";
      test_formula(kind, format_text("the reciprocal RMS"), 0,
                   [&](double mean) { return std::pow(round_to(dtype, 1 / std::sqrt(mean + eps_)), -2); });
      test_formula(kind, format_text("the RMS"), 0,
                   [&](double mean) { return std::pow(round_to(dtype, std::sqrt(mean + eps_)), 2); });
      test_formula(kind, format_text("the mean square"), 0,
                   [&](double mean) { return round_to(dtype, mean) + eps_; });
    }
    // Each constant is tested as the call's, as 0, and as fitted with one digit and with four.
    const auto test_constant = [&](const char* kind, const char* text, double power,
                                   const std::function<double(double mean, double eps)>& formula) {
      const double estimate = fit_constant([&](double mean, double used) {
        return std::pair(std::pow(used, power) - std::pow(formula(mean, 0), power), std::pow(used, power));
      });
      for (const auto& [eps, count] :
           {std::pair{eps_, 0}, {0.0, 1}, {round_to_digits(estimate, 1), 1}, {estimate, 2}})
        test_formula(kind, fmt::format(fmt::runtime(text), eps, eps_), count,
                     [&](double mean) { return formula(mean, eps); });
    };
    test_constant("wrong-parameter", "eps acts as {:.4g}, and is {}", 1,
                  [](double mean, double eps) { return mean + eps; });
    test_constant(kKind, "eps is added outside the root: 1 / (sqrt(mean) + {:.4g})", 0.5,
                  [](double mean, double eps) { return std::pow(std::sqrt(mean) + eps, 2); });
    test_constant(kKind, "eps is a floor, not a term: 1 / sqrt(max(mean, {:.4g}))", 1,
                  [](double mean, double eps) { return std::max(mean, eps); });
    const auto width = static_cast<double>(head_dim_);
    const double divisor = std::round(width / fit_constant([&](double mean, double used) {
                                        return std::pair((used - eps_) / mean, used / mean);
                                      }));
    test_formula(
        "scaled",
        fmt::format(
            "the values are off by the factor {:.4g}, as if the sum of squares were divided by {}, not by {}",
            std::sqrt(divisor / width), divisor, head_dim_),
        1, [&](double mean) { return mean * width / divisor + eps_; });
  }

  void test_gains() {
    const auto get_gain = [&](const Head& head, int64_t c) {
      return static_cast<double>(params_.get_integer("weight_offset")) +
             inputs_.at(head.slice->weight).get_value(c);
    };
    test_factor({kKind, "the weight is not applied", Rank::parameter},
                [&](const Head& head, int64_t c, int64_t) { return 1 / get_gain(head, c); });
    test_factor({kKind, "the weight is applied after the rotation, not before it", Rank::parameter},
                [&](const Head& head, int64_t c, int64_t output_channel) {
                  return get_gain(head, output_channel) / get_gain(head, c);
                });
    test_factor({kKind, "the mean is subtracted, as in LayerNorm", Rank::parameter},
                [&](const Head& head, int64_t c, int64_t) {
                  const int64_t h = get_head_number(*head.slice, head.first_index);
                  double mean = 0;
                  for (int64_t i = 0; i < head_dim_; ++i)
                    mean += qkv_.get_value(h * head_dim_ + i) / static_cast<double>(head_dim_);
                  return (1 - mean / qkv_.get_value(h * head_dim_ + c)) *
                         std::sqrt((get_mean(h) + eps_) / (get_mean(h) - mean * mean + eps_));
                });
  }

  void test_ranges() const {
    std::vector<int64_t> segments;
    slice_.for_each_index([&](int64_t i) {
      if (i % head_dim_ == 0) segments.push_back(i / head_dim_);
    });
    test_intermediates(rotation_.tester, slice_, segments, [&](int64_t segment) -> std::vector<Intermediate> {
      const int64_t h = get_head_number(slice_, segment * head_dim_);
      const double sum = get_mean(h) * static_cast<double>(head_dim_);
      double square = 0;
      for (int64_t c = 0; c < head_dim_; ++c)
        square = std::max(square, std::pow(qkv_.get_value(h * head_dim_ + c), 2));
      return {{"the sum of squares overflows f32", sum, FLT_MAX},
              {"the square of a channel overflows f16", square, get_max_finite(DType::f16)},
              {"the sum of squares overflows f16", sum, get_max_finite(DType::f16)},
              {"the mean square is 0 or underflows, and eps is missing or rounds to 0", get_mean(h),
               get_ulp(DType::f16, 0), true}};
    });
  }

 private:
  static constexpr const char* kKind = "wrong-normalization";

  int64_t get_head_number(const OutputSlice& slice, int64_t index) const {
    return get_input_index(slice, qkv_, index) / head_dim_;
  }
  // The sum of the squares of some channels, over the head's size. NaN if the head does not exist.
  double get_partial_mean(int64_t h, Range channels) const {
    if (h * head_dim_ >= qkv_.size()) return NAN;
    const double sum = prefix_sums_[h * head_dim_ + channels.end - 1] -
                       (channels.begin > 0 ? prefix_sums_[h * head_dim_ + channels.begin - 1] : 0);
    return sum / static_cast<double>(head_dim_);
  }
  double get_mean(int64_t h) const { return get_partial_mean(h, {0, head_dim_}); }

  // The weighted mean of the heads' estimates. `get_estimate` takes the mean square and the squared divisor
  // that the head really got, and returns an estimate and its relative uncertainty.
  double fit_constant(const std::function<std::pair<double, double>(double, double)>& get_estimate) const {
    double sum = 0;
    double weights = 0;
    for (const Head& head : rotation_.heads) {
      double products = 0;
      double squares = 0;
      for (int64_t c = 0; c < head_dim_ && head.slice == &slice_; ++c) {
        products += head.get_actual(c) * slice_.get_reference_value(head.first_index + c);
        squares += std::pow(slice_.get_reference_value(head.first_index + c), 2);
      }
      const double mean = get_mean(get_head_number(*head.slice, head.first_index));
      const auto [estimate, uncertainty] =
          get_estimate(mean, (mean + eps_) * std::pow(squares / products, 2));
      // Subnormal results are too coarse for an estimate.
      if (!std::isfinite(estimate) || !std::isnormal(uncertainty) || squares < 0x1p-16) continue;
      sum += estimate / (uncertainty * uncertainty);
      weights += 1 / (uncertainty * uncertainty);
    }
    return sum / weights;
  }

  // The rotation's input at channel c is multiplied by get_factor(head, c, the output's channel).
  void test_factor(const Hypothesis& hypothesis,
                   const std::function<double(const Head&, int64_t, int64_t)>& get_factor) {
    rotation_.test_model(hypothesis, [&](const Head& head, int64_t c) -> Terms {
      const auto [own, partner] = rotation_.get_correct_terms(head, c);
      return {own * get_factor(head, c, c),
              rotation_.layout.is_rotated(c) ? partner * get_factor(head, rotation_.layout.get_partner(c), c)
                                             : 0};
    });
  }

  void test_denominator(Hypothesis hypothesis,
                        const std::function<double(int64_t h, int64_t c)>& get_square) {
    hypothesis.undefined_reason = "overflow, or involve lanes that hold no head";
    test_factor(hypothesis, [&](const Head& head, int64_t c, int64_t) {
      const int64_t h = get_head_number(*head.slice, head.first_index);
      const double square = get_square(h, c);
      return std::max(square, get_mean(h)) * static_cast<double>(head_dim_) < FLT_MAX && square > FLT_MIN
                 ? std::sqrt((get_mean(h) + eps_) / square)
                 : NAN;
    });
  }

  RotationTester& rotation_;
  const FailingSlice& slice_;
  const Tensors& inputs_;
  const Params& params_;
  const Tensor& qkv_;
  int64_t head_dim_;
  int64_t head_count_;  // of a token in qkv
  double eps_;
  std::vector<double> prefix_sums_;  // of the squares within each head
};

}  // namespace

void test_norm(RotationTester& rotation) {
  if (rotation.heads.empty()) return;
  NormTester norm(rotation);
  norm.test_ranges();
  norm.test_reductions();
  norm.test_formulas();
  norm.test_gains();
}

}  // namespace lanecheck::diagnosis
