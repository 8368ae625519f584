#include <doctest/doctest.h>

#include <cmath>

#include "harness/verdict/bound_check.h"
#include "reference/ops/paged_attention/models/polynomial_exp2.h"
#include "tests/paged_attention/support.h"

namespace lanecheck::test {
namespace {

void check_inside_bound(const std::string& settings) {
  const auto validated_call = validate_attention(make_test_call(settings));
  for (const std::string recipe : {"mma_tree", "mma_online", "portable"}) {
    const Tensors written = run_recipe(*validated_call, recipe);
    const Bounds bounds = validated_call->compute_bounds(written);
    for (const Output& output : validated_call->get_outputs()) {
      INFO(settings, ": ", recipe, ", ", output.name);
      CHECK(find_bound_violations(output, written.at(output.name), bounds.at(output.name)).count == 0);
      CHECK(check_bias(output, written.at(output.name), bounds.at(output.name)).count == 0);
    }
  }
}

TEST_CASE("each model is inside the oracle's bound, with every feature on every kind of data") {
  for (const char* feature :
       {"", "tokens=5 steps=ragged", "window=70 unmapped=evicted", "unmapped=some form=seq_lens", "sinks=1",
        "softcap=50", "softcap=1.5 scale=0.2", "causal=0 tokens=4", "cache_dtype=fp8", "cache_dtype=e5m2fnuz",
        "cache_dtype=int8 k_quant=per_channel v_quant=per_channel", "qk_norm=1 rotary_dim=32 rotary_offset=8",
        "rotary_dim=64 pairing=interleaved form=packed slots=padded"}) {
    for (const char* data : {"normal", "edges", "peaked", "flat", "same_signed", "specials"}) {
      for (const char* dtype : {"f16", "bf16"}) {
        check_inside_bound(
            fmt::format("q_heads=6 kv_heads=2 head_dim=96 block_size=16 batch=5 context=330 lengths=edges {} "
                        "data={} dtype={}",
                        feature, data, dtype));
      }
    }
  }
}

TEST_CASE("each model is inside the bound at 64K tokens") {
  for (const char* data : {"normal", "edges", "flat", "same_signed"})
    check_inside_bound(fmt::format("q_heads=2 kv_heads=1 head_dim=64 context=65536 data={}", data));
}

constexpr const char* kPrefillSettings =
    "q_heads=4 kv_heads=1 head_dim=32 block_size=16 context=200 tokens=70";

TEST_CASE("containment bounds lie within the full bounds, and have the same violations") {
  for (const char* feature : {"", "window=70 sinks=1", "softcap=1.5 scale=0.2", "cache_dtype=fp8",
                              "qk_norm=1 rotary_dim=32", "scale=1000"}) {
    for (const char* data : {"normal", "peaked", "flat", "same_signed", "specials"}) {
      for (const char* dtype : {"f16", "bf16"}) {
        const std::string settings =
            fmt::format("{} {} data={} dtype={}", kPrefillSettings, feature, data, dtype);
        INFO(settings);
        const auto validated_call = validate_attention(make_test_call(settings));
        const Tensors written = run_recipe(*validated_call, "mma_online");
        const Tensor& output = written.at("output");
        // Errors on both sides of the bound, in the first rows only.
        for (int64_t i = 0; i < 128; ++i) output.set_bits(i, output.get_bits(i) ^ (1 << i % 16));
        const std::vector<Bound> full = validated_call->compute_bounds(written).at("output");
        const std::vector<Bound> inner = validated_call->compute_containment_bounds(written).at("output");
        int64_t wider_count = 0;
        int64_t disagreement_count = 0;
        for (int64_t i = 0; i < output.size(); ++i) {
          wider_count += inner[i].low < full[i].low || inner[i].high > full[i].high;
          disagreement_count +=
              is_within_bound(inner[i], output.get_value(i)) != is_within_bound(full[i], output.get_value(i));
        }
        CHECK(wider_count == 0);
        CHECK(disagreement_count == 0);
      }
    }
  }
}

TEST_CASE("a model stops for one different element, wherever it is, and not for another NaN") {
  const auto validated_call =
      validate_attention(make_test_call(fmt::format("{} data=specials", kPrefillSettings)));
  for (const std::string name : {"mma_tree", "mma_online", "portable"}) {
    INFO(name);
    const Recipe& recipe = validated_call->get_operator().find_recipe(name);
    const Tensors written = validated_call->run_model(recipe);
    const Tensor& output = written.at("output");
    std::vector<int64_t> finite_indices;
    for (int64_t i = 0; i < output.size(); ++i) {
      if (std::isnan(output.get_value(i))) output.set_bits(i, output.get_bits(i) ^ 1);
      if (std::isfinite(output.get_value(i))) finite_indices.push_back(i);
    }
    REQUIRE(std::ssize(finite_indices) < output.size());
    REQUIRE_FALSE(finite_indices.empty());
    CHECK(validated_call->run_model_until_difference(recipe, written).has_value());
    for (const int64_t index : {finite_indices.front(), finite_indices.back()}) {
      const Tensor changed = output.make_copy();
      changed.set_bits(index, changed.get_bits(index) ^ 1);
      CHECK_FALSE(validated_call->run_model_until_difference(recipe, {{"output", changed}}).has_value());
    }
  }
}

TEST_CASE("with data=edges, one key outweighs all others even in bf16 at 64K tokens") {
  Call call =
      make_test_call("q_heads=6 kv_heads=1 head_dim=64 context=65536 data=edges dtype=bf16 form=seq_lens");
  const auto full = validate_attention(call);
  call.inputs["seq_lens"] = Tensor::make_from_integers(DType::int32, {1}, {65535});
  const Tensors truncated_outputs = run_recipe(*validate_attention(call), "mma_tree");
  CHECK(find_bound_violations(full->find_output("output"), truncated_outputs.at("output"),
                              full->compute_bounds(truncated_outputs).at("output"))
            .count > 32);
}

TEST_CASE("the portable exponential is within an ulp or so, and exact at integers") {
  double max_error = 0;
  for (int i = -125'000; i <= 1000; ++i) {
    const float x = static_cast<float>(i) / 1000;
    max_error = std::max(max_error, std::abs(compute_polynomial_exp2(x) / std::exp2(double{x}) - 1));
  }
  CHECK(max_error < 0x1p-23);
  CHECK(compute_polynomial_exp2(-7) == 0x1p-7F);
  CHECK(compute_polynomial_exp2(-INFINITY) == 0);
  CHECK(std::isnan(compute_polynomial_exp2(NAN)));
}

}  // namespace
}  // namespace lanecheck::test
