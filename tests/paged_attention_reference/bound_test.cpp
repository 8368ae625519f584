#include <doctest/doctest.h>

#include "harness/report/text.h"
#include "harness/verdict/bound_check.h"
#include "tests/paged_attention_reference/patterns.h"
#include "tests/paged_attention_reference/simulated_kernel.h"

namespace lanecheck::test {
namespace {

const std::vector<SimulatedKernel> kKernels{
    {.is_backward = true},
    {.split_count = 5, .sums_rounded_weights = true, .power_of_two_maximum = true},
    {.split_count = 2, .matrix_unit = false, .power_of_two_maximum = true}};

void check_bounded(const Call& call, const Tensors& written) {
  const Result result = compute_bound_verdict(call, written);
  CHECK_MESSAGE(result.verdict == Verdict::bounded, format_result(result));
}

// For data on which the bound may be too wide to give a verdict.
void check_not_rejected(const Call& call, const Tensors& written) {
  const Result result = compute_bound_verdict(call, written);
  CHECK_MESSAGE(!result.has_failed(), format_result(result));
}

Verdict get_scaled_verdict(const Call& call, const Tensor& output, double factor = 1) {
  const Tensor scaled =
      map_elements(output, output.get_dtype(), [=](int64_t, double x) { return factor * x; });
  return compute_bound_verdict(call, {{"output", scaled}}).verdict;
}

// Whether a correct kernel's output for `executed_call` passes as the output of `requested_call`.
bool is_accepted_for(const Call& requested_call, const Call& executed_call) {
  return is_bounded(
      requested_call,
      {{"output", SimulatedKernel{.split_count = 4}.compute_outputs(executed_call).at("output")}});
}

TEST_CASE("allowed arithmetic passes on data with correlated errors") {
  for (const DType type : kActivationTypes) {
    for (const std::string_view pattern : kPatterns) {
      INFO(get_name(type), " ", pattern);
      Call call = AttentionCallBuilder{type, 4, 1, 64, 16, {3000, 0, 70}, {1, 9, 2}}.build_call();
      apply_pattern(call, pattern);
      call.params["lse_base"] = std::string("e");
      // In some heads the two groups of values cancel so far that zeros would pass.
      const auto check = type == DType::bf16 && pattern == "two logits" ? check_not_rejected : check_bounded;
      for (const SimulatedKernel& kernel : kKernels) check(call, kernel.compute_outputs(call));

      call = AttentionCallBuilder{type, 3, 1, 256, 128, {1500}, {1}}.build_call();
      apply_pattern(call, pattern);
      call.params["sm_count"] = 2;
      check_bounded(call, run_recipe(call, "xqa"));
    }
  }
}

TEST_CASE("allowed arithmetic passes with every feature, whether or not the caches were recorded") {
  for (const DType type : kActivationTypes) {
    for (const DType cache : {type, DType::int8, DType::e4m3fn}) {
      for (const std::string_view pattern : {"normal", "keys as values", "constant"}) {
        INFO(get_name(type), " ", get_name(cache), " ", pattern);
        Call call =
            AttentionCallBuilder{type, 4, 2, 64, 16, {500, 0}, {3, 20}, /*appends=*/true}.build_call();
        apply_pattern(call, pattern);
        add_prologue(call, 16);
        if (cache != type) quantize_caches(call, cache, cache == DType::int8);
        call.params.insert({{"softcap", 5}, {"local_window_size", 400}});
        call.inputs["head_sink"] = make_random_normal(1, type, {4}, 2);
        const Tensors written =
            SimulatedKernel{.split_count = 3, .dequantizes_first = true}.compute_outputs(call);
        check_bounded(call, written);
        check_bounded(call, {{"output", written.at("output")}});
      }
    }
  }
}

TEST_CASE("one token lost from 64K is rejected at 24/4/256 in f16") {
  Call call = AttentionCallBuilder{DType::f16, 24, 4, 256, 128, {65535}, {1}}.build_call();
  const PagedAttention validated_call = validate_attention(call);
  const Bounds bounds = validated_call.compute_bounds({});
  const auto count_outside_bound = [&] {
    return find_bound_violations(validated_call.find_output("output"), run_recipe(call, "xqa").at("output"),
                                 bounds.at("output"))
        .count;
  };
  CHECK(count_outside_bound() == 0);

  call.params["local_window_size"] = 65535;
  CHECK_MESSAGE(count_outside_bound() > 0, "without the first token");
  call.params.clear();
  call.inputs["past_seqlens"] = make_integers({65534});
  CHECK_MESSAGE(count_outside_bound() > 0, "without the last token");
}

TEST_CASE("allowed arithmetic passes beside an attention sink") {
  for (const std::string_view pattern :
       {"normal", "same-signed", "keys as values", "opposed halves", "two logits"}) {
    for (const auto& [sink_fraction, logit_deviation] :
         {std::pair{0.9, 1.0}, {0.998, 1.0}, {0.9995, 1.0}, {0.998, 0.1}, {0.999, 0.0}}) {
      INFO(pattern, " ", sink_fraction, " ", logit_deviation);
      Call call = AttentionCallBuilder{DType::f16, 2, 1, 32, 16, {8191}, {1}}.build_call();
      apply_pattern(call, pattern);
      add_attention_sink(call, sink_fraction, logit_deviation);
      call.params["lse_base"] = std::string("e");
      for (const SimulatedKernel& kernel : {SimulatedKernel{}, kKernels[1], kKernels[2]})
        check_not_rejected(call, kernel.compute_outputs(call));
    }
  }
}

TEST_CASE("an attention sink does not hide the other keys of a long row") {
  for (const double sink_fraction : {0.8, 0.9}) {
    Call call = AttentionCallBuilder{DType::f16, 4, 1, 64, 128, {65535}, {1}}.build_call();
    add_attention_sink(call, sink_fraction);
    const Tensor correct_output = SimulatedKernel{}.compute_outputs(call).at("output");
    CHECK(get_scaled_verdict(call, correct_output) == Verdict::bounded);
    CHECK(get_scaled_verdict(call, correct_output, 0) == Verdict::mismatch);

    Call unmapped_call = call;
    unmapped_call.inputs["block_table"] = call.inputs["block_table"].make_copy();
    for (int page = 100; page < 108; ++page) unmapped_call.inputs["block_table"].set_bits(page, -1);
    CHECK(get_scaled_verdict(call, SimulatedKernel{}.compute_outputs(unmapped_call).at("output")) ==
          Verdict::mismatch);
  }

  Call call = AttentionCallBuilder{DType::f16, 4, 1, 64, 128, {65535}, {1}}.build_call();
  call.inputs["head_sink"] = make_floats(DType::f32, {4}, {13, 13, 13, 13});
  const Tensor correct_output = SimulatedKernel{}.compute_outputs(call).at("output");
  CHECK(get_scaled_verdict(call, correct_output) == Verdict::bounded);
  CHECK(get_scaled_verdict(call, correct_output, 0.9) == Verdict::mismatch);
}

TEST_CASE("a result is not passed if zeros would be, even for one sequence of a batch") {
  Call call = AttentionCallBuilder{DType::f16, 4, 1, 64, 16, {8191, 40}, {1, 1}}.build_call();
  add_attention_sink(call, 0.9999);
  const Result result = compute_bound_verdict(call, SimulatedKernel{}.compute_outputs(call));
  CHECK(result.verdict == Verdict::skipped);
  CHECK(result.reason.c_str() ==
        doctest::Contains("zeros would pass too, for 4 of its 8 heads from head 0 of token 0"));

  Tensor& values = call.inputs.at("value_cache");
  values = Tensor(values.get_dtype(), values.get_shape());
  check_bounded(call, SimulatedKernel{}.compute_outputs(call));
}

TEST_CASE("a bf16 prefill whose caches were not recorded still shows an error of 5%") {
  Call call = AttentionCallBuilder{DType::bf16, 4, 1, 128, 16, {0}, {256}, /*appends=*/true}.build_call();
  add_prologue(call, 64);
  const Tensor correct_output = SimulatedKernel{}.compute_outputs(call).at("output");
  CHECK(get_scaled_verdict(call, correct_output) == Verdict::bounded);
  CHECK(get_scaled_verdict(call, correct_output, 0.95) == Verdict::mismatch);
  Call executed_call = call;
  executed_call.params["scale"] = 1.05 / std::sqrt(128);
  CHECK(get_scaled_verdict(call, SimulatedKernel{}.compute_outputs(executed_call).at("output")) ==
        Verdict::mismatch);
}

TEST_CASE("a bias that all channels of a row share is not a false positive") {
  Call call = AttentionCallBuilder{DType::bf16, 1, 1, 256, 128, {4062}, {1}}.build_call();
  for (uint64_t seed = 0; seed < 8; ++seed) {
    call.inputs["query"] = make_random_normal(seed, DType::bf16, {1, 1, 256});
    Call patterned = call;
    apply_pattern(patterned, "two logits");
    check_not_rejected(patterned, run_recipe(patterned, "xqa"));
  }
}

TEST_CASE("a lost page is rejected, on flat data too") {
  for (const DType type : kActivationTypes) {
    for (const std::string_view pattern : {"normal", "flat"}) {
      INFO(get_name(type), " ", pattern);
      Call call = AttentionCallBuilder{type, 6, 1, 64, 16, {8191}, {1}, /*appends=*/true}.build_call();
      apply_pattern(call, pattern);
      add_prologue(call, 16);
      Call unmapped_call = call;
      unmapped_call.inputs["block_table"] = call.inputs["block_table"].make_copy();
      CHECK(is_accepted_for(call, unmapped_call));
      unmapped_call.inputs["block_table"].set_bits(100, -1);
      CHECK_FALSE(is_accepted_for(call, unmapped_call));
    }
  }
}

TEST_CASE("a window that is off by one is rejected") {
  for (const DType type : kActivationTypes) {
    Call requested_call = AttentionCallBuilder{type, 8, 2, 64, 16, {2000}, {1}}.build_call();
    Call executed_call = requested_call;
    requested_call.params["local_window_size"] = 512;
    for (const int64_t window : {511, 512, 513}) {
      executed_call.params["local_window_size"] = window;
      CHECK(is_accepted_for(requested_call, executed_call) == (window == 512));
    }
  }
}

TEST_CASE("a scale that is 1% off is rejected in f16") {
  const Call requested_call = AttentionCallBuilder{}.build_call();
  Call executed_call = requested_call;
  executed_call.params["scale"] = 1.01 / std::sqrt(32);
  CHECK_FALSE(is_accepted_for(requested_call, executed_call));
}

TEST_CASE("bf16 truncation passes only when declared") {
  for (const AttentionCallBuilder& builder :
       {AttentionCallBuilder{DType::bf16, 32, 8, 128, 16, {1000, 700, 300, 2000}, {1, 1, 1, 1}},
        AttentionCallBuilder{DType::bf16, 8, 2, 64, 16, {0}, {128}},
        AttentionCallBuilder{DType::bf16, 32, 8, 128, 16, {39, 39}, {1, 1}}}) {
    for (const bool truncates_weights : {false, true}) {
      Call call = builder.build_call();
      const Tensors written =
          SimulatedKernel{.truncates_output = true, .truncates_weights = truncates_weights}.compute_outputs(
              call);
      const Result result = compute_bound_verdict(call, written);
      REQUIRE(result.verdict == Verdict::mismatch);
      const std::string& message = result.differences[0].description;
      CHECK_MESSAGE(
          (message.contains("mean error toward zero") || message.contains("output is multiplied by 0.99")),
          message);
      call.params["bf16_rounding"] = "truncate";
      check_bounded(call, written);
    }
  }
}

}  // namespace
}  // namespace lanecheck::test
