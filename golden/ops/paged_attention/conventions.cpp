#include "golden/ops/paged_attention/conventions.h"

#include <numeric>

#include "golden/inputs/values.h"
#include "golden/ops/paged_attention/batch.h"
#include "golden/ops/paged_attention/inputs.h"
#include "reference/numerics/convert.h"

namespace lanecheck::attention_cases {
namespace {

// Replaces block_table and seq_lens.
void convert_to_page_lists(const AttentionConfig& config, Tensors& inputs) {
  const int64_t block_size = config.block_size;
  const Tensor table = inputs.extract("block_table").mapped();
  const Tensor lengths = inputs.extract("seq_lens").mapped();
  std::vector<int64_t> offsets{0};
  std::vector<int64_t> pages;
  std::vector<int64_t> last_page_lengths;
  for (int64_t sequence = 0; sequence < lengths.size(); ++sequence) {
    const int64_t length = lengths.get_integer(sequence);
    for (int64_t page = 0; page * block_size < length; ++page)
      pages.push_back(table.get_integer(sequence * table.get_dim(1) + page));
    offsets.push_back(std::ssize(pages));
    last_page_lengths.push_back(length == 0 ? 0 : (length - 1) % block_size + 1);
  }
  // A priming call uses fewer pages in a tensor of the same shape.
  pages.resize(Batch(config).count_pages(block_size) + config.spare_pages, config.poison ? kInvalidPage : 0);
  inputs["kv_indptr"] = Tensor::make_from_integers(DType::int32, {std::ssize(offsets)}, offsets);
  inputs["kv_indices"] = Tensor::make_from_integers(DType::int32, {std::ssize(pages)}, pages);
  inputs["kv_last_page_len"] =
      Tensor::make_from_integers(DType::int32, lengths.get_shape(), last_page_lengths);
}

void widen_indices(Tensors& inputs) {
  for (auto& [name, tensor] : inputs) {
    if (tensor.get_dtype() != DType::int32) continue;
    const Tensor wide(DType::int64, tensor.get_shape());
    for (int64_t i = 0; i < tensor.size(); ++i)
      wide.set_bits(i, static_cast<uint64_t>(tensor.get_integer(i)));
    tensor = wide;
  }
}

Tensor convert_to_tiles(const AttentionConfig& config, const PagePool& pool, const Tensor& cache,
                        CacheRole role) {
  const CacheLayout source{PageOrder::head_major, pool.block_count, config.block_size, config.kv_heads,
                           config.head_dim};
  CacheLayout target = source;
  target.order = get_page_order(config.layout, role);
  target.tile_size = get_tile_size(config, cache.get_dtype());
  Tensor tiled = pool.make_tensor(cache.get_dtype(), target.get_shape());
  for (const int64_t page : pool.pages) {
    std::vector<int64_t> slots(source.block_size);
    std::ranges::iota(slots, page * source.block_size);
    target.make_footprint(slots).scatter_elements(source.make_footprint(slots).gather_elements(cache), tiled);
  }
  return tiled;
}

// Replaces the per-tensor scale `name` by scales with that mean.
void expand_scale(const AttentionConfig& config, uint64_t seed, const PagePool& pool, const std::string& name,
                  const std::string& quant_type, Tensors& inputs) {
  if (!inputs.contains(name) || (quant_type != "per_head" && quant_type != "per_token")) return;
  const int64_t kv_heads = config.kv_heads;
  const int64_t block_size = config.block_size;
  Shape shape{config.batch_size, kv_heads};
  if (quant_type == "per_token") {
    // As qk_norm_cache writes them.
    shape = config.layout == "flash" ? Shape{kv_heads, pool.block_count * block_size}
                                     : Shape{pool.block_count, kv_heads, block_size};
  }
  inputs[name] =
      make_random_scales(Random(seed, name), shape, static_cast<float>(inputs.at(name).get_value(0)));
}

void quantize_query(const AttentionConfig& config, InputSeed input_seed, Call& call) {
  const auto scale = static_cast<float>(config.q_scale);
  Tensor& query = call.inputs.at("query");
  const Tensor codes(config.query_dtype, query.get_shape());
  for (int64_t i = 0; i < query.size(); ++i)
    codes.set_bits(i, narrow_bits(codes.get_dtype(), static_cast<float>(query.get_value(i)) / scale,
                                  Overflow::saturate));
  query = codes;
  call.inputs["q_scale"] =
      Tensor::make_from_floats(DType::f32, {1}, {input_seed.is_priming ? 3 * scale : scale});
  call.params["output_dtype"] = make_value(config.dtype);
}

}  // namespace

void apply_conventions(const AttentionConfig& config, InputSeed input_seed, const PagePool& pool,
                       Call& call) {
  Tensors& inputs = call.inputs;
  if (config.paging == "kv_indptr") convert_to_page_lists(config, inputs);
  if (config.index_type == DType::int64) widen_indices(inputs);
  if (is_tiled(config)) {
    inputs["key_cache"] = convert_to_tiles(config, pool, inputs.at("key_cache"), CacheRole::key);
    inputs["value_cache"] = convert_to_tiles(config, pool, inputs.at("value_cache"), CacheRole::value);
  }
  if (is_fp8(config.query_dtype)) quantize_query(config, input_seed, call);
  expand_scale(config, input_seed.seed, pool, "q_scale", config.q_quant, inputs);
  expand_scale(config, input_seed.seed, pool, "k_scale", config.k_quant, inputs);
  expand_scale(config, input_seed.seed, pool, "v_scale", config.v_quant, inputs);
}

}  // namespace lanecheck::attention_cases
