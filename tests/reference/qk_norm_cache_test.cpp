#include <cmath>

#include "reference/numerics/convert.h"
#include "reference/ops/qk_norm_cache/spec.h"
#include "tests/reference/support.h"

namespace lanecheck {
namespace {

using doctest::Contains;

const Operator& get_norm_operator() { return get_qk_norm_cache_operator(); }

Tensor make_constant(Shape shape, float value) {
  const std::vector<float> values(count_elements(shape), value);
  return Tensor::make_from_floats(DType::bf16, std::move(shape), values);
}

TEST_CASE("qk_norm_cache: a worked case") {
  // Every channel is 3, so it normalises to 1. A quarter turn then negates the first half of the rotated
  // ones.
  Call call = make_test_call(
      "qk_norm_cache tokens=1 q_heads=1 kv_heads=1 index_heads=1 rotary_dim=8 cache_dtype=fp8 "
      "index_cache_dtype=fp8 eps=1e-30");
  call.inputs["qkv"] = make_constant({1, 640}, 3);
  for (const auto& [name, weight] : {std::pair{"q_weight", 1.0F},
                                     {"k_weight", 6.0F},
                                     {"index_q_weight", 2.0F},
                                     {"index_k_weight", 999.0F}}) {
    call.inputs[name] = make_constant({128}, weight);
  }
  call.inputs["cos_sin"] = Tensor::make_from_floats(DType::bf16, {1, 8}, {0, 0, 0, 0, 1, 1, 1, 1});
  call.inputs["positions"] = Tensor(DType::int64, {1});

  const std::map<std::string, double> expected{
      {"q_out", 2}, {"index_q_out", 3}, {"key_cache", 448}, {"index_cache", 448}};
  const Tensors actual = run_default_model(get_norm_operator(), call);
  const Bounds bounds = get_norm_operator().validate_call(call, get_h100())->compute_bounds(actual);
  for (const auto& [name, magnitude] : expected) {
    for (const int channel : {3, 4, 127}) {
      CHECK(actual.at(name).get_value(channel) == (channel < 4 ? -magnitude : magnitude));
      CHECK(bounds.at(name)[channel].low == actual.at(name).get_value(channel));
      CHECK(bounds.at(name)[channel].high == actual.at(name).get_value(channel));
    }
  }
  CHECK(actual.at("k_scale").get_value(0) == doctest::Approx(7.0 / 448));
  CHECK(actual.at("v_scale").get_value(0) == 3.0F / 448);

  call.params["weight_offset"] = 0;
  CHECK(run_default_model(get_norm_operator(), call).at("q_out").get_value(127) == 1);
  call.inputs["qkv"] = make_constant({1, 640}, 0);
  CHECK(run_default_model(get_norm_operator(), call).at("k_scale").get_value(0) == 1);
}

TEST_CASE("qk_norm_cache: every pairing of cache types is accepted or rejected by name") {
  const Call base = make_test_call("qk_norm_cache tokens=1");
  const auto resolve_uint8 = [](DType type) { return type == DType::uint8 ? DType::e4m3fn : type; };
  const auto is_allowed = [&](DType type) {
    return type == DType::bf16 || is_quantized(resolve_uint8(type));
  };
  constexpr int kTypeCount = kPublicDTypes.size();
  for (int pairing = 0; pairing < kTypeCount * kTypeCount * kTypeCount; ++pairing) {
    const auto key = kPublicDTypes.at(pairing % kTypeCount);
    const auto value = kPublicDTypes.at(pairing / kTypeCount % kTypeCount);
    const auto index = kPublicDTypes.at(pairing / kTypeCount / kTypeCount);
    Call call = base;
    for (const auto& [name, type] :
         {std::pair{"key_cache", key}, {"value_cache", value}, {"index_cache", index}}) {
      call.inputs[name] = call.inputs[name].make_zeros_like(type);
    }
    const auto format_type_error = [](const char* name, DType type, std::string_view types) {
      return fmt::format("{} has type {}; it must be {}", name, get_name(type), types);
    };
    constexpr std::string_view kAllowedTypes =
        "bf16 or int8 or e4m3fn or e5m2 or e4m3fnuz or e5m2fnuz or uint8";
    std::string expected;
    if (!is_allowed(key)) {
      expected = format_type_error("key_cache", key, kAllowedTypes);
    } else if (!is_allowed(value)) {
      expected = format_type_error("value_cache", value, kAllowedTypes);
    } else if (resolve_uint8(key) != resolve_uint8(value)) {
      expected = format_type_error("value_cache", resolve_uint8(value), get_name(resolve_uint8(key))) +
                 ", as key_cache is";
    } else if (!is_fp8(resolve_uint8(key))) {
      if (index != DType::bf16 && resolve_uint8(index) != DType::e4m3fn && index != DType::e4m3fnuz)
        expected = format_type_error("index_cache", index, "bf16 or e4m3fn or e4m3fnuz or uint8");
    } else if (index != DType::bf16 && resolve_uint8(index) != resolve_uint8(key)) {
      expected =
          format_type_error("index_cache", index,
                            resolve_uint8(key) == DType::e4m3fn ? "bf16 or e4m3fn or uint8"
                                                                : fmt::format("bf16 or {}", get_name(key)));
    }
    CHECK(get_validation_error(get_norm_operator(), call) == expected);
  }
}

TEST_CASE("qk_norm_cache: other validation errors name the tensor") {
  Call call = make_test_call("qk_norm_cache tokens=1 cache_dtype=fp8 index_slots=own");
  std::string expected;
  SUBCASE("scales without per_token") {
    call.params["kv_scaling"] = "unit";
    expected = "k_scale is given, but kv_scaling is unit";
  }
  SUBCASE("per_token without scales") {
    call.inputs.erase("v_scale");
    expected = "input v_scale is missing";
  }
  SUBCASE("per_token without FP8") {
    for (const char* name : {"key_cache", "value_cache"})
      call.inputs[name] = call.inputs[name].make_zeros_like(DType::bf16);
    expected = "key_cache has type bf16; with kv_scaling=per_token it must be quantised";
  }
  SUBCASE("a slot out of range") {
    call.inputs["index_slot_mapping"].set_bits(0, 48);
    expected = "index_slot_mapping[0] is 48, past the cache's 48 slots";
  }
  SUBCASE("a position out of range") {
    call.inputs["positions"].set_bits(0, 64);
    expected = "positions[0] is 64";
  }
  SUBCASE("head counts that do not fill a row") {
    call.params["index_heads"] = 2;
    expected = "qkv has shape (1, 1792)";
  }
  CHECK(get_validation_error(get_norm_operator(), call).c_str() == Contains(expected.c_str()));
}

TEST_CASE("qk_norm_cache: a weight, table or scale of another type is rejected") {
  const Call base = make_test_call("qk_norm_cache tokens=1 cache_dtype=fp8");
  for (const std::string name : {"q_weight", "k_weight", "index_q_weight", "index_k_weight", "cos_sin",
                                 "k_scale", "v_scale", "positions", "slot_mapping"}) {
    Call call = base;
    call.inputs[name] = call.inputs[name].make_zeros_like(DType::f16);
    CHECK(get_validation_error(get_norm_operator(), call).starts_with(name + " has type f16; it must be "));
    CHECK(get_validation_error(get_norm_operator(), call).c_str() ==
          Contains(std::string(get_name(base.inputs.at(name).get_dtype())).c_str()));
  }
}

TEST_CASE("qk_norm_cache: uint8 means the target's dialect") {
  const Call call = make_test_call("qk_norm_cache cache_dtype=fp8 storage=uint8");
  CHECK(get_norm_operator().validate_call(call, get_h100())->find_output("key_cache").dtype == DType::e4m3fn);
  CHECK(get_norm_operator().validate_call(call, find_target("gfx942"))->find_output("key_cache").dtype ==
        DType::e4m3fnuz);
}

TEST_CASE("qk_norm_cache: the edge data reaches what FP8 gets wrong") {
  const Call call = make_test_call(
      "qk_norm_cache tokens=32 data=edges cache_dtype=fp8 kv_scaling=unit index_cache_dtype=fp8");
  const auto validated_call = get_norm_operator().validate_call(call, get_h100());
  const Tensors actual = validated_call->run_model(get_norm_operator().recipes.front());
  const Bounds bounds = validated_call->compute_bounds(actual);
  for (const char* name : {"key_cache", "value_cache", "index_cache"}) {
    std::set<std::string> covered_conditions;
    for (int64_t i = 0; i < actual.at(name).size(); ++i) {
      const double y = round_to(DType::bf16, bounds.at(name)[i].value);
      if (std::abs(y) > 464 && std::abs(actual.at(name).get_value(i)) == 448)
        covered_conditions.insert("saturation");
      if (actual.at(name).get_bits(i) == 0x80) covered_conditions.insert(y == 0 ? "-0" : "underflow");
      if (std::abs(y - round_to(DType::e4m3fn, y)) == get_ulp(DType::e4m3fn, y) / 2)
        covered_conditions.insert("midpoint");
    }
    CHECK(covered_conditions.size() == 4);
  }
}

TEST_CASE("qk_norm_cache: other head sizes and pairings get a bound") {
  for (const int64_t head_dim : {64, 256}) {
    const Tensor qkv = make_constant({1, 3 * head_dim}, -5);
    const Call call{{{"q_heads", 1}, {"kv_heads", 1}, {"pairing", "interleaved"}, {"weight_offset", 0}},
                    {{"qkv", qkv},
                     {"q_weight", make_constant({head_dim}, 2)},
                     {"k_weight", make_constant({head_dim}, 2)},
                     {"cos_sin", Tensor::make_from_floats(DType::f32, {1, 8}, {0, 1, 1, 1, 1, 0, 0, 0})},
                     {"positions", Tensor(DType::int32, {1})}}};
    const Tensor written = make_constant({1, 2 * head_dim}, -2);
    CHECK(compute_output_verdict(get_norm_operator(), call, {{"qkv", written}}).verdict == Verdict::mismatch);
    for (const int64_t first : {int64_t{0}, head_dim}) written.set_bits(first, narrow_bits(DType::bf16, 2));
    CHECK(compute_output_verdict(get_norm_operator(), call, {{"qkv", written}}).verdict == Verdict::bounded);
  }
}

}  // namespace
}  // namespace lanecheck
