#include <doctest/doctest.h>

#include <cmath>

#include "reference/error.h"
#include "tests/paged_attention_reference/support.h"

namespace lanecheck::test {
namespace {

// The validation error of `call` with some inputs replaced. An empty tensor removes the input.
std::string get_validation_error(Call call, const Tensors& inputs, const Params& params = {}) {
  for (const auto& [name, tensor] : inputs) call.inputs[name] = tensor;
  std::erase_if(call.inputs, [](const auto& entry) { return !entry.second; });
  for (const auto& [name, value] : params) call.params[name] = value;
  try {
    validate_attention(call);
  } catch (const InvalidInputError& error) {
    return error.what();
  }
  return "accepted";
}

struct ExpectedError {
  const char* message;
  Tensors inputs;
  Params params{};
};

void check_validation_errors(const Call& call, const std::vector<ExpectedError>& expected_errors) {
  CHECK(get_validation_error(call, {}) == "accepted");
  for (const ExpectedError& expected : expected_errors) {
    const std::string message = get_validation_error(call, expected.inputs, expected.params);
    CHECK(doctest::String(message.c_str()) == doctest::Contains(expected.message));
  }
}

Tensor make_f16(const Shape& shape) { return {DType::f16, shape}; }

// 4 tokens in 2 sequences of 38 and 8, at 4/2/32, in 5 blocks of 16.
Call make_appending_call() { return AttentionCallBuilder{.appends_rows = true}.build_call(); }

TEST_CASE("validation errors of rows and caches") {
  check_validation_errors(
      make_appending_call(),
      {{"unknown input \"bias\"", {{"bias", make_f16({1})}}},
       {"input query is missing", {{"query", {}}}},
       {"query has type f32", {{"query", {DType::f32, {4, 4, 32}}}}},
       {"query has shape (512)", {{"query", make_f16({512})}}},
       {"num_heads is 8, but query gives 4", {}, {{"num_heads", 8}}},
       {"num_heads is 0", {{"query", make_f16({4, 128})}}},
       {"num_heads is 1026", {{"query", make_f16({4, 1026, 32})}}},
       {"multiple of kv_num_heads", {{"query", make_f16({4, 3, 32})}}},
       {"kv_num_heads is not given", {{"key_cache", make_f16({80, 64})}}},
       {"no multiple of its 4 heads", {{"query", make_f16({4, 130})}}, {{"num_heads", 4}}},
       {"nothing to check", {{"query", make_f16({0, 4, 32})}}},
       {"holds Q alone", {{"query", make_f16({4, 128})}, {"key", {}}, {"value", {}}}, {{"num_heads", 4}}},
       {"8 packed heads", {{"query", make_f16({4, 260})}, {"key", {}}, {"value", {}}}, {{"num_heads", 4}}},
       {"head size of 12", {{"query", make_f16({4, 4, 12})}}},
       {"v_head_size is 64", {}, {{"v_head_size", 64}}},
       {"value is given, but kv_cache_layout is latent", {}, {{"kv_cache_layout", "LATENT"}}},
       {"given together", {{"value", {}}}},
       {"key has shape (3, 64)", {{"key", make_f16({3, 64})}}},
       {"value has type bf16", {{"value", {DType::bf16, {4, 64}}}}},
       {"output_dtype is bf16", {}, {{"output_dtype", "bf16"}}},
       {"key_cache has type bf16", {{"key_cache", {DType::bf16, {5, 16, 2, 32}}}}},
       {"value_cache has type int8", {{"value_cache", {DType::int8, {5, 16, 2, 32}}}}},
       {"key_cache has shape (5, 16, 2, 64)", {{"key_cache", make_f16({5, 16, 2, 64})}}},
       {"not empty", {{"key_cache", make_f16({0, 16, 2, 32})}}},
       {"value_cache has 6 blocks", {{"value_cache", make_f16({6, 16, 2, 32})}}},
       {"k_cache_dtype is int8", {}, {{"k_cache_dtype", "int8"}}},
       {"head_sink has shape (2)", {{"head_sink", make_f16({2})}}},
       {"window_left must be one less", {}, {{"local_window_size", 4}, {"window_left", 4}}},
       {"k_scale is given, but", {{"k_scale", make_floats(DType::f32, {1}, {2})}}},
       {"v_quant_type is per_tensor, but", {}, {{"v_quant_type", "PER_TENSOR"}}},
       {"query is not FP8", {{"q_scale", make_floats(DType::f32, {1}, {2})}}}});

  Call with_lse = make_appending_call();
  with_lse.recorded_outputs = {"lse"};
  CHECK(get_validation_error(with_lse, {}) == "the output lse needs lse_base, which is e or 2");
}

TEST_CASE("validation errors of lengths, tables and metadata") {
  const std::string sums = "cumulative_sequence_length";
  const auto make_table = [](int64_t block) {
    return make_integers({0, 1, block, 3, -9, 99}).view_with_shape({2, 3});
  };
  check_validation_errors(
      make_appending_call(),
      {{"input cumulative_sequence_length is missing", {{sums, {}}}},
       {"at least 2", {{sums, make_integers({0})}}},
       {"starts at 1", {{sums, make_integers({1, 2, 4})}}},
       {"decreases from 5 to 4", {{sums, make_integers({0, 5, 4})}}},
       {"ends at 3", {{sums, make_integers({0, 1, 3})}}},
       {"past_seqlens has shape (1)", {{"past_seqlens", make_integers({3})}}},
       {"past_seqlens[1] is -1", {{"past_seqlens", make_integers({3, -1})}}},
       {"has 49 tokens, but a row of block_table maps only 48", {{"past_seqlens", make_integers({48, 0})}}},
       {"block_table has shape (3)", {{"block_table", make_integers({0, 1, 2})}}},
       {"accepted", {{"block_table", make_table(2)}}},
       {"block 5 for page 2 of sequence 0", {{"block_table", make_table(5)}}},
       {"block -2 for page 2", {{"block_table", make_table(-2)}}},
       {"the page table assigns slot 53 to both", {{"block_table", make_table(3)}}},
       {"slot_mapping has shape (2)", {{"slot_mapping", make_integers({0, 1})}}},
       {"slot_mapping assigns slot 1 to both", {{"slot_mapping", make_integers({0, 1, 2, 1})}}},
       {"no key or value to write",
        {{"slot_mapping", make_integers({0, 1, 2, 3})}, {"key", {}}, {"value", {}}}},
       {"past_seqlens is given, but so is seq_lens", {{"seq_lens", make_integers({38, 8})}}},
       {"appends 3 tokens, but has only 2", {{"seq_lens", make_integers({38, 2})}, {"past_seqlens", {}}}},
       {"kv_indices is given, but kv_indptr is not", {{"kv_indices", make_integers({0})}}},
       {"accepted", {{"attention_metadata", make_integers({3, 38, 38})}}},
       {"must have 2 or 3", {{"attention_metadata", make_integers({3})}}},
       {"must not be negative", {{"attention_metadata", make_integers({3, -1})}}},
       {"sequence 1 has 3 new tokens", {{"attention_metadata", make_integers({2, 0})}}},
       {"sequence 0 has 38 tokens", {{"attention_metadata", make_integers({0, 37})}}},
       {"longest sequence has 38", {{"attention_metadata", make_integers({0, 0, 39})}}},
       {"max_length is 64, but attention_metadata gives 0", {}, {{"max_length", 64}}}});
}

TEST_CASE("validation errors of page lists") {
  Call call = make_appending_call();
  const Tensor table = call.inputs["block_table"];
  call.inputs.erase("block_table");
  call.inputs.erase("past_seqlens");
  call.inputs.insert({{"kv_indptr", make_integers({0, 3, 4})},
                      {"kv_indices", make_integers({0, 1, 2, 3})},
                      {"kv_last_page_len", make_integers({6, 8})}});
  check_validation_errors(call,
                          {{"block_table is given, but so is kv_indptr", {{"block_table", table}}},
                           {"kv_indptr has shape (2)", {{"kv_indptr", make_integers({0, 4})}}},
                           {"past the 4 entries", {{"kv_indptr", make_integers({0, 3, 5})}}},
                           {"kv_indices gives block 7", {{"kv_indices", make_integers({0, 1, 7, 3})}}},
                           {"kv_last_page_len[0] is 17", {{"kv_last_page_len", make_integers({17, 8})}}}});
}

TEST_CASE("validation errors of the prologue") {
  Call call = make_appending_call();
  add_prologue(call, 8);
  const auto make_tables = [](const Shape& shape) {
    return Tensors{{"cos_cache", make_f16(shape)}, {"sin_cache", make_f16(shape)}};
  };
  check_validation_errors(call, {{"input k_norm_weight is missing", {{"k_norm_weight", {}}}},
                                 {"q_norm_weight has shape (16)", {{"q_norm_weight", make_f16({16})}}},
                                 {"qk_norm_epsilon is \"0\"", {}, {{"qk_norm_epsilon", 0}}},
                                 {"input cos_cache is missing", {{"cos_cache", {}}, {"sin_cache", {}}}},
                                 {"input sin_cache is missing", {{"sin_cache", {}}}, {{"do_rotary", 0}}},
                                 {"cos_cache has 4 columns", make_tables({48, 4})},
                                 {"outside cos_cache's 37 rows", make_tables({37, 8})},
                                 {"rotary_offset is 4", {}, {{"rotary_offset", 4}}},
                                 {"rotary_offset is \"-8\"", {}, {{"rotary_offset", -8}}},
                                 {"exceed the head size", {}, {{"rotary_offset", 24}}}});
  check_validation_errors(AttentionCallBuilder{.head_dim = 24}.build_call(),
                          {{"multiple of 16", make_tables({48, 8})}});
}

TEST_CASE("validation errors of scales and FP8 queries") {
  Call call = make_appending_call();
  quantize_caches(call, DType::e4m3fn, false);
  const auto make_scale = [](float value) { return make_floats(DType::f32, {1}, {value}); };
  check_validation_errors(call, {{"input v_scale is missing", {{"v_scale", {}}}},
                                 {"k_quant_type is none", {}, {{"k_quant_type", "NONE"}}},
                                 {"and k_quant_type is per_channel", {}, {{"k_quant_type", "PER_CHANNEL"}}},
                                 {"k_scale has shape (32, 2)", {{"k_scale", {DType::f32, {32, 2}}}}},
                                 {"k_scale holds -1", {{"k_scale", make_scale(-1)}}},
                                 {"v_scale holds nan", {{"v_scale", make_scale(NAN)}}},
                                 {"v_scale holds inf", {{"v_scale", make_scale(INFINITY)}}},
                                 {"is per token", {{"k_scale", {DType::f32, {2, 80}}}}},
                                 {"come without key and value",
                                  {{"query", {DType::e4m3fn, {4, 4, 32}}},
                                   {"key", {DType::e4m3fn, {4, 64}}},
                                   {"value", {DType::e4m3fn, {4, 64}}}}}});

  call = AttentionCallBuilder{.past_lengths{3}, .new_token_counts{1}}.build_call();
  quantize_caches(call, DType::e4m3fn, false);
  call.inputs["query"] = Tensor(DType::e4m3fn, {1, 4, 32});
  call.inputs["q_scale"] = make_scale(1);
  check_validation_errors(call,
                          {{"input q_scale is missing", {{"q_scale", {}}}},
                           {"q_scale has shape (4)", {{"q_scale", {DType::f32, {4}}}}},
                           {"already be normalised and rotated", {}, {{"do_rotary", 1}}},
                           {"fits both per_channel and per_token", {{"k_scale", {DType::f32, {2, 32}}}}}});
}

TEST_CASE("params() holds the metadata and is itself a valid set of parameters") {
  Call call = make_appending_call();
  quantize_caches(call, DType::int8, true);
  call.params["window_left"] = 6;
  call.inputs["attention_metadata"] = make_integers({3, 40, 20});
  call.params = validate_attention(call).get_params();
  CHECK(call.params.get_integer("metadata_entries") == 3);
  CHECK(call.params.get_integer("max_new_tokens") == 3);
  CHECK(call.params.get_integer("max_length") == 40);
  CHECK(call.params.get_integer("least_max_length") == 20);
  CHECK(call.params.get_integer("local_window_size") == 7);
  CHECK(call.params.get_string("k_quant_type") == "per_channel");
  CHECK(validate_attention(call).get_params() == call.params);
}

}  // namespace
}  // namespace lanecheck::test
