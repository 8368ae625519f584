#include <doctest/doctest.h>

#include <cmath>

#include "tests/paged_attention_reference/simulated_kernel.h"
#include "tests/paged_attention_reference/support.h"

namespace lanecheck::test {
namespace {

// Both calls have one exact result, and a kernel's result for `baseline` passes as the other's.
void check_equivalent(const Call& other, const Call& baseline) {
  check_close(compute_exact_values(other), compute_exact_values(baseline));
  CHECK(is_bounded(other, SimulatedKernel{}.compute_outputs(baseline)));
}

bool has_no_recipe(const Call& call) {
  return std::ranges::none_of(get_paged_attention_operator().recipes, [&](const Recipe& recipe) {
    return validate_attention(call).check_recipe_support(recipe).has_value();
  });
}

// A decode that the recipe xqa defines: 38 and 6 tokens at 4/2/256, in 5 blocks of 16.
Call make_decode_call(DType type = DType::f16) {
  return AttentionCallBuilder{.type = type, .head_dim = 256, .new_token_counts{1, 1}}.build_call();
}

// Gives `call` 8-bit caches, and returns it with those dequantised. `get_scale` takes an index of the caches,
// and gives powers of two so that nothing is rounded.
Call quantize_caches_exactly(Call& call, DType type, const std::function<double(int64_t)>& get_scale) {
  Call baseline = call;
  for (const char* name : {"key_cache", "value_cache"}) {
    const Tensor cache = call.inputs[name];
    call.inputs[name] = map_elements(cache, type, [&](int64_t i, double x) { return x / get_scale(i); });
    baseline.inputs[name] = map_elements(call.inputs[name], cache.get_dtype(),
                                         [&](int64_t i, double x) { return x * get_scale(i); });
  }
  return baseline;
}

void set_scales(Call& call, const Tensor& scales) {
  call.inputs["k_scale"] = call.inputs["v_scale"] = scales;
}

// Rearranges a (5, 16, 2, 256) cache. `source` gives the row, head and channel of a page's coordinates.
Tensor rearrange_cache(const Tensor& cache, const Shape& shape,
                       const std::function<Shape(const Shape&)>& source) {
  return map_elements(cache.view_with_shape(shape), cache.get_dtype(), [&](int64_t i, double) {
    const Shape coordinates = unravel_index(i, shape);
    const Shape source_coordinates = source(coordinates);
    return cache.get_value(((coordinates[0] * 16 + source_coordinates[0]) * 2 + source_coordinates[1]) * 256 +
                           source_coordinates[2]);
  });
}

void use_layout(Call& call, const std::string& layout) {
  Tensor& keys = call.inputs["key_cache"];
  Tensor& values = call.inputs["value_cache"];
  call.params["layout"] = layout;
  if (layout == "hnd") {
    for (Tensor* cache : {&keys, &values})
      *cache =
          rearrange_cache(*cache, {5, 2, 16, 256}, [](const Shape& c) { return Shape{c[2], c[1], c[3]}; });
    return;
  }
  keys = rearrange_cache(keys, {5, 2, 32, 16, 8},
                         [](const Shape& c) { return Shape{c[3], c[1], c[2] * 8 + c[4]}; });
  if (layout == "non_flash") {
    values = rearrange_cache(values, {5, 2, 256, 16}, [](const Shape& c) { return Shape{c[3], c[1], c[2]}; });
  } else {
    values = rearrange_cache(values, {5, 2, 2, 256, 8},
                             [](const Shape& c) { return Shape{c[2] * 8 + c[4], c[1], c[3]}; });
  }
}

TEST_CASE("other forms of lengths, tables, windows and sinks equal the plain one") {
  Call baseline = make_decode_call();
  Call other = baseline;
  const Tensor table = baseline.inputs["block_table"];

  SUBCASE("seq_lens counts the new tokens") {
    other.inputs.erase("past_seqlens");
    other.inputs.erase("cumulative_sequence_length");
    other.inputs["seq_lens"] = make_integers({38, 6});
  }
  SUBCASE("page lists") {
    other.inputs.erase("past_seqlens");
    other.inputs.erase("block_table");
    other.inputs["kv_indptr"] = make_integers({0, 3, 4});
    other.inputs["kv_indices"] = make_integers(
        {table.get_integer(0), table.get_integer(1), table.get_integer(2), table.get_integer(3)});
    other.inputs["kv_last_page_len"] = make_integers({6, 6});
  }
  SUBCASE("blocks of one token") {
    for (const char* name : {"key_cache", "value_cache"})
      other.inputs[name] = baseline.inputs[name].view_with_shape({80, 1, 2, 256});
    std::vector<int64_t> slots(96, -1);
    for (int64_t i = 0; i < 64; ++i) slots[i] = table.get_integer(i / 16) * 16 + i % 16;
    other.inputs["block_table"] = make_integers(slots).view_with_shape({2, 48});
  }
  SUBCASE("a window_left of 0 is a window of 1") {
    baseline.params["local_window_size"] = 1;
    other.params["window_left"] = 0;
  }
  SUBCASE("f32 sinks") {
    baseline.inputs["head_sink"] = make_floats(DType::f16, {4}, {1, 2, 3, -1});
    other.inputs["head_sink"] = make_floats(DType::f32, {4}, {1, 2, 3, -1});
  }
  SUBCASE("hnd") { use_layout(other, "hnd"); }
  SUBCASE("non_flash") { use_layout(other, "non_flash"); }
  SUBCASE("shuffle") { use_layout(other, "shuffle"); }

  check_equivalent(other, baseline);
  const Tensor actual = run_recipe(other, "xqa").at("output");
  const Tensor expected = run_recipe(baseline, "xqa").at("output");
  CHECK(std::equal(actual.get_address(0), actual.get_address(actual.size()), expected.get_address(0)));
}

TEST_CASE("a sequence without keys gives zeros, and an lse of minus infinity") {
  Call call = make_decode_call();
  call.params["lse_base"] = 2;
  call.inputs.erase("past_seqlens");
  call.inputs["seq_lens"] = make_integers({38, 0});
  CHECK(compute_exact_values(call).back() == 0);
  CHECK(compute_exact_values(call, "lse").back() == -INFINITY);
  const Tensors result = SimulatedKernel{}.compute_outputs(call);
  CHECK(is_bounded(call, result));
  set_element(result.at("lse"), 7, -5e4);
  CHECK(is_bounded(call, result));
  set_element(result.at("lse"), 7, 0);
  CHECK_FALSE(is_bounded(call, result));
}

TEST_CASE("every FP8 format equals its dequantised cache") {
  for (const DType type : kFp8Types) {
    Call call = make_decode_call();
    const Call baseline = quantize_caches_exactly(call, type, [](int64_t) { return 0.125; });
    set_scales(call, make_floats(DType::f32, {1}, {0.125F}));
    check_equivalent(call, baseline);
  }
}

TEST_CASE("scales for each sequence and head") {
  Call call = make_decode_call();
  const int64_t second_block = call.inputs["block_table"].get_integer(3);
  const Tensor scales = make_floats(DType::f32, {2, 2}, {0.5F, 0.25F, 0.125F, 2});
  const Call baseline = quantize_caches_exactly(call, DType::e4m3fn, [&](int64_t i) {
    return scales.get_value((i / 8192 == second_block ? 2 : 0) + i / 256 % 2);
  });
  set_scales(call, scales);
  check_equivalent(call, baseline);
}

TEST_CASE("scales for each token, as qk_norm_cache writes them") {
  Call call = make_decode_call();
  const auto get_token_scale = [](int64_t slot, int64_t head) {
    return std::ldexp(1.0, -static_cast<int>((slot + 3 * head) % 5));
  };
  const Call baseline = quantize_caches_exactly(
      call, DType::e4m3fnuz, [&](int64_t i) { return get_token_scale(i / 512, i / 256 % 2); });
  SUBCASE("flash") {
    set_scales(call, map_elements({DType::f32, {2, 80}}, DType::f32,
                                  [&](int64_t i, double) { return get_token_scale(i % 80, i / 80); }));
    set_element(call.inputs["k_scale"], get_cache_index(baseline, 1, 6) / 512, NAN);
  }
  SUBCASE("shuffle") {
    use_layout(call, "shuffle");
    set_scales(call, map_elements({DType::f32, {5, 2, 16}}, DType::f32, [&](int64_t i, double) {
                 return get_token_scale(i / 32 * 16 + i % 16, i / 16 % 2);
               }));
  }
  check_equivalent(call, baseline);
  CHECK(has_no_recipe(call));
}

TEST_CASE("FP8 queries are multiplied by q_scale") {
  Call call = make_decode_call(DType::bf16);
  Call baseline = quantize_caches_exactly(call, DType::e4m3fn, [](int64_t) { return 1; });
  set_scales(call, make_floats(DType::f32, {1}, {1}));
  const Tensor scales = make_floats(DType::f32, {2, 2}, {0.5F, 0.25F, 0.125F, 2});
  call.inputs["q_scale"] = scales;
  call.inputs["query"] =
      map_elements(baseline.inputs["query"], DType::e4m3fn, [](int64_t, double x) { return x; });
  baseline.inputs["query"] = map_elements(call.inputs["query"], DType::bf16,
                                          [&](int64_t i, double x) { return x * scales.get_value(i / 512); });
  check_equivalent(call, baseline);
  CHECK(has_no_recipe(call));
}

TEST_CASE("lse is checked in its declared base") {
  Call call = make_decode_call();
  call.params["lse_base"] = 2;
  const Tensors result = SimulatedKernel{.sums_rounded_weights = true}.compute_outputs(call);
  CHECK(is_bounded(call, result));
  CHECK(has_no_recipe(call));
  set_element(result.at("lse"), 2, result.at("lse").get_value(2) + 0.01);
  CHECK_FALSE(is_bounded(call, result));

  const Tensors in_base_two = SimulatedKernel{}.compute_outputs(call);
  call.params["lse_base"] = std::string("e");
  CHECK_FALSE(is_bounded(call, in_base_two));
}

TEST_CASE("FP8 probabilities pass only when declared") {
  Call call =
      AttentionCallBuilder{.type = DType::bf16, .head_dim = 256, .past_lengths{300}, .new_token_counts{1}}
          .build_call();
  const Tensors result = SimulatedKernel{.weight_type = DType::e4m3fn}.compute_outputs(call);
  CHECK_FALSE(is_bounded(call, result));
  call.params["p_dtype"] = "e4m3fn";
  CHECK(is_bounded(call, result));
  CHECK(has_no_recipe(call));
}

}  // namespace
}  // namespace lanecheck::test
