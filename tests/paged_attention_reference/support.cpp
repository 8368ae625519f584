#include "tests/paged_attention_reference/support.h"

#include <doctest/doctest.h>

#include <cmath>

#include "golden/inputs/values.h"
#include "harness/verdict/verdict.h"
#include "reference/numerics/convert.h"
#include "reference/numerics/store_overflow.h"

namespace lanecheck::test {

Call AttentionCallBuilder::build_call() const {
  const auto count_pages = [&](int64_t tokens) { return (tokens + block_size - 1) / block_size; };
  const int64_t batch = std::ssize(past_lengths);
  std::vector<int64_t> sums{0};
  int64_t width = 1;
  int64_t block_count = 1;
  for (int64_t b = 0; b < batch; ++b) {
    sums.push_back(sums.back() + new_token_counts[b]);
    width = std::max(width, count_pages(past_lengths[b] + new_token_counts[b]));
    block_count += count_pages(past_lengths[b] + new_token_counts[b]);
  }

  const Shape pool_shape{block_count, block_size, kv_heads, head_dim};
  const Tensor keys = make_normal_tensor(Random(seed, "keys"), type, pool_shape);
  const Tensor values = make_normal_tensor(Random(seed, "values"), type, pool_shape);
  const auto poison_unused_rows = [&](int64_t block, int64_t used_row_count) {
    const int64_t row = kv_heads * head_dim;
    const Range unused{(block * block_size + std::clamp<int64_t>(used_row_count, 0, block_size)) * row,
                       (block + 1) * block_size * row};
    fill_with_nan(keys, unused);
    fill_with_nan(values, unused);
  };
  std::vector<int64_t> free_blocks = Random(seed, "pages").draw_sample(block_count, block_count);
  std::vector<int64_t> table(batch * width, INT32_MAX);
  for (int64_t b = 0; b < batch; ++b) {
    for (int64_t page = 0; page < count_pages(past_lengths[b] + new_token_counts[b]); ++page) {
      table[b * width + page] = free_blocks.back();
      poison_unused_rows(free_blocks.back(),
                         past_lengths[b] + (appends_rows ? 0 : new_token_counts[b]) - page * block_size);
      free_blocks.pop_back();
    }
  }
  poison_unused_rows(free_blocks.back(), 0);

  Call result{{},
              {{"query", make_normal_tensor(Random(seed, "query"), type, {sums.back(), q_heads, head_dim})},
               {"key_cache", keys},
               {"value_cache", values},
               {"cumulative_sequence_length", make_integers(sums)},
               {"past_seqlens", make_integers(past_lengths)},
               {"block_table", make_integers(table).view_with_shape({batch, width})}}};
  if (appends_rows) {
    for (const char* name : {"key", "value"})
      result.inputs[name] = make_normal_tensor(Random(seed, name), type, {sums.back(), kv_heads, head_dim});
  }
  return result;
}

Tensor make_integers(const std::vector<int64_t>& values) {
  return Tensor::make_from_integers(DType::int32, {std::ssize(values)}, values);
}

Tensor make_floats(DType type, const Shape& shape, const std::vector<float>& values) {
  return Tensor::make_from_floats(type, shape, values);
}

Tensor make_random_normal(uint64_t seed, DType type, const Shape& shape, float deviation, float mean) {
  return make_normal_tensor(Random(seed, "test"), type, shape, deviation, mean);
}

void set_element(const Tensor& tensor, int64_t index, double value) {
  const Overflow overflow = get_store_overflow(tensor.get_dtype());
  tensor.set_bits(index, narrow_bits(tensor.get_dtype(), static_cast<float>(value), overflow));
}

Tensor map_elements(const Tensor& tensor, DType type,
                    const std::function<double(int64_t, double)>& function) {
  Tensor result(type, tensor.get_shape());
  for (int64_t i = 0; i < tensor.size(); ++i) set_element(result, i, function(i, tensor.get_value(i)));
  return result;
}

void quantize_caches(Call& call, DType type, bool is_per_channel) {
  for (const std::string prefix : {"k", "v"}) {
    Tensor& cache = call.inputs.at(prefix == "k" ? "key_cache" : "value_cache");
    const float mean_scale = prefix == "k" ? 0.037F : 0.043F;
    const Tensor scales =
        is_per_channel ? make_random_normal(prefix[0], DType::f32, {cache.get_dim(2), 1, cache.get_dim(3)},
                                            mean_scale / 10, mean_scale)
                       : make_floats(DType::f32, {1}, {mean_scale});
    cache = map_elements(cache, type,
                         [&](int64_t i, double x) { return x / scales.get_value(i % scales.size()); });
    call.inputs[prefix + "_scale"] = scales;
  }
}

void add_prologue(Call& call, int64_t pair_count) {
  const Attention attention = validate_attention(call).attention;
  Angles angles = make_random_angles(Random(1, "angles"), attention.capacity, pair_count);
  call.params["do_rotary"] = 1;
  call.inputs["cos_cache"] = make_floats(attention.activation, {attention.capacity, pair_count}, angles.cos);
  call.inputs["sin_cache"] = make_floats(attention.activation, {attention.capacity, pair_count}, angles.sin);
  call.inputs["q_norm_weight"] = make_random_normal(2, attention.activation, {attention.head_dim}, 0.2F, 1);
  call.inputs["k_norm_weight"] = make_random_normal(3, attention.activation, {attention.head_dim}, 0.2F, 1);
}

PagedAttention validate_attention(const Call& call) {
  return validate_paged_attention(call, find_target("sm90"));
}

int64_t get_cache_index(const Call& call, int64_t sequence, int64_t position, int64_t kv_head) {
  const Tensor& cache = call.inputs.at("key_cache");
  const Tensor& table = call.inputs.at("block_table");
  const int64_t block = table.get_integer(sequence * table.get_dim(1) + position / cache.get_dim(1));
  return ((block * cache.get_dim(1) + position % cache.get_dim(1)) * cache.get_dim(2) + kv_head) *
         cache.get_dim(3);
}

std::vector<double> compute_exact_values(const Call& call, const std::string& output) {
  const Bounds bounds = validate_attention(call).compute_bounds({});
  std::vector<double> values;
  for (const Bound& bound : bounds.at(output)) values.push_back(bound.value);
  return values;
}

void check_close(const std::vector<double>& a, const std::vector<double>& b) {
  REQUIRE(a.size() == b.size());
  size_t mismatch_count = 0;
  for (size_t i = 0; i < a.size(); ++i) mismatch_count += std::abs(a[i] - b[i]) < 1e-12 ? 0 : 1;
  CHECK(mismatch_count == 0);
}

Tensors run_recipe(const Call& call, const std::string& recipe) {
  return validate_attention(call).run_model(get_paged_attention_operator().find_recipe(recipe));
}

Result compute_bound_verdict(const Call& call, const Tensors& written) {
  Operator without_recipes = get_paged_attention_operator();
  without_recipes.recipes.clear();
  Result result;
  compute_verdict({without_recipes, validate_attention(call), find_target("sm90"), nullptr, nullptr},
                  {written, {}}, result);
  return result;
}

bool is_bounded(const Call& call, const Tensors& written) {
  return compute_bound_verdict(call, written).verdict == Verdict::bounded;
}

}  // namespace lanecheck::test
