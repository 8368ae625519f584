// The oracle checks codes against the stored scale, so with a wrong formula for the scale only the scales
// fail.
#include <fmt/format.h>

#include <algorithm>

#include "harness/diagnosis/hypotheses/hypotheses.h"
#include "harness/diagnosis/ops/common/heads.h"
#include "reference/numerics/convert.h"

namespace lanecheck::diagnosis {
namespace {

// The largest of get_magnitude(value) over the first `share` of the values that a scale covers, as a scale.
double compute_scale(const MismatchContext& context, const FailingSlice& scales, int64_t index, double share,
                     double (*get_magnitude)(double)) {
  const std::string cache = scales.output == "k_scale" ? "key_cache" : "value_cache";
  const std::vector<Bound>& codes = context.get_bounds(cache);
  const int64_t count = std::ssize(codes) / scales.actual.size();
  double maximum = 0;
  for (int64_t i = 0; static_cast<double>(i) < share * static_cast<double>(count); ++i)
    maximum =
        std::max(maximum, get_magnitude(codes[index * count + i].value * scales.actual.get_value(index)));
  return maximum / get_max_finite(context.validated_call.find_output(cache).dtype);
}

void test_scale_formulas(HypothesisTester& tester, const FailingSlice& first) {
  const MismatchContext& context = tester.context;
  const DType dtype = context.validated_call.find_output("key_cache").dtype;
  using Formula = std::function<double(const FailingSlice&, int64_t index, double correct)>;
  const auto test_formula = [&](const char* kind, const std::string& text, const Formula& formula) {
    const auto predictor = [&](const FailingSlice& slice, int64_t i, const CallPrediction&) {
      const Bound& bound = slice.get_bound(i);
      if (slice.channel_count > 1)
        return std::abs(bound.value) > get_max_finite(dtype) ? make_unbounded() : bound;
      // A head of zeros has the scale 1 under any formula.
      if (bound.value == 1 && slice.actual.get_value(i) == 1) return bound;
      const double scale = formula(slice, i, bound.value);
      return make_bound_around(scale, scale * get_radius(bound, DType::f32) / bound.value, DType::f32);
    };
    return tester.test_hypothesis({.kind = kind,
                                   .text = text,
                                   .predictor = predictor,
                                   .undefined_reason = "lie beyond the format's range"});
  };
  const auto test_function = [&](const std::string& text, const std::function<double(double)>& function) {
    return test_formula("wrong-scale", "a scale is " + text,
                        [&](const FailingSlice&, int64_t, double scale) { return function(scale); });
  };
  // The smallest scale shows a floor or an added constant best.
  const int64_t index =
      std::ranges::min(first.wrong_indices, {}, [&](int64_t i) { return first.get_bound(i).value; });
  const double actual = first.actual.get_value(index);
  const double expected = first.get_bound(index).value;
  const double maximum = get_max_finite(dtype);
  for (const double limit : {1.0, 127.0, 128.0, 224.0, 240.0, 448.0, 57344.0}) {
    if (test_formula("fp8-max-wrong",
                     fmt::format("a scale is the largest magnitude over {}, and {} reaches {}", limit,
                                 get_name(dtype), maximum),
                     [&](const FailingSlice&, int64_t, double scale) { return scale * maximum / limit; }))
      return;
  }
  if (test_function("stored as its reciprocal", [](double scale) { return 1 / scale; }) ||
      test_function("rounded to bf16", [](double scale) { return round_to(DType::bf16, scale); }) ||
      test_function("rounded to f16", [](double scale) { return round_to(DType::f16, scale); }) ||

      test_formula("wrong-scale", "a scale is computed from the largest value, not the largest magnitude",
                   [&](const FailingSlice& slice, int64_t i, double) {
                     return compute_scale(context, slice, i, 1, [](double x) { return x; });
                   }))
    return;
  for (const double share : {0.5, 0.25, 0.125}) {
    if (test_formula("wrong-scale",
                     fmt::format("a scale covers only the first {}% of its channels", 100 * share),
                     [&](const FailingSlice& slice, int64_t i, double) {
                       return compute_scale(context, slice, i, share, std::fabs);
                     }))
      return;
  }
  // One scale would fit its own constant.
  if (first.wrong_indices.size() > 1 && actual > expected &&
      !test_function(
          fmt::format("at least {:.4g}, which is a largest magnitude of {:.4g}", actual, actual * maximum),
          [&](double scale) { return std::max(scale, actual); }))
    test_function(fmt::format("too large by {:.3g}", actual - expected),
                  [&](double scale) { return scale + actual - expected; });
}

void test_scale_use(HypothesisTester& tester) {
  const Tensors& written = tester.context.outputs.written;
  for (const ScaleFault& scale_fault : kScaleFaults) {
    Hypothesis hypothesis{
        .kind = "kv-scale-miscounted",
        .text = fmt::format("the stored scale is right, but it is {} when the cache is written",
                            scale_fault.description),
        .calls = {tester.context.copy_call()},
        .is_bound_only = true};
    for (const char* name : {"k_scale", "v_scale"}) {
      if (written.contains(name))
        hypothesis.actual_outputs[name] = pow_scales(written.at(name), scale_fault.power);
    }
    // The power of an extreme scale leaves f32's range.
    hypothesis.predictor = [&](const FailingSlice& slice, int64_t i, const CallPrediction& expected) {
      const auto scales = hypothesis.actual_outputs.find(slice.output.substr(0, 1) + "_scale");
      if (slice.channel_count == 1 || scales == hypothesis.actual_outputs.end()) return slice.get_bound(i);
      const double scale = scales->second.get_value(i / (slice.actual.size() / scales->second.size()));
      return std::isnormal(static_cast<float>(scale)) ? expected(i, 0) : make_unbounded();
    };
    tester.test_hypothesis(hypothesis);
  }
}

}  // namespace

void test_computed_scales(HypothesisTester& tester) {
  const MismatchContext& context = tester.context;
  const auto scales = context.outputs.written.find("k_scale");
  if (scales == context.outputs.written.end() || scales->second.get_dtype() != DType::f32 ||
      !context.violates_bound() || !tester.accepts_rank(Rank::fitted))
    return;
  const auto& slices = context.get_failing_slices();
  const auto first = std::ranges::find(slices, 1, &FailingSlice::channel_count);
  if (first != slices.end() && !first->wrong_indices.empty()) return test_scale_formulas(tester, *first);
  if (is_quantized(slices.front().actual.get_dtype())) test_scale_use(tester);
}

}  // namespace lanecheck::diagnosis
