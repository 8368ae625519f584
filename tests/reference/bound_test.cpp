#include <cmath>

#include "golden/cases/matrix.h"
#include "harness/verdict/bound_check.h"
#include "reference/numerics/convert.h"
#include "reference/ops/common/interval.h"
#include "reference/ops/common/validation.h"
#include "reference/ops/qk_norm_cache/spec.h"
#include "reference/ops/rope_cache/spec.h"
#include "tests/reference/support.h"

namespace lanecheck {
namespace {

TEST_CASE("the models lie within the oracles' bounds, on all of smoke and a tenth of full") {
  for (const char* op : {"rope_cache", "qk_norm_cache"}) {
    std::vector<Case> cases = expand_matrix(LANECHECK_MATRICES "/smoke.toml", get_h100(), op);
    for (const Case& test_case : expand_matrix(LANECHECK_MATRICES "/full.toml", get_h100(), op)) {
      if (test_case.get_seed() % 10 == 0 && test_case.config.get_integer("tokens") < 100)
        cases.push_back(test_case);
    }
    CHECK(cases.size() > 100);
    for (const Case& test_case : cases) {
      const auto validated_call =
          test_case.generator->get_operator().validate_call(test_case.make_call(), get_h100());
      const Tensors written = validated_call->run_model(test_case.get_recipe());
      const Bounds bounds = validated_call->compute_bounds(written);
      for (const Output& output : validated_call->get_outputs()) {
        INFO(test_case.id, ": ", output.name);
        CHECK(find_bound_violations(output, written.at(output.name), bounds.at(output.name)).count == 0);
        CHECK(check_bias(output, written.at(output.name), bounds.at(output.name)).count == 0);
      }
    }
  }
}

// K as an unfused framework computes it, with the roundings that `choices` selects bit by bit.
Tensors compute_unfused_keys(const Call& call, unsigned choices) {
  const auto round_conditionally = [&](int bit, float x) {
    return (choices >> bit & 1) != 0 ? static_cast<float>(round_to(DType::bf16, x)) : x;
  };
  const auto get_input_value = [&](const char* name, int64_t index) {
    return static_cast<float>(call.inputs.at(name).get_value(index));
  };
  const int64_t token_count = call.inputs.at("qkv").get_dim(0);
  const Tensor codes(DType::e4m3fn, {token_count, 128});
  const Tensor scales(DType::f32, {token_count, 1});
  for (int64_t token = 0; token < token_count; ++token) {
    const int64_t first = token * 384 + 128;
    float sum = 0;
    for (int channel = 0; channel < 128; ++channel)
      sum += get_input_value("qkv", first + channel) * get_input_value("qkv", first + channel);
    std::array<float, 128> x{};
    for (int channel = 0; channel < 128; ++channel)
      x[channel] = round_conditionally(
          1, round_conditionally(0, get_input_value("qkv", first + channel) / std::sqrt(sum / 128 + 1e-6F)) *
                 (1 + get_input_value("k_weight", channel)));
    std::array<float, 128> y = x;
    float amax = 0;
    for (int channel = 0; channel < 128; ++channel) {
      const int64_t angle = call.inputs.at("positions").get_integer(token) * 64 + channel % 32;
      if (channel < 64)
        y[channel] = round_conditionally(2, x[channel] * get_input_value("cos_sin", angle)) +
                     round_conditionally(2, (channel < 32 ? -x[channel + 32] : x[channel - 32]) *
                                                get_input_value("cos_sin", angle + 32));
      y[channel] = round_conditionally(3, y[channel]);
      amax = std::max(amax, std::abs(y[channel]));
    }
    scales.get_data<float>()[token] = amax * (1.0F / 448);
    for (int channel = 0; channel < 128; ++channel)
      codes.set_bits(token * 128 + channel,
                     narrow_bits(DType::e4m3fn, y[channel] * (448 / amax), Overflow::saturate));
  }
  return {{"key_cache", codes}, {"k_scale", scales}};
}

TEST_CASE("the FP8 bound admits every listed rounding, and nothing a code away from a clear value") {
  const Operator& norm_operator = get_qk_norm_cache_operator();
  const Call call =
      make_test_call("qk_norm_cache tokens=200 q_heads=1 kv_heads=1 index_heads=0 cache_dtype=fp8");
  for (unsigned choices = 0; choices < 16; ++choices)
    CHECK(compute_output_verdict(norm_operator, call, compute_unfused_keys(call, choices)).verdict ==
          Verdict::bounded);

  const Tensors expected_outputs = run_default_model(norm_operator, call);
  const Bounds bounds = norm_operator.validate_call(call, get_h100())->compute_bounds(expected_outputs);
  // Past the rotated channels K has three roundings to bf16 before the division. Each quotient has one.
  for (const auto& [name, max_relative_error] :
       {std::pair{"key_cache", 4 * 0x1p-8}, {"value_cache", 0x1p-8}}) {
    int ambiguous_count = 0;
    for (size_t i = 0; i < bounds.at(name).size(); ++i) {
      const Bound& bound = bounds.at(name)[i];
      if (i % 128 < 64 || bound.low == bound.high) continue;
      ++ambiguous_count;
      CHECK(std::abs((bound.low + bound.high) / 2 - bound.value) <=
            max_relative_error * std::abs(bound.value));
    }
    CHECK(ambiguous_count > 0);
    CHECK(ambiguous_count < 200 * 64 / 10);
  }
}

// Counts the finite values of `activation` whose bound is not exactly the range of two codes: that of the f32
// quotient, and that of the quotient rounded to `activation`.
int count_inexact_bounds(DType activation, DType cache, float scale) {
  const auto compute_codes = [&](double quotient) {
    return std::pair{round_to(cache, quotient, Overflow::saturate),
                     round_to(cache, round_to(activation, quotient), Overflow::saturate)};
  };
  int count = 0;
  for (uint32_t bits = 0; bits < 1 << 16; ++bits) {
    const double value = widen_bits(activation, bits);
    const auto [direct, rounded] = compute_codes(value / scale);
    // The division's own error decides a quotient that lies at a midpoint.
    if (!std::isfinite(value) ||
        compute_codes(value / scale * (1 - 0x1p-21)) != compute_codes(value / scale * (1 + 0x1p-21)))
      continue;
    const Bound bound =
        make_quantized_bound(Interval::make_exact(value), activation, Interval::make_exact(scale), cache);
    if (bound.low != std::min(direct, rounded) || bound.high != std::max(direct, rounded)) ++count;
  }
  return count;
}

TEST_CASE("a code's bound admits the quotient rounded to the activation type, and nothing more") {
  for (const DType activation : kActivationTypes) {
    for (const DType cache : {DType::e4m3fn, DType::e4m3fnuz, DType::e5m2, DType::e5m2fnuz, DType::int8}) {
      for (const float scale : {0.023F, 1.7F}) {
        INFO(get_name(activation), " to ", get_name(cache), " with scale ", scale);
        CHECK(count_inexact_bounds(activation, cache, scale) == 0);
      }
    }
  }
}

TEST_CASE("codes are checked against the stored scale") {
  const Call call =
      make_test_call("qk_norm_cache tokens=4 q_heads=1 kv_heads=1 index_heads=0 cache_dtype=fp8");
  const Tensors written = run_default_model(get_qk_norm_cache_operator(), call);
  written.at("v_scale").get_data<float>()[2] *= 1.001F;
  CHECK(compute_output_verdict(get_qk_norm_cache_operator(), call, written).verdict == Verdict::mismatch);
}

TEST_CASE("truncation to bf16 is a mismatch unless it is declared") {
  const Operator& rope_operator = get_rope_cache_operator();
  Call call = make_test_call("rope_cache caches=0");
  const Bounds bounds = rope_operator.validate_call(call, get_h100())->compute_bounds({});
  const Tensor truncated(DType::bf16, {9, 512});
  for (int64_t i = 0; i < truncated.size(); ++i)
    truncated.set_bits(i, narrow_bits(DType::f32, static_cast<float>(bounds.at("q_out")[i].value)) >> 16);
  CHECK(compute_output_verdict(rope_operator, call, {{"q_out", truncated}}).verdict == Verdict::mismatch);
  call.params["bf16_rounding"] = "truncate";
  CHECK(compute_output_verdict(rope_operator, call, {{"q_out", truncated}}).verdict == Verdict::bounded);
}

TEST_CASE("the limits of the bound check") {
  constexpr int64_t kCount = 4096;
  const Output output{
      "y", Output::Kind::out_of_place, DType::f16, {1, kCount}, Footprint::make_full_footprint({1, kCount})};
  const Tensor actual(DType::f16, output.shape);
  std::vector<Bound> bounds;
  for (uint32_t i = 0; i < kCount; ++i) {
    const uint32_t code = 0x3c00 + i;
    const double value = widen_bits(DType::f16, code);
    bounds.push_back({value, widen_bits(DType::f16, code - 1), widen_bits(DType::f16, code + 1), 0, false});
    actual.set_bits(i, code + i % 3 - 1);
  }
  SUBCASE("errors at the limit, in both directions, pass") {
    CHECK(find_bound_violations(output, actual, bounds).count == 0);
    CHECK(check_bias(output, actual, bounds).count == 0);
  }
  SUBCASE("one step further fails, and so does NaN") {
    actual.set_bits(0, actual.get_bits(0) - 1);
    actual.set_bits(2, actual.get_bits(2) + 1);
    actual.set_bits(9, 0x7fff);
    CHECK(find_bound_violations(output, actual, bounds).count == 3);
  }
  SUBCASE("errors that are each admitted, but all toward zero, fail") {
    for (uint32_t i = 0; i < kCount; ++i) actual.set_bits(i, 0x3c00 + i - i % 2);
    CHECK(find_bound_violations(output, actual, bounds).count == 0);
    CHECK(check_bias(output, actual, bounds).description.c_str() ==
          doctest::Contains("mean error toward zero of 0.50 ulp"));
  }
  SUBCASE("a number does not pass for NaN") {
    bounds[5] = {NAN, NAN, NAN, 0, true};
    CHECK(find_bound_violations(output, actual, bounds).count == 1);
  }
}

}  // namespace
}  // namespace lanecheck
