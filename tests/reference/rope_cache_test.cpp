#include "kernels/rope_cache/wave_width.h"
#include "reference/ops/rope_cache/spec.h"
#include "tests/reference/support.h"

namespace lanecheck {
namespace {

using doctest::Contains;
using Values = std::vector<double>;

const Operator& get_rope_operator() { return get_rope_cache_operator(); }

Tensor make_bf16(Shape shape, const std::vector<float>& values) {
  return Tensor::make_from_floats(DType::bf16, std::move(shape), values);
}

Call make_single_head_call(const std::vector<float>& x, const std::vector<float>& cos,
                           const std::vector<float>& sin) {
  return {{{"rotary_dim", 2 * std::ssize(cos)}},
          {{"q", make_bf16({1, 1, std::ssize(x)}, x)},
           {"cos", make_bf16({1, std::ssize(cos)}, cos)},
           {"sin", make_bf16({1, std::ssize(sin)}, sin)},
           {"positions", Tensor::make_from_integers(DType::int32, {1}, {0})}}};
}

TEST_CASE("rope_cache: a worked rotation, in model and oracle") {
  Call call = make_single_head_call({1, 2, 3, 4, 5, 6}, {0, 0.5F}, {1, 0.25F});
  Values expected{-3, 0, 1, 2.5, 5, 6};
  SUBCASE("neox") {}
  SUBCASE("interleaved") {
    call.params["pairing"] = "interleaved";
    expected = {-2, 1, 0.5, 2.75, 5, 6};
  }
  const auto validated_call = get_rope_operator().validate_call(call, get_h100());
  for (const Recipe& recipe : get_rope_operator().recipes)
    CHECK(get_values(validated_call->run_model(recipe).at("q_out")) == expected);
  const Bounds bounds = validated_call->compute_bounds({});
  for (size_t i = 0; i < expected.size(); ++i) {
    const Bound& bound = bounds.at("q_out")[i];
    CHECK(Values{bound.value, bound.low, bound.high} == Values(3, expected[i]));
  }
}

TEST_CASE("rope_cache: each_op rounds the products and fp32 does not") {
  // (1 + 2^-7)² − (1 + 2^-6) is 2^-14, all of which the rounded product loses.
  const auto validated_call = get_rope_operator().validate_call(
      make_single_head_call({1 + 0x1p-7F, 1 + 0x1p-6F}, {1 + 0x1p-7F}, {1}), get_h100());
  CHECK(validated_call->run_model(get_rope_operator().find_recipe("fp32")).at("q_out").get_value(0) ==
        0x1p-14);
  CHECK(validated_call->run_model(get_rope_operator().find_recipe("each_op")).at("q_out").get_value(0) == 0);
}

TEST_CASE("rope_cache: each layout puts channel 13 of head 1 in slot 21 where its shape says") {
  const std::map<std::string, std::pair<Shape, Shape>> expected_coordinates{
      {"flash", {{1, 5, 1, 13}, {1, 5, 1, 13}}},
      {"hnd", {{1, 1, 5, 13}, {1, 1, 5, 13}}},
      {"non_flash", {{1, 1, 3, 5, 1}, {1, 1, 13, 5}}},
      {"shuffle", {{1, 1, 3, 5, 1}, {1, 1, 1, 13, 1}}}};
  for (const auto& [layout, expected] : expected_coordinates) {
    Call call = make_test_call("rope_cache tokens=1 head_dim=32 tile=4 layout=" + layout);
    call.inputs["slot_mapping"] = Tensor::make_from_integers(DType::int64, {1}, {21});
    const auto validated_call = get_rope_operator().validate_call(call, get_h100());
    const auto get_coordinates = [&](const char* name) {
      const Output& cache = validated_call->find_output(name);
      return unravel_index(cache.written.get_flat_index(32 + 13), cache.shape);
    };
    CHECK(get_coordinates("key_cache") == expected.first);
    CHECK(get_coordinates("value_cache") == expected.second);
  }
}

TEST_CASE("rope_cache: an FP8 cache divides, rounds to even, saturates and keeps NaN") {
  const Tensor x = make_bf16({1, 1, 8}, {2, 34, 38, 2000, -INFINITY, NAN, -0.0F, -0x1p-20F});
  const Tensor two = Tensor::make_from_floats(DType::f32, {1}, {2});
  const std::map<DType, std::vector<uint8_t>> codes{
      {DType::e4m3fn, {0x38, 0x58, 0x5a, 0x7e, 0xfe, 0x7f, 0x80, 0x80}},
      {DType::e4m3fnuz, {0x40, 0x60, 0x62, 0x7f, 0xff, 0x80, 0x00, 0x00}}};
  for (const auto& [type, expected] : codes) {
    const Tensor cache(type, {1, 1, 1, 8});
    const Call call{{},
                    {{"k", x},
                     {"v", x},
                     {"key_cache", cache},
                     {"value_cache", cache},
                     {"k_scale", two},
                     {"v_scale", two},
                     {"slot_mapping", Tensor(DType::int64, {1})}}};
    const Tensor stored = run_default_model(get_rope_operator(), call).at("key_cache");
    CHECK(std::vector(stored.get_data<uint8_t>(), stored.get_data<uint8_t>() + 8) == expected);
  }
}

TEST_CASE("rope_cache: other frameworks' forms give the same bits") {
  const Call baseline = make_test_call("rope_cache head_dim=16 rotary_dim=8 cache_dtype=fp8 slots=padded");
  const Tensors expected = run_default_model(get_rope_operator(), baseline);
  Call call = baseline;
  Tensors& inputs = call.inputs;
  SUBCASE("one table") {
    const Tensor joint(DType::bf16, {inputs["cos"].get_dim(0), 8});
    for (int64_t i = 0; i < joint.size(); ++i)
      joint.set_bits(i, inputs[i % 8 < 4 ? "cos" : "sin"].get_bits(i / 8 * 4 + i % 4));
    inputs.erase("cos");
    inputs.erase("sin");
    inputs["cos_sin"] = joint;
    call.params.erase("rotary_dim");
  }
  SUBCASE("flattened heads and flat caches") {
    for (const char* name : {"q", "k", "v"})
      inputs[name] = inputs[name].view_with_shape({9, inputs[name].size() / 9});
    for (const char* name : {"key_cache", "value_cache"})
      inputs[name] = inputs[name].view_with_shape({inputs[name].size() / 32, 32});
    CHECK(get_validation_error(get_rope_operator(), call).c_str() == Contains("give the parameter head_dim"));
    call.params["head_dim"] = 16;
  }
  SUBCASE("a scale for each head") {
    inputs["k_scale"] = Tensor::make_from_floats(DType::f32, {2}, {0.3F, 0.3F});
  }
  SUBCASE("a reserved slot") {
    const Tensor& slots = inputs["slot_mapping"] = inputs["slot_mapping"].make_copy();
    for (int64_t token = 0; token < 9; ++token)
      slots.set_bits(token, std::max<int64_t>(slots.get_integer(token), 0));
    CHECK(get_validation_error(get_rope_operator(), call).c_str() == Contains("assigns slot 0 to both"));
    call.params["padding_slot"] = 0;
  }
  SUBCASE("a plain cache write of the rotated keys") {
    for (const char* name : {"q", "cos", "sin", "positions"}) inputs.erase(name);
    inputs["k"] = expected.at("k_out").view_with_shape({9, 2, 16});
  }
  const Tensors actual = run_default_model(get_rope_operator(), call);
  CHECK(actual.size() == (inputs.contains("q") ? 4 : 2));
  for (const auto& [name, tensor] : actual) CHECK(has_same_bits(tensor, expected.at(name)));
}

TEST_CASE("rope_cache: scales differ by head, and a short slot_mapping leaves the later tokens out") {
  const Tensor x = make_bf16({2, 2, 1}, {8, 8, 1, 1});
  const Tensor scales = Tensor::make_from_floats(DType::f32, {2}, {2, 4});
  const Tensor cache(DType::e4m3fn, {4, 2});
  const Call call{{},
                  {{"k", x},
                   {"v", x},
                   {"key_cache", cache},
                   {"value_cache", cache},
                   {"k_scale", scales},
                   {"v_scale", scales},
                   {"slot_mapping", Tensor(DType::int64, {1})}}};
  CHECK(get_values(run_default_model(get_rope_operator(), call).at("value_cache")) == Values{4, 2});
  CHECK(get_rope_operator().validate_call(call, get_h100())->compute_bounds({}).at("key_cache").at(1).high ==
        2);
}

TEST_CASE("rope_cache: f32 activations") {
  Call call = make_single_head_call({1, 3}, {0.5F}, {0.25F});
  for (const char* name : {"q", "cos", "sin"}) {
    const Values values = get_values(call.inputs[name]);
    call.inputs[name] =
        Tensor::make_from_floats(DType::f32, call.inputs[name].get_shape(), {values.begin(), values.end()});
  }
  call.inputs["q"].get_data<float>()[0] += 0x1p-20F;
  CHECK(run_default_model(get_rope_operator(), call).at("q_out").get_value(0) == -0.25 + 0x1p-21);
}

TEST_CASE("rope_cache: a validation error names its cause") {
  Call call = make_test_call("rope_cache tokens=2 table=per_channel");
  const auto make_index_pair = [](int64_t a, int64_t b) {
    return Tensor::make_from_integers(DType::int64, {2}, {a, b});
  };
  const auto validate_with_input = [&](const char* name, const Tensor& tensor) {
    Call changed = call;
    changed.inputs[name] = tensor;
    return doctest::String(get_validation_error(get_rope_operator(), changed).c_str());
  };
  CHECK(validate_with_input("positions", make_index_pair(0, 65)) ==
        Contains("positions[1] is 65, outside the table's 65 rows"));
  CHECK(validate_with_input("positions", make_index_pair(-1, 0)) == Contains("positions[0] is -1"));
  CHECK(validate_with_input("slot_mapping", make_index_pair(0, 48)) ==
        Contains("slot_mapping[1] is 48, past the cache's 48 slots"));
  CHECK(validate_with_input("slot_mapping", make_index_pair(7, 7)) ==
        Contains("slot 7 to both token 0 and token 1"));
  CHECK(validate_with_input("k", Tensor(DType::f16, {2, 2, 128})) ==
        Contains("k has type f16; it must be bf16"));
  CHECK(validate_with_input("v", Tensor(DType::bf16, {2, 3, 128})) == Contains("v has 3 heads"));
  CHECK(validate_with_input("key_cache", Tensor(DType::bf16, {3, 2, 16, 128})) ==
        Contains("key_cache has shape (3, 2, 16, 128)"));
  CHECK(validate_with_input("k_scale", Tensor(DType::f32, {1})) == Contains("quantised caches only"));
  CHECK(validate_with_input("key", Tensor(DType::f32, {1})) == Contains("unknown input \"key\""));
  call.params["pairing"] = "interleaved";
  CHECK(get_validation_error(get_rope_operator(), call).c_str() == Contains("check pairing"));
}

TEST_CASE("wave_per_head: the width is the smallest power of two that fits, at every even head size") {
  using kernels::rope::get_wave_per_head_width;
  for (const int wave_size : {32, 64}) {
    for (int head_dim = 2; head_dim <= 512; head_dim += 2) {
      int expected = 0;
      for (const int width : {8, 4, 2, 1}) {
        if (head_dim % (2 * width) == 0 && head_dim <= wave_size * width) expected = width;
      }
      INFO("head size ", head_dim, ", wave ", wave_size);
      CHECK(get_wave_per_head_width(head_dim, head_dim, wave_size) == expected);
    }
  }
  CHECK(get_wave_per_head_width(96, 96, 32) == 4);
  CHECK(get_wave_per_head_width(96, 96, 64) == 2);
  CHECK(get_wave_per_head_width(136, 136, 32) == 0);
}

}  // namespace
}  // namespace lanecheck
