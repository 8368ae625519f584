#include "golden/ops/rope_cache/inputs.h"

#include "golden/inputs/angles.h"
#include "golden/inputs/cache_pool.h"
#include "golden/inputs/forms.h"
#include "golden/inputs/values.h"

namespace lanecheck {
namespace {

Tensor make_activation(const RopeConfig& config, uint64_t seed, const std::string& name, int64_t head_count,
                       float scale) {
  const DType dtype = config.dtype;
  const Shape shape{config.tokens, head_count, config.head_dim};
  if (config.data == "coordinates")
    return make_coordinate_tensor(dtype, shape, static_cast<int>((seed + name[0]) % 7));
  Random random(seed, name);
  Tensor tensor = make_normal_tensor(random, dtype, shape);
  if (config.data == "edges") {
    if (name != "q" && is_fp8(config.cache_dtype)) fill_fp8_edges(tensor, random, config.cache_dtype, scale);
    insert_special_values(tensor, random, 8);
  }
  return tensor;
}

Tensor make_table(const RopeConfig& config, const std::vector<float>& by_pair) {
  const int64_t row_count = count_table_rows(config);
  const int64_t pair_count = config.rotary_dim / 2;
  if (config.table == "per_pair")
    return Tensor::make_from_floats(config.table_dtype, {row_count, pair_count}, by_pair);
  const bool is_neox = config.pairing == "neox";
  std::vector<float> by_channel;
  for (int64_t row = 0; row < row_count; ++row) {
    for (int64_t channel = 0; channel < 2 * pair_count; ++channel)
      by_channel.push_back(by_pair[row * pair_count + (is_neox ? channel % pair_count : channel / 2)]);
  }
  return Tensor::make_from_floats(config.table_dtype, {row_count, 2 * pair_count}, by_channel);
}

void add_rotation(const RopeConfig& config, uint64_t seed, Tensors& inputs) {
  inputs["q"] = make_activation(config, seed, "q", config.q_heads, 1);
  inputs["positions"] = make_random_positions(config, seed, config.data == "edges");
  const Angles angles = make_angles(config, seed, count_table_rows(config), config.rotary_dim / 2);
  if (config.table == "joint") {
    inputs["cos_sin"] = make_joint_table(angles, config.table_dtype, count_table_rows(config));
  } else {
    inputs["cos"] = make_table(config, angles.cos);
    inputs["sin"] = make_table(config, angles.sin);
  }
}

// Applies padding_slot and unmapped_tokens.
Tensor convert_slot_mapping(const RopeConfig& config, const Tensor& mapping) {
  const int64_t padding_slot = config.padding_slot;
  std::vector<int64_t> slots(mapping.size() - config.unmapped_tokens);
  for (int64_t token = 0; token < std::ssize(slots); ++token) {
    const int64_t slot = slots[token] = mapping.get_integer(token);
    if (padding_slot >= 0 && slot < 0) slots[token] = padding_slot;
    // slots=padded leaves slot 0 unused.
    if (padding_slot >= 0 && slot == padding_slot) slots[token] = 0;
  }
  return Tensor::make_from_integers(mapping.get_dtype(), {std::ssize(slots)}, slots);
}

void add_caches(const RopeConfig& config, uint64_t seed, Tensors& inputs) {
  const CachePool pool(config, seed);
  const Tensor& v = inputs.at("v");
  const int64_t width = v.get_dim(1) * v.get_dim(2);
  for (const auto& [name, role] :
       {std::pair{"key_cache", CacheRole::key}, {"value_cache", CacheRole::value}}) {
    const Tensor cache = pool.make_cache(name, role, config.cache_dtype);
    inputs[name] = config.cache_form == "flat" ? cache.view_with_shape({cache.size() / width, width}) : cache;
  }
  const Tensor slots = pool.make_slot_mapping("slot_mapping");
  inputs["slot_mapping"] = convert_slot_mapping(config, slots);
  for (int64_t token = 0; token < slots.size(); ++token) {
    if (slots.get_integer(token) >= 0) continue;
    fill_with_nan(v, {token * width, (token + 1) * width});
    // Some padding rows keep their K, since k_out must still be written.
    if (token % 2 == 1) fill_with_nan(inputs.at("k"), {token * width, (token + 1) * width});
  }
}

Tensor make_cache_scale(const RopeConfig& config, uint64_t seed, const std::string& name, float scale) {
  if (config.kv_scaling == "per_tensor") return Tensor::make_from_floats(DType::f32, {1}, {scale});
  return make_random_scales(Random(seed, name), {config.kv_heads}, scale);
}

void flatten_heads(const RopeConfig& config, Call& call) {
  call.params["head_dim"] = config.head_dim;
  for (auto& [name, tensor] : call.inputs) {
    if (name == "q" || name == "k" || name == "v")
      tensor = tensor.view_with_shape({tensor.get_dim(0), tensor.get_dim(1) * tensor.get_dim(2)});
  }
}

Call make_main_form_call(const RopeConfig& config, InputSeed input_seed) {
  const float k_scale = static_cast<float>(config.k_scale) * (input_seed.is_priming ? 3.0F : 1.0F);
  const float v_scale = static_cast<float>(config.v_scale) * (input_seed.is_priming ? 5.0F : 1.0F);
  const int64_t kv_heads = config.kv_heads;
  Call call{{{"pairing", config.pairing},
             {"rotary_dim", config.rotary_dim},
             {"layout", config.layout},
             {"padding_slot", config.padding_slot}},
            {}};
  if (config.rotates != "none") add_rotation(config, input_seed.seed, call.inputs);
  if (config.rotates != "q")
    call.inputs["k"] = make_activation(config, input_seed.seed, "k", kv_heads, k_scale);
  if (config.has_caches) {
    call.inputs["v"] = make_activation(config, input_seed.seed, "v", kv_heads, v_scale);
    add_caches(config, input_seed.seed, call.inputs);
    if (is_quantized(config.cache_dtype) && config.kv_scaling != "per_token") {
      call.inputs["k_scale"] = make_cache_scale(config, input_seed.seed, "k_scale", k_scale);
      call.inputs["v_scale"] = make_cache_scale(config, input_seed.seed, "v_scale", v_scale);
    }
  }
  if (config.form == "flat") flatten_heads(config, call);
  return call;
}

}  // namespace

Call make_rope_call(const RopeConfig& config, InputSeed input_seed) {
  Call call = make_main_form_call(get_main_form_config(config), input_seed);
  Shape token_shape{config.tokens};
  if (!config.axes.empty()) {
    token_shape = {config.batch_size, config.tokens / config.batch_size};
    call.params["axes"] = config.axes;
    for (auto& [name, tensor] : call.inputs) {
      if (name == "q" || name == "k" || name == "v")
        tensor = convert_to_batch_axes(tensor, config.batch_size, config.axes);
    }
  }
  apply_write_forms(config, input_seed.seed, token_shape, call);
  return call;
}

}  // namespace lanecheck
