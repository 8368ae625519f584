#include <doctest/doctest.h>

#include <cmath>

#include "golden/files/case_file.h"
#include "harness/verdict/verdict.h"
#include "tests/paged_attention_reference/support.h"

namespace lanecheck::test {
namespace {

struct RecordedDump {
  Call call;
  Tensors written;

  explicit RecordedDump(const std::string& name) {
    const CaseFile file = read_case_file(LANECHECK_TEST_DATA "/dumps/attn_h256_" + name + ".h5");
    call = {file.params, file.inputs};
    written["output"] =
        validate_attention(call).find_output("output").gather_written(file.outputs.at("output"));
  }

  Result compute_output_verdict() const {
    Result result;
    compute_verdict(
        {get_paged_attention_operator(), validate_attention(call), find_target("sm90"), nullptr, nullptr},
        {written, {}}, result);
    return result;
  }
};

Call make_decode_call(DType type, const std::vector<int64_t>& past_lengths) {
  return AttentionCallBuilder{
      type, 12, 2, 256, 128, past_lengths, std::vector<int64_t>(past_lengths.size(), 1), /*appends=*/true}
      .build_call();
}

TEST_CASE("recordings of XQA on an H100 are exact, and within the bound too") {
  for (const char* name : {"xqa", "xqa_long"}) {
    RecordedDump dump(name);
    const Result result = dump.compute_output_verdict();
    CHECK(result.verdict == Verdict::exact);
    CHECK(result.recipe == "xqa");
    CHECK(is_bounded(dump.call, dump.written));

    dump.call.params["sm_count"] = 4;
    CHECK(dump.compute_output_verdict().verdict == Verdict::bounded);
  }
}

TEST_CASE("recordings of FlashAttention 2 and cuDNN are bounded") {
  for (const char* name : {"flash2", "cudnn"})
    CHECK(RecordedDump(name).compute_output_verdict().verdict == Verdict::bounded);
}

TEST_CASE("recipe xqa is within the bound with each feature") {
  for (const DType type : kActivationTypes) {
    for (const int64_t sm_count : {1, 132}) {
      const auto check_feature = [&](const char* feature, const std::function<void(Call&)>& add) {
        INFO(std::string(feature), " ", get_name(type), " ", sm_count);
        Call call = make_decode_call(type, {700, 0, 255});
        call.params["sm_count"] = sm_count;
        add(call);
        CHECK(is_bounded(call, run_recipe(call, "xqa")));
      };
      check_feature("window", [](Call& call) { call.params["local_window_size"] = 300; });
      check_feature("sinks",
                    [&](Call& call) { call.inputs["head_sink"] = make_random_normal(1, type, {12}, 2, 4); });
      check_feature("prologue", [](Call& call) { add_prologue(call, 32); });
      check_feature("INT8 per channel", [](Call& call) { quantize_caches(call, DType::int8, true); });
      check_feature("FP8 per tensor", [](Call& call) { quantize_caches(call, DType::e4m3fn, false); });
    }
  }
}

TEST_CASE("recipe xqa keeps upstream's hazards, which the bound rejects") {
  Call call = make_decode_call(DType::f16, {299});
  const auto get_first_output = [&] { return run_recipe(call, "xqa").at("output").get_value(0); };

  SUBCASE("an unmapped block adds logits of zero to the denominator") {
    call.inputs["query"] = call.inputs["query"].make_zeros_like(DType::f16);
    for (const char* name : {"value", "value_cache"})
      call.inputs[name] = map_elements(call.inputs[name], DType::f16, [](int64_t, double) { return 1; });
    call.inputs["block_table"].set_bits(1, -1);
    CHECK(get_first_output() == doctest::Approx(172.0 / 300).epsilon(1e-3));
  }
  SUBCASE("NaN below the window leaks from the window's first tile only") {
    call.params["local_window_size"] = 10;
    set_element(call.inputs["value_cache"], get_cache_index(call, 0, 255), NAN);
    CHECK_FALSE(std::isnan(get_first_output()));
    set_element(call.inputs["value_cache"], get_cache_index(call, 0, 256), NAN);
    CHECK(std::isnan(get_first_output()));
  }
  SUBCASE("logits far below -1e5 give NaN") {
    for (const char* name : {"query", "key", "key_cache"})
      call.inputs[name] = map_elements(call.inputs[name], DType::f16, [](int64_t, double) { return 1; });
    call.params["scale"] = -1000;
    CHECK(std::isnan(get_first_output()));
  }
  CHECK_FALSE(is_bounded(call, run_recipe(call, "xqa")));
}

TEST_CASE("recipe xqa rejects the calls that NVIDIA's kernel does not support") {
  const auto get_unsupported_reason = [](const Call& call) {
    return doctest::String(validate_attention(call)
                               .check_recipe_support(get_paged_attention_operator().find_recipe("xqa"))
                               .error_or("")
                               .c_str());
  };
  CHECK(get_unsupported_reason(AttentionCallBuilder{.new_token_counts{1, 1}}.build_call()) ==
        doctest::Contains("head size"));
  CHECK(get_unsupported_reason(AttentionCallBuilder{.head_dim = 256, .new_token_counts{2, 0}}.build_call()) ==
        doctest::Contains("one new token"));
  CHECK(get_unsupported_reason(
            AttentionCallBuilder{.q_heads = 64, .head_dim = 256, .new_token_counts{1, 1}}.build_call()) ==
        doctest::Contains("at most 16"));

  Call call = make_decode_call(DType::f16, {3});
  CHECK(get_unsupported_reason(call) == "");
  SUBCASE("a soft cap") {
    call.params["softcap"] = 50;
    CHECK(get_unsupported_reason(call) == doctest::Contains("soft cap"));
  }
  SUBCASE("E5M2") {
    quantize_caches(call, DType::e5m2, false);
    CHECK(get_unsupported_reason(call) == doctest::Contains("e5m2"));
  }
  SUBCASE("per-head scales") {
    quantize_caches(call, DType::int8, false);
    call.inputs["v_scale"] = make_floats(DType::f32, {1, 2}, {1, 2});
    CHECK(get_unsupported_reason(call) == doctest::Contains("per-head"));
  }
}

}  // namespace
}  // namespace lanecheck::test
