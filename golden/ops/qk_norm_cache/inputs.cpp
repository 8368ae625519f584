#include "golden/ops/qk_norm_cache/inputs.h"

#include <cmath>

#include "golden/inputs/angles.h"
#include "golden/inputs/cache_pool.h"
#include "golden/inputs/forms.h"
#include "golden/inputs/values.h"
#include "reference/numerics/convert.h"

namespace lanecheck {
namespace {

void scale_head(const Tensor& head, int exponent) {
  for (int64_t channel = 0; channel < head.size(); ++channel) {
    head.set_bits(channel, narrow_bits(head.get_dtype(),
                                       std::ldexp(static_cast<float>(head.get_value(channel)), exponent)));
  }
}

// Converts a normally distributed head into an edge case of the norm or of the FP8 conversion.
void make_edge_case_head(const Tensor& head, Random& random, DType fp8) {
  const bool is_f16 = head.get_dtype() == DType::f16;
  switch (random.draw_below(10)) {
    case 0:
      return scale_head(head, -200);  // all zero, of both signs
    case 1:
      return scale_head(head, is_f16 ? -23 : -131);  // subnormal
    case 2:
      return scale_head(head, -11);  // the mean square is near eps
    case 3:
      return scale_head(head, is_f16 ? 13 : 62);  // saturates; in bf16 the sum of squares overflows
    case 4:
      return insert_special_values(head, random, 32);
    case 5:  // one channel dominates, and the others round to zero
      scale_head(head, -14);
      return head.set_bits(random.draw_below(head.size()), narrow_bits(head.get_dtype(), -100));
    case 6:
      return fill_fp8_edges(head, random, fp8, 1);
    case 7: {  // the same, with a per-token scale of exactly 1
      fill_fp8_edges(head, random, fp8, 1);
      const auto max_finite = static_cast<float>(get_max_finite(fp8));
      for (int64_t channel = 0; channel < head.size(); ++channel) {
        if (channel == 0 || !(std::abs(head.get_value(channel)) <= max_finite))
          head.set_bits(channel, narrow_bits(head.get_dtype(), max_finite));
      }
      return;
    }
    default:
      return;
  }
}

Tensor make_qkv(const QkNormConfig& config, uint64_t seed) {
  const int64_t head_dim = config.head_dim;
  const DType dtype = config.dtype;
  const Shape shape{config.tokens, count_packed_heads(config) * head_dim};
  const std::string& data = config.data;
  if (data == "coordinates") return make_coordinate_tensor(dtype, shape, static_cast<int>(seed % 7));
  Random random(seed, "qkv");
  Tensor qkv = make_normal_tensor(random, dtype, shape);
  if (data == "normal") return qkv;

  const DType fp8 = is_fp8(config.cache_dtype) ? config.cache_dtype : DType::e4m3fn;
  const int max_exponent = dtype == DType::f16 ? 12 : 40;
  const Tensor head_prototype(dtype, {head_dim});
  for (int64_t first = 0; first < qkv.size(); first += head_dim) {
    const Tensor head = head_prototype.view_memory(qkv.get_address(first));
    if (data == "edges") {
      make_edge_case_head(head, random, fp8);
    } else {
      scale_head(head, static_cast<int>(random.draw_below(2 * max_exponent + 1)) - max_exponent);
    }
  }
  return qkv;
}

Tensor make_weight(const QkNormConfig& config, uint64_t seed, const std::string& name) {
  Random random(seed, name);
  const int64_t head_dim = config.head_dim;
  const auto offset = static_cast<float>(config.weight_offset);
  Tensor weight = make_normal_tensor(random, config.weight_dtype, {head_dim}, 0.25F, 1 - offset);
  if (config.data != "edges") return weight;
  // A normalised value is small, so only a large gain takes K to saturation, and only a zero gain to −0.
  for (const float gain : {0.0F, -0.0F, 0x1p-7F, 240.0F, 500.0F, -500.0F, -1.0F}) {
    weight.set_bits(random.draw_below(head_dim), narrow_bits(weight.get_dtype(), gain - offset));
  }
  return weight;
}

Tensor make_scales(const QkNormConfig& config, const PagePool& pool, const Random& random) {
  const int64_t head_count = config.kv_heads;
  const int64_t block_size = config.block_size;
  std::vector<Range> by_head;
  for (int64_t head = 0; head < head_count; ++head) {
    for (const int64_t page : pool.pages)
      by_head.push_back(
          {(head * pool.block_count + page) * block_size, (head * pool.block_count + page + 1) * block_size});
  }
  Tensor scales = config.layout == "flash"
                      ? Tensor::make_sparse(DType::f32, {head_count, pool.block_count * block_size}, by_head)
                      : pool.make_tensor(DType::f32, {pool.block_count, head_count, block_size});
  fill_random_bits(scales, random);
  return scales;
}

void add_caches(const QkNormConfig& config, uint64_t seed, Call& call) {
  Tensors& inputs = call.inputs;
  const int64_t head_dim = config.head_dim;
  const CachePool pool(config, seed);
  const Tensor& slots = inputs["slot_mapping"] = pool.make_slot_mapping("slot_mapping");
  inputs["key_cache"] = pool.make_cache("key_cache", CacheRole::key, config.cache_dtype);
  inputs["value_cache"] = pool.make_cache("value_cache", CacheRole::value, config.cache_dtype);
  const std::string scaling = is_quantized(config.cache_dtype) ? config.kv_scaling : "unit";
  call.params["kv_scaling"] = scaling;
  for (const char* name : {"k_scale", "v_scale"}) {
    if (scaling == "per_token") inputs[name] = make_scales(config, pool.get_page_pool(), Random(seed, name));
    if (scaling == "per_tensor" || scaling == "per_head")
      inputs[name] =
          make_random_scales(Random(seed, name), {scaling == "per_head" ? config.kv_heads : 1}, 0.03F);
  }
  if (config.index_heads > 0) {
    inputs["index_cache"] = pool.get_page_pool().make_tensor(
        config.index_cache_dtype, {pool.get_page_pool().block_count, config.block_size, head_dim});
    fill_random_bits(inputs.at("index_cache"), Random(seed, "index_cache"));
    if (config.index_cache_form == "flat") {
      Tensor& index_cache = inputs.at("index_cache");
      index_cache = index_cache.view_with_shape({index_cache.size() / head_dim, head_dim});
    }
    if (config.index_slots == "own")
      inputs["index_slot_mapping"] = pool.make_slot_mapping("index_slot_mapping");
  }

  const Tensor& qkv = inputs.at("qkv");
  for (int64_t token = 0; token < slots.size(); ++token) {
    const int64_t key_offset = token * qkv.get_dim(1) + config.q_heads * head_dim;
    if (slots.get_integer(token) < 0)
      fill_with_nan(qkv, {key_offset, key_offset + 2 * config.kv_heads * head_dim});
  }
  for (auto& [name, tensor] : inputs) {
    if (config.storage == "uint8" && is_fp8(tensor.get_dtype()))
      tensor = tensor.view_with_dtype(DType::uint8);
  }
}

}  // namespace

int64_t count_packed_heads(const QkNormConfig& config) {
  const int64_t index_heads = config.index_heads;
  return config.q_heads + 2 * config.kv_heads + (index_heads > 0 ? index_heads + 1 : 0);
}

Call make_qk_norm_call(const QkNormConfig& config, InputSeed input_seed) {
  const uint64_t seed = input_seed.seed;
  const int64_t row_count = count_table_rows(config);
  const Angles angles = make_angles(config, seed, row_count, config.rotary_dim / 2);
  Call call{{},
            {{"qkv", make_qkv(config, seed)},
             {"cos_sin", make_joint_table(angles, config.table_dtype, row_count)},
             {"positions", make_random_positions(config, seed, config.data == "edges")}}};
  call.params = {{"q_heads", config.q_heads},
                 {"kv_heads", config.kv_heads},
                 {"index_heads", config.index_heads},
                 {"eps", config.eps},
                 {"weight_offset", config.weight_offset},
                 {"layout", config.layout},
                 {"in_place", int64_t{config.in_place}},
                 {"pairing", config.pairing}};
  for (const std::string name : {"q_weight", "k_weight", "index_q_weight", "index_k_weight"}) {
    if (config.index_heads > 0 || !name.starts_with("index"))
      call.inputs[name] = make_weight(config, seed, name);
  }
  if (config.has_caches) add_caches(get_main_form_config(config), seed, call);
  if (config.table == "separate") {
    call.inputs.erase("cos_sin");
    call.inputs["cos"] =
        Tensor::make_from_floats(config.table_dtype, {row_count, config.rotary_dim / 2}, angles.cos);
    call.inputs["sin"] =
        Tensor::make_from_floats(config.table_dtype, {row_count, config.rotary_dim / 2}, angles.sin);
    call.params["rotary_dim"] = config.rotary_dim;
  }
  apply_write_forms(config, seed, {config.tokens}, call);
  return call;
}

}  // namespace lanecheck
