#include <doctest/doctest.h>

#include <cmath>
#include <numbers>

#include "reference/ops/paged_attention/prologue_model.h"
#include "tests/paged_attention_reference/simulated_kernel.h"
#include "tests/paged_attention_reference/support.h"

namespace lanecheck::test {
namespace {

using doctest::Approx;

// One head, and the last `queries` of three tokens. The weights are 1 : 2 : 4, and channel j of the output is
// the weight of position j.
Call make_three_key_call(int64_t queries = 1) {
  Call call = AttentionCallBuilder{.q_heads = 1,
                                   .kv_heads = 1,
                                   .head_dim = 8,
                                   .block_size = 1,
                                   .past_lengths{3 - queries},
                                   .new_token_counts{queries}}
                  .build_call();
  call.params["scale"] = std::numbers::ln2;
  call.inputs["query"] =
      map_elements(call.inputs["query"], DType::f16, [](int64_t i, double) { return i % 8 == 0; });
  for (int64_t j = 0; j < 3; ++j) {
    for (int64_t channel = 0; channel < 8; ++channel) {
      set_element(call.inputs["key_cache"], get_cache_index(call, 0, j) + channel, static_cast<double>(j));
      set_element(call.inputs["value_cache"], get_cache_index(call, 0, j) + channel, channel == j ? 1 : 0);
    }
  }
  return call;
}

void check_weights(const Call& call, const std::vector<double>& weights, double sink = 0) {
  const std::vector<double> output = compute_exact_values(call);
  for (size_t j = 0; j < 3; ++j)
    CHECK(output[j] == Approx(weights[j] / (weights[0] + weights[1] + weights[2] + sink)).epsilon(1e-7));
}

TEST_CASE("worked cases of the softmax") {
  Call call = make_three_key_call();
  SUBCASE("plain") { check_weights(call, {1, 2, 4}); }
  SUBCASE("the window counts the query's own token") {
    call.params["local_window_size"] = 2;
    check_weights(call, {0, 2, 4});
  }
  SUBCASE("a sink is neither scaled nor capped") {
    call.inputs["head_sink"] = make_floats(DType::f16, {1}, {2});
    call.params["softcap"] = 0.5;
    const auto compute_capped_weight = [](double key) {
      return std::exp(0.5 * std::tanh(key * std::numbers::ln2 / 0.5));
    };
    check_weights(call, {1, compute_capped_weight(1), compute_capped_weight(2)}, std::exp(2));
  }
  SUBCASE("an unmapped block is masked") {
    call.inputs["block_table"].set_bits(1, -1);
    check_weights(call, {1, 0, 4});
  }
  SUBCASE("a row with nothing visible must be zero") {
    call.inputs["block_table"] = make_integers({-1, -1, -1}).view_with_shape({1, 3});
    const Tensor output(DType::f16, {1, 8});
    CHECK(is_bounded(call, {{"output", output}}));
    output.set_bits(3, 1);
    CHECK_FALSE(is_bounded(call, {{"output", output}}));
  }
  SUBCASE("an earlier token sees later ones only if the call is not causal") {
    call = make_three_key_call(2);
    check_weights(call, {1, 2, 0});
    call.params = {{"scale", std::numbers::ln2}, {"is_causal", 0}, {"local_window_size", 1}};
    check_weights(call, {0, 2, 4});
  }
  SUBCASE("the default scale is one over the root of the head size") {
    call.params.clear();
    check_weights(call, {1, std::exp(1 / std::sqrt(8)), std::exp(2 / std::sqrt(8))});
  }
  SUBCASE("codes are multiplied by their scales") {
    for (const char* name : {"key_cache", "value_cache"})
      call.inputs[name] =
          map_elements(call.inputs[name], DType::int8, [](int64_t, double x) { return 4 * x; });
    call.inputs["k_scale"] = make_floats(DType::f32, {1}, {0.5F});
    call.inputs["v_scale"] = make_floats(DType::f32, {1}, {0.25F});
    check_weights(call, {1, 4, 16});
  }
  SUBCASE("lse is the denominator's logarithm") {
    call.params["lse_base"] = 2;
    CHECK(compute_exact_values(call, "lse")[0] == Approx(std::log2(7)));
    call.params["lse_base"] = std::string("e");
    CHECK(compute_exact_values(call, "lse")[0] == Approx(std::log(7)));
  }
}

TEST_CASE("NaN reaches exactly the outputs that see it") {
  Call call = make_three_key_call(2);
  SUBCASE("in a value") {
    set_element(call.inputs["value_cache"], get_cache_index(call, 0, 2) + 5, NAN);
    const std::vector<double> output = compute_exact_values(call);
    for (size_t i = 0; i < 16; ++i) CHECK(std::isnan(output[i]) == (i == 8 + 5));
  }
  SUBCASE("in a key") {
    set_element(call.inputs["key_cache"], get_cache_index(call, 0, 2) + 5, NAN);
    const std::vector<double> output = compute_exact_values(call);
    for (size_t i = 0; i < 16; ++i) CHECK(std::isnan(output[i]) == (i >= 8));
  }
  Tensors result = SimulatedKernel{.matrix_unit = false}.compute_outputs(call);
  CHECK(is_bounded(call, result));
  set_element(result["output"], 8 + 5, 0);
  CHECK_FALSE(is_bounded(call, result));
}

TEST_CASE("a query head reads the KV head of its group") {
  const Call call = AttentionCallBuilder{.q_heads = 6, .past_lengths{20}, .new_token_counts{1}}.build_call();
  const Tensor& values = call.inputs.at("value_cache");
  for (int64_t i = 0; i < values.size(); ++i) set_element(values, i, i / 32 % 2 == 0 ? 3 : 5);
  const std::vector<double> output = compute_exact_values(call);
  for (size_t head = 0; head < 6; ++head) CHECK(output[head * 32] == Approx(head < 3 ? 3 : 5));
}

TEST_CASE("appending equals attending to a cache that holds the new tokens") {
  Call call =
      AttentionCallBuilder{.past_lengths{30, 0, 9}, .new_token_counts{20, 17, 0}, .appends_rows = true}
          .build_call();
  SUBCASE("plain") {}
  SUBCASE("quantised") { quantize_caches(call, DType::int8, true); }
  const PagedAttention validated_call = validate_attention(call);
  const Tensors written = SimulatedKernel{.dequantizes_first = true}.compute_outputs(call);
  const Bounds bounds = validated_call.compute_bounds(written);
  std::vector<double> appended;
  for (const Bound& bound : bounds.at("output")) appended.push_back(bound.value);

  for (const char* name : {"key_cache", "value_cache"})
    call.inputs[name] = validated_call.make_full_output(validated_call.find_output(name), written.at(name));
  call.inputs.erase("key");
  call.inputs.erase("value");
  check_close(appended, compute_exact_values(call));
}

TEST_CASE("a packed query holds Q, then K, then V") {
  const Call separate = AttentionCallBuilder{.appends_rows = true}.build_call();
  Call packed{{{"num_heads", 4}, {"kv_num_heads", 2}}, separate.inputs};
  packed.inputs["query"] = map_elements(Tensor(DType::f16, {4, 256}), DType::f16, [&](int64_t i, double) {
    const int64_t column = i % 256;
    if (column < 128) return separate.inputs.at("query").get_value(i / 256 * 128 + column);
    return separate.inputs.at(column < 192 ? "key" : "value").get_value(i / 256 * 64 + column % 64);
  });
  packed.inputs.erase("key");
  packed.inputs.erase("value");
  CHECK(validate_attention(packed).find_output("output").shape == Shape{4, 128});
  check_close(compute_exact_values(packed), compute_exact_values(separate));
  CHECK(is_bounded(separate, SimulatedKernel{}.compute_outputs(packed)));
}

TEST_CASE("slot_mapping moves or drops a write, and reads still follow the table") {
  Call call = AttentionCallBuilder{.past_lengths{3}, .new_token_counts{3}, .appends_rows = true}.build_call();
  const int64_t first = get_cache_index(call, 0, 3) / 64;
  call.inputs["slot_mapping"] = make_integers({first + 2, -1, 1 << 20});
  CHECK(validate_attention(call).attention.writes.slots == std::vector{first + 2});
  CHECK(std::isnan(compute_exact_values(call)[0]));
}

TEST_CASE("worked cases of the prologue") {
  Call call =
      AttentionCallBuilder{
          .q_heads = 1, .kv_heads = 1, .past_lengths{1}, .new_token_counts{1}, .appends_rows = true}
          .build_call();
  const auto fill_input = [&](const char* name, const std::function<double(int64_t)>& value) {
    call.inputs[name] =
        map_elements(call.inputs[name], DType::f16, [&](int64_t i, double) { return value(i); });
  };
  const auto check_keys = [&](const std::map<int64_t, double>& expected) {
    const Tensor model_keys = run_prologue(validate_attention(call).attention).keys.get_appended_rows();
    for (const auto& [channel, value] : expected) CHECK(model_keys.get_value(channel) == value);
    CHECK(is_bounded(call, {{"key_cache", model_keys}}));
    model_keys.set_bits(expected.begin()->first, model_keys.get_bits(expected.begin()->first) ^ 4);
    CHECK_FALSE(is_bounded(call, {{"key_cache", model_keys}}));
  };

  SUBCASE("the norm's gain is w") {
    fill_input("key", [](int64_t i) { return i < 8 ? 6 : 0; });
    call.inputs["q_norm_weight"] = make_floats(DType::f16, {32}, std::vector<float>(32, 1));
    call.inputs["k_norm_weight"] = make_floats(DType::f16, {32}, std::vector<float>(32, 0.75F));
    check_keys({{0, 1.5}, {8, 0}});
  }
  SUBCASE("a quarter turn of 16 channels from an offset of 8") {
    fill_input("key", [](int64_t i) { return static_cast<double>(i); });
    call.params = {{"do_rotary", 1}, {"rotary_offset", 8}};
    const Tensor table(DType::f16, {2, 8});
    call.inputs["cos_cache"] = map_elements(table, DType::f16, [](int64_t i, double) { return i < 8; });
    call.inputs["sin_cache"] = map_elements(table, DType::f16, [](int64_t i, double) { return i >= 8; });
    check_keys({{7, 7}, {8, -16}, {16, 8}, {23, 15}, {24, 24}});
    call.params["rotary_interleaved"] = 1;
    check_keys({{7, 7}, {8, -9}, {9, 8}, {23, 22}, {24, 24}});
  }
  SUBCASE("codes round to even and saturate") {
    const std::vector<double> keys{1.25, 1.75, 300, -300, NAN};
    fill_input("key", [&](int64_t i) { return keys[i % 5]; });
    const Call baseline = call;
    const auto use_cache_type = [&](DType type, float scale) {
      call = baseline;
      quantize_caches(call, type, false);
      call.inputs["k_scale"] = make_floats(DType::f32, {1}, {scale});
    };
    use_cache_type(DType::int8, 0.5F);
    check_keys({{0, 2}, {1, 4}, {2, 127}, {3, -128}, {4, 0}});
    use_cache_type(DType::e4m3fn, 0.5F);
    check_keys({{0, 2.5}, {2, 448}, {3, -448}, {4, 448}});
    use_cache_type(DType::int8, 0);
    check_keys({{0, 0}, {2, 0}});
  }
}

}  // namespace
}  // namespace lanecheck::test
