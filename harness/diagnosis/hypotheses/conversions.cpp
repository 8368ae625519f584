// Reads the conversion to an output's type off the pairs of exact value and stored code.
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <ranges>

#include "harness/diagnosis/hypotheses/hypotheses.h"
#include "harness/text_format.h"
#include "reference/numerics/convert.h"

namespace lanecheck::diagnosis {
namespace {

bool is_fnuz(DType dtype) { return dtype == DType::e4m3fnuz || dtype == DType::e5m2fnuz; }

double get_min_normal(DType dtype) { return is_float(dtype) ? get_ulp(dtype, 0) / get_ulp(dtype, 1) : 0; }

double round_saturated(DType dtype, double x) { return round_to(dtype, x, Overflow::saturate); }

// Rounds x to a multiple of its ulp, with `round_count` applied to the magnitude in ulps.
template <double (*round_count)(double)>
double round_magnitude(DType dtype, double x) {
  return round_saturated(dtype,
                         std::copysign(round_count(std::abs(x) / get_ulp(dtype, x)), x) * get_ulp(dtype, x));
}

double round_half_down(double x) { return std::ceil(x - 0.5); }

struct Encoder {
  const char* text;
  double (*encode)(DType dtype, double x);  // monotonic
};

constexpr std::array<Encoder, 9> kEncoders{{
    {"ties are rounded away from zero, not to even", round_magnitude<std::round>},
    {"ties are rounded toward zero, not to even", round_magnitude<round_half_down>},
    {"ties are rounded up, not to even",
     [](DType dtype, double x) {
       return x < 0 ? round_magnitude<round_half_down>(dtype, x) : round_magnitude<std::round>(dtype, x);
     }},
    {"values are truncated toward zero, not rounded to nearest", round_magnitude<std::floor>},
    {"values are rounded away from zero, not to nearest", round_magnitude<std::ceil>},
    {"values are rounded down, not to nearest",
     [](DType dtype, double x) {
       return x < 0 ? round_magnitude<std::ceil>(dtype, x) : round_magnitude<std::floor>(dtype, x);
     }},
    {"subnormal values are flushed to zero",
     [](DType dtype, double x) {
       return std::abs(x) < get_min_normal(dtype) ? 0 : round_saturated(dtype, x);
     }},
    {"subnormal results are flushed to zero",
     [](DType dtype, double x) {
       return std::abs(round_saturated(dtype, x)) < get_min_normal(dtype) ? 0 : round_saturated(dtype, x);
     }},
    {"subnormal values are rounded twice: to the precision of a normal value, and then to the subnormal step",
     [](DType dtype, double x) {
       int exponent = 0;
       const double mantissa = round_saturated(dtype, std::frexp(x, &exponent));
       return round_saturated(dtype, std::ldexp(mantissa, exponent));
     }},
}};

// The exact value may have been rounded on the way, by `rounding_count` ulps of a rotated segment.
bool test_encoder(HypothesisTester& tester, const Encoder& encoder, double rounding_count,
                  const std::map<const FailingSlice*, std::vector<double>>& ulps) {
  const auto predictor = [&](const FailingSlice& slice, int64_t i, const CallPrediction&) {
    Bound bound = slice.get_bound(i);
    if (!std::isfinite(bound.value) || slice.channel_count == 1) return bound;
    const double radius = rounding_count * ulps.at(&slice)[i / slice.channel_count];
    // The quotient by a scale is computed in f32, in one of two ways, unless it is exact.
    const double margin =
        static_cast<float>(bound.value) == bound.value ? 0 : 0x1p-22 * std::abs(bound.value);
    bound.low = static_cast<float>(encoder.encode(slice.actual.get_dtype(), bound.value - radius - margin));
    bound.high = static_cast<float>(encoder.encode(slice.actual.get_dtype(), bound.value + radius + margin));
    bound.systematic_error = INFINITY;
    return bound;
  };
  const DType dtype = tester.context.get_failing_slices().front().actual.get_dtype();
  return tester.test_hypothesis(
      {.kind = "wrong-conversion",
       .text = fmt::format("in the conversion to {}, {}", get_name(dtype), encoder.text),
       .rank = Rank::parameter,
       .predictor = predictor});
}

// For an encoder that is none of kEncoders: the class of values that contains every error.
void test_value_classes(HypothesisTester& tester, const FailingSlice& slice) {
  constexpr double kMargin = 1 + 0x1p-6;
  constexpr size_t kMaxListedCount = 4;
  const DType dtype = slice.actual.get_dtype();
  const double maximum = get_max_finite(dtype);
  const std::vector<std::pair<const char*, std::function<bool(double)>>> classes{
      {"are beyond the largest code", [&](double x) { return std::abs(x) * kMargin > maximum; }},
      {"are subnormal", [&](double x) { return std::abs(x) < get_min_normal(dtype) * kMargin; }},
      {"round up to a power of two",
       [&](double x) {
         return get_ulp(dtype, round_saturated(dtype, x * kMargin)) > get_ulp(dtype, x / kMargin);
       }},
      {"have the largest exponent",
       [&](double x) {
         return get_ulp(dtype, round_saturated(dtype, x * kMargin)) == get_ulp(dtype, maximum);
       }},
      {"are negative", [](double x) { return x < 0; }}};
  for (const auto& [description, is_member] : classes) {
    if (!std::ranges::all_of(slice.wrong_indices,
                             [&](int64_t i) { return is_member(slice.get_bound(i).value); }))
      continue;
    double member_count = 0;
    slice.for_each_index([&](int64_t i) { member_count += is_member(slice.get_bound(i).value) ? 1 : 0; });
    const double log_chance = static_cast<double>(slice.wrong_indices.size()) *
                              std::log(member_count / static_cast<double>(slice.size()));
    if (-log_chance < kConfirmedEvidence) continue;
    std::vector<std::string> examples;
    for (const int64_t i : slice.wrong_indices | std::views::take(kMaxListedCount))
      examples.push_back(
          fmt::format("{:.5g} as {:.5g}", slice.get_bound(i).value, slice.actual.get_value(i)));
    return tester.set_likely_cause(
        "wrong-conversion",
        fmt::format("the conversion to {} is wrong only for values that {}\nit stores {}", get_name(dtype),
                    description, join_truncated(examples, kMaxListedCount)));
  }
}

// Reads an output's bytes as another type, as far as they reach.
void test_stored_type(HypothesisTester& tester, const FailingSlice& slice, DType other) {
  const DType dtype = slice.actual.get_dtype();
  if (other == dtype || slice.size() != slice.actual.size() || dtype == DType::e2m1) return;
  const Tensor stored(other,
                      {std::min(slice.size(), slice.actual.get_byte_count() / get_element_bytes(other))});
  std::memcpy(stored.get_address(0), slice.actual.get_address(0), stored.get_byte_count());
  for (int64_t i = 0; i < stored.size(); ++i) {
    const Bound& bound = slice.get_bound(i);
    if (!(std::abs(stored.get_value(i) - bound.value) <=
          2 * get_radius(bound, dtype) + get_ulp(other, bound.value)))
      return;
  }
  if (stored.size() < 8 || !tester.accepts_rank(Rank::fitted)) return;
  tester.add_match(
      {get_type_fault_kind(dtype, other),
       fmt::format("{} is written as {}, and its type is {}", slice.output, get_name(other), get_name(dtype)),
       Rank::parameter},
      {.reproduced_count = stored.size()});
}

Bound predict_unsaturated(const FailingSlice& slice, int64_t i, const CallPrediction& /*expected*/) {
  // The value may have been rounded to 16 bits on the way, so close to the limit either result is possible.
  constexpr double kRelativeMargin = 0x1p-6;
  const Bound& bound = slice.get_bound(i);
  const DType dtype = slice.actual.get_dtype();
  const double lower_result = round_to(dtype, bound.value * (1 - kRelativeMargin));
  const double upper_result = round_to(dtype, bound.value * (1 + kRelativeMargin));
  if (!std::isfinite(lower_result) && !bound.may_be_nan) return make_exact_bound(lower_result);
  return !std::isfinite(upper_result) && slice.is_wrong[i] ? make_exact_bound(upper_result) : bound;
}

Bound predict_signed_zero(const FailingSlice& slice, int64_t i, const CallPrediction& /*expected*/) {
  const Bound& bound = slice.get_bound(i);
  if (bound.low == 0 && bound.high == 0 && bound.value < 0) return make_exact_bound(NAN);
  const bool is_possible = bound.low <= 0 && bound.high >= 0 && (std::signbit(bound.value) || bound.low < 0);
  return is_possible && slice.is_wrong[i] ? make_exact_bound(NAN) : bound;
}

void test_range_limits(HypothesisTester& tester, const FailingSlice& first) {
  const DType dtype = first.actual.get_dtype();
  tester.test_hypothesis({.kind = "fp8-not-saturated",
                          .text = fmt::format("values beyond {} are converted with no clamp, and overflow",
                                              get_max_finite(dtype)),
                          .predictor = predict_unsaturated});
  if (is_fnuz(dtype)) {
    tester.test_hypothesis(
        {.kind = "fnuz-negative-zero",
         .text = fmt::format("negative values that round to zero keep their sign, and 0x80 is NaN in {}",
                             get_name(dtype)),
         .predictor = predict_signed_zero});
  }
  float limit = 0;
  for (const int64_t i : first.wrong_indices)
    limit = std::fmax(limit, std::abs(static_cast<float>(first.actual.get_value(i))));
  const auto predict_clamped = [limit](const FailingSlice& slice, int64_t i, const CallPrediction&) {
    Bound bound = slice.get_bound(i);
    // A clamp by min and max may turn NaN into a limit.
    if (bound.may_be_nan && std::abs(slice.actual.get_value(i)) == limit) return make_unbounded();
    bound.low = std::clamp(bound.low, -limit, limit);
    bound.high = std::clamp(bound.high, -limit, limit);
    bound.systematic_error = INFINITY;
    return bound;
  };
  if (limit < 1) return;
  tester.test_hypothesis({.kind = "fp8-max-wrong",
                          .text = fmt::format("values are clamped to {}, and {} reaches {}", limit,
                                              get_name(dtype), get_max_finite(dtype)),
                          .predictor = predict_clamped});
}

}  // namespace

std::vector<DType> list_types_of_same_width(DType dtype) {
  std::vector<DType> types(kPublicDTypes.begin(), kPublicDTypes.end());
  std::erase_if(types, [&](DType other) {
    return other == dtype || get_traits(other).bit_width != get_traits(dtype).bit_width ||
           !(is_float(other) || is_quantized(other)) || !(is_float(dtype) || is_quantized(dtype));
  });
  return types;
}

std::string get_type_fault_kind(DType dtype, DType other) {
  const bool is_dialect = is_fp8(dtype) && is_fp8(other) && get_ulp(dtype, 1) == get_ulp(other, 1);
  return is_dialect ? "fp8-dialect-misread" : "wrong-type";
}

void test_conversions(HypothesisTester& tester) {
  const MismatchContext& context = tester.context;
  const FailingSlice& first = context.get_failing_slices().front();
  const DType dtype = first.actual.get_dtype();
  if (!context.violates_bound() || first.wrong_indices.empty()) return;
  if (is_quantized(dtype)) test_range_limits(tester, first);
  if (!is_quantized(dtype)) {
    for (const DType other : {DType::f16, DType::bf16, DType::f32}) test_stored_type(tester, first, other);
  }
  // test_truncation() covers bf16, where the earlier roundings are as large as the last.
  if (dtype == DType::bf16 || dtype == DType::f32 || !tester.accepts_rank(Rank::fitted)) return;
  std::map<const FailingSlice*, std::vector<double>> ulps;
  for (const FailingSlice& slice : context.get_failing_slices()) ulps[&slice] = compute_segment_ulps(slice);
  for (const Encoder& encoder : kEncoders) {
    if (test_encoder(tester, encoder, is_quantized(dtype) ? 2 : 0x1p-10, ulps)) return;
  }
  if (is_quantized(dtype)) test_value_classes(tester, first);
}

}  // namespace lanecheck::diagnosis
