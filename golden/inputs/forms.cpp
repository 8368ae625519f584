#include "golden/inputs/forms.h"

#include <algorithm>
#include <cstring>

#include "golden/inputs/values.h"
#include "reference/numerics/convert.h"
#include "reference/ops/common/batch_axes.h"
#include "reference/ops/common/kv_write.h"
#include "reference/ops/common/rotary_inputs.h"
#include "reference/tensor/public_view.h"

namespace lanecheck {
namespace {

// The row of each position.
Tensor gather_table_rows(const Tensor& table, const Tensor& positions) {
  Shape shape = positions.get_shape();
  shape.push_back(table.get_dim(1));
  Tensor rows(table.get_dtype(), shape);
  for (int64_t i = 0; i < positions.size(); ++i)
    std::memcpy(rows.get_address(i * shape.back()),
                table.get_address(positions.get_integer(i) * shape.back()),
                count_storage_bytes(table.get_dtype(), shape.back()));
  return rows;
}

void apply_rotation_forms(const SlotWriteConfig& config, uint64_t seed, Shape token_shape, Call& call) {
  Tensors& inputs = call.inputs;
  Tensor positions = inputs.at("positions").view_with_shape(token_shape);
  if (const int64_t section_count = std::ssize(parse_mrope_section(config.mrope_section));
      section_count > 0) {
    token_shape.insert(token_shape.begin(), section_count);
    positions = Tensor(config.index_type, token_shape);
    Random random(seed, "section_positions");
    for (int64_t i = 0; i < positions.size(); ++i)
      positions.set_bits(i, random.draw_below(count_table_rows(config)));
    call.params.insert(
        {{"mrope_section", config.mrope_section}, {"mrope_interleaved", int64_t{config.mrope_interleaved}}});
  }
  inputs["positions"] = positions;
  if (config.angles == "table") return;

  for (const char* name : {"cos", "sin", "cos_sin"}) {
    const auto table = inputs.extract(name);
    if (table && config.angles == "gathered") inputs[name] = gather_table_rows(table.mapped(), positions);
  }
  if (config.angles != "computed") inputs.erase("positions");
  if (config.angles == "none") {
    call.params.erase("rotary_dim");
    return;
  }
  call.params["rotary_dim"] = config.rotary_dim;
  if (config.angles == "computed")
    call.params = store_fields<AngleConfig>(make_angle_settings(), config, std::move(call.params));
}

void apply_scale_forms(const SlotWriteConfig& config, uint64_t seed, Call& call) {
  Tensors& inputs = call.inputs;
  const bool is_per_block = config.kv_scaling == "per_block";
  if (!is_per_block && config.kv_scaling != "per_token") return;
  call.params.insert({{"scale_rounding", config.scale_rounding}, {"min_scale", config.min_scale}});
  const int64_t block_count = CachePool(config, seed).get_page_pool().block_count;
  // About the scale that normal data needs, so that some blocks keep theirs and others grow.
  const auto mean = static_cast<float>(3 / get_max_finite(config.cache_dtype));
  for (const std::string prefix : {"k", "v"}) {
    const std::string name = prefix + "_scale";
    if (is_per_block) {
      inputs[name] = make_random_scales(Random(seed, name), {block_count, config.kv_heads}, mean);
    } else if (has_cache_shaped_scales(config) || !inputs.contains(name)) {
      add_cache_shaped_scales(config, seed, prefix, block_count, config.head_dim, mean, inputs);
    }
  }
}

}  // namespace

ParameterTable<KvCacheConfig> make_scale_form_settings() {
  return {{&KvCacheConfig::scale_form,
           ParameterSpec::make_choice(
               "scale_form", {"auto", "as_cache"},
               "as_cache: scales per token have the cache's axes, also where AITER's differ")},
          {&KvCacheConfig::scale_group,
           ParameterSpec::make_integer("scale_group", 0, 0, 4096,
                                       "channels that share a scale per token; 0 for a head")},
          {&KvCacheConfig::scale_dtype,
           ParameterSpec::make_choice("scale_dtype", {"f32", "e8m0", "e4m3fn"},
                                      "of scales per token; e4m3fn adds a global scale")}};
}

ParameterTable<SlotWriteConfig> make_write_form_settings() {
  const ParameterSpecs rotary = get_specs(make_rotary_parameters());
  const ParameterSpecs quantization = get_specs(make_quantization_parameters());
  ParameterTable<SlotWriteConfig> settings{
      {&SlotWriteConfig::angles,
       ParameterSpec::make_choice(
           "angles", {"table", "gathered", "computed", "none"},
           "gathered: a row per token; computed: from rope_theta; none: QK-norm alone")},
      {&SlotWriteConfig::mrope_section, find_parameter_spec(rotary, "mrope_section")},
      {&SlotWriteConfig::mrope_interleaved, find_parameter_spec(rotary, "mrope_interleaved")},
      {&SlotWriteConfig::scale_rounding, find_parameter_spec(quantization, "scale_rounding")},
      {&SlotWriteConfig::min_scale, find_parameter_spec(quantization, "min_scale")}};
  settings.append_range(make_scale_form_settings());
  return settings;
}

void validate_cache_forms(const KvCacheConfig& config, bool has_token_scales) {
  const bool has_scale_form =
      config.scale_form != "auto" || config.scale_group > 0 || config.scale_dtype != DType::f32;
  require(!has_scale_form || (has_token_scales && config.pool == "small"),
          "scale_form, scale_group and scale_dtype require a quantised cache with scales per token, and "
          "pool=small");
  require(config.scale_group == 0 || config.head_dim % config.scale_group == 0,
          "scale_group is {}; it must divide head_dim, {}", config.scale_group, config.head_dim);
  require(config.cache_dtype != DType::e2m1 || (!is_tiled(config) && config.pool == "small" &&
                                                config.strides == "dense" && config.head_dim % 2 == 0),
          "cache_dtype=e2m1 requires layout flash or hnd, pool=small, strides=dense and an even head_dim");
}

void validate_write_forms(const SlotWriteConfig& config, bool has_rotation) {
  const bool has_codes = is_quantized(config.cache_dtype);
  validate_cache_forms(config, has_codes && config.kv_scaling == "per_token");
  require((config.scale_rounding == "auto" && config.min_scale == 0) ||
              (has_codes && (config.kv_scaling == "per_token" || config.kv_scaling == "per_block")),
          "scale_rounding and min_scale require a quantised cache, and kv_scaling per_token or per_block");
  require(config.kv_scaling != "per_block" || (config.pool == "small" && config.block_size > 1),
          "kv_scaling=per_block requires pool=small and a block_size above 1");
  require(config.angles != "computed" || config.rope_theta > 0, "angles=computed requires rope_theta");
  require(has_rotation || (config.angles != "gathered" && config.mrope_section.empty()),
          "angles=gathered and mrope_section require a rotation");
  const std::vector<int64_t> sizes = parse_mrope_section(config.mrope_section);
  require(sizes.empty() ? !config.mrope_interleaved
                        : 2 * std::ranges::fold_left(sizes, int64_t{0}, std::plus()) == config.rotary_dim,
          "mrope_section is {:?}; its sum must be half of rotary_dim, {}", config.mrope_section,
          config.rotary_dim);
}

void replace_with_fp4_caches(const KvCacheConfig& config, uint64_t seed, Tensors& inputs) {
  for (const char* name : {"key_cache", "value_cache"}) {
    if (config.cache_dtype != DType::e2m1 || !inputs.contains(name)) continue;
    Shape shape = inputs.at(name).get_shape();
    shape.back() /= 2;
    fill_random_bits(inputs[name] = Tensor(DType::uint8, shape), Random(seed, name));
  }
}

bool has_cache_shaped_scales(const KvCacheConfig& config) {
  return config.scale_form == "as_cache" || config.scale_group > 0 || config.scale_dtype != DType::f32;
}

void add_cache_shaped_scales(const KvCacheConfig& config, uint64_t seed, const std::string& prefix,
                             int64_t block_count, int64_t head_dim, float mean, Tensors& inputs) {
  const std::string name = prefix + "_scale";
  Shape shape{block_count, config.kv_heads, config.block_size};
  if (config.layout == "flash") std::swap(shape[1], shape[2]);
  if (config.scale_group > 0) shape.push_back(head_dim / config.scale_group);
  float global_scale = 1;
  if (config.scale_dtype == DType::e4m3fn) {
    global_scale = mean / (prefix == "k" ? 50.0F : 20.0F);
    inputs[prefix + "_global_scale"] = Tensor::make_from_floats(DType::f32, {1}, {global_scale});
  }
  const Tensor values = make_random_scales(Random(seed, name), shape, mean / global_scale);
  const Tensor codes(config.scale_dtype, shape);
  for (int64_t i = 0; i < codes.size(); ++i)
    codes.set_bits(i, narrow_bits(config.scale_dtype, values.get_data<float>()[i]));
  inputs[name] = view_with_public_dtype(codes);
}

Tensor convert_to_batch_axes(const Tensor& rows, int64_t batch_size, const std::string& axes) {
  Shape shape(4, rows.get_dim(2));
  shape.at(axes.find('b')) = batch_size;
  shape.at(axes.find('t')) = rows.get_dim(0) / batch_size;
  shape.at(axes.find('h')) = rows.get_dim(1);
  Tensor batch(rows.get_dtype(), shape);
  make_token_footprint(shape, axes).scatter_elements(rows, batch);
  return batch;
}

void apply_write_forms(const SlotWriteConfig& config, uint64_t seed, const Shape& token_shape, Call& call) {
  if (call.inputs.contains("positions")) apply_rotation_forms(config, seed, token_shape, call);
  if (!call.inputs.contains("key_cache") || !is_quantized(config.cache_dtype)) return;
  replace_with_fp4_caches(config, seed, call.inputs);
  apply_scale_forms(config, seed, call);
}

}  // namespace lanecheck
