#include "reference/ops/paged_attention/scales.h"

#include <cmath>
#include <ranges>

#include "reference/error.h"
#include "reference/ops/common/scale_layout.h"
#include "reference/ops/common/value_checks.h"

namespace lanecheck {
namespace {

using Granularity = Scales::Granularity;

// The granularities that match the tensor's shape, of those that do not vary with the slot.
std::map<std::string, Scales> find_scale_layouts(const Tensor& values, const Attention& attention,
                                                 int64_t head_dim) {
  const Shape& shape = values.get_shape();
  std::map<std::string, Scales> layouts;
  if (values.size() == 1) layouts["per_tensor"] = {.granularity = Granularity::tensor, .values = values};
  if (values.size() == attention.kv_head_count * head_dim && values.get_dim(-1) == head_dim)
    layouts["per_channel"] = {
        .granularity = Granularity::channel, .values = values, .head_stride = head_dim, .channel_stride = 1};
  if (shape == Shape{std::ssize(attention.sequences), attention.kv_head_count})
    layouts["per_head"] = {.granularity = Granularity::head,
                           .values = values,
                           .sequence_stride = attention.kv_head_count,
                           .head_stride = 1};
  if (shape == Shape{attention.kv_head_count})
    layouts["per_head"] = {.granularity = Granularity::head, .values = values, .head_stride = 1};

  return layouts;
}

// Adds those that vary with the slot.
void add_slot_scale_layouts(const Tensor& values, const CacheLayout& cache,
                            std::map<std::string, Scales>& layouts) {
  // If S = Hkv, stored files mean (blocks, Hkv, S) by a shape without groups, whatever the cache's order.
  CacheLayout ordered_cache = cache;
  if (values.size() == cache.count_slots() * cache.head_count) ordered_cache.order = PageOrder::head_major;
  for (const auto& [type, layout] :
       {std::pair{"per_token", find_token_scale_layout(values.get_shape(), ordered_cache)},
        {"per_block", find_block_scale_layout(values.get_shape(), cache)}}) {
    if (!layout) continue;
    layouts[type] = {.granularity = Granularity::token,
                     .values = values,
                     .block_stride = layout->block_stride,
                     .row_stride = layout->row_stride,
                     .head_stride = layout->head_stride,
                     .channel_stride = layout->group_count > 1 ? 1 : 0,
                     .block_size = layout->block_size,
                     .group_size = cache.head_dim / layout->group_count};
  }
}

// Whether each row of (B, Hkv) is the first, as in vLLM's descales. All readings of that shape then agree.
bool has_equal_rows(const Tensor& values, int64_t head_count) {
  return std::ranges::all_of(std::views::iota(int64_t{0}, values.size()), [&](int64_t i) {
    return values.get_bits(i) == values.get_bits(i % head_count);
  });
}

// To f32. A subnormal product, as of E8M0's code 0, becomes 0.
Tensor decode_scales(const Tensor& codes, float global_scale) {
  if (codes.get_dtype() == DType::f32) return codes;
  Tensor scales = codes.make_zeros_like(DType::f32);
  for (const Range& range : codes.get_resident_ranges()) {
    for (int64_t i = range.begin; i < range.end; ++i) {
      const float scale = static_cast<float>(codes.get_value(i)) * global_scale;
      scales.get_data<float>()[i] = std::fpclassify(scale) == FP_SUBNORMAL ? 0 : scale;
    }
  }
  return scales;
}

// The scales of masked slots are not checked.
void require_valid_scales(const std::string& name, const Scales& scales, const Attention& attention,
                          int64_t head_dim) {
  const auto require_valid_scale = [&](double scale) {
    require(scale == 0 || (scale > 0 && std::isnormal(static_cast<float>(scale))),
            "{} holds {}; a scale must be 0 or a positive normal number", name, scale);
  };
  if (scales.granularity != Granularity::token) {
    for (int64_t i = 0; i < scales.values.size(); ++i) require_valid_scale(scales.values.get_value(i));
    return;
  }
  for (const Sequence& sequence : attention.sequences) {
    const Range visible = attention.get_visible_range(sequence);
    for (int64_t position = visible.begin; position < visible.end; ++position) {
      const int64_t slot = attention.get_slot(sequence, position);
      for (int64_t head = 0; slot >= 0 && head < attention.kv_head_count; ++head) {
        for (int64_t channel = 0; channel < head_dim; channel += scales.group_size)
          require_valid_scale(scales.get_scale(sequence, head, channel, slot));
      }
    }
  }
}

Scales read_cache_scales(PagedAttention& paged, const std::string& prefix, std::string& type,
                         const CacheLayout& cache) {
  const InputReader reader(paged);
  const Attention& attention = paged.attention;
  const std::string name = prefix + "_scale";
  const std::string key = prefix + "_quant_type";

  if (attention.keys.cache.get_dtype() == attention.activation) {
    require_unit_scales(reader, {name}, "the caches are not quantised");
    reader.require_absent({prefix + "_global_scale"}, "the caches are not quantised");
    require(type.empty() || type == "none", "{} is {}, but the caches are not quantised", key, type);
    type = "none";
    return {};
  }
  require(type != "none", "{} is none, but the caches have type {}", key,
          get_name(attention.keys.cache.get_dtype()));
  const Tensor codes = read_scale_tensor(paged, prefix);
  const Tensor values = decode_scales(codes, read_global_scale(paged, prefix));
  auto layouts = find_scale_layouts(values, attention, cache.head_dim);
  const bool is_per_head = layouts.contains("per_head") && has_equal_rows(values, attention.kv_head_count);
  if (!paged.get_forms().contains("unpaged") && !(is_per_head && type.empty()))
    add_slot_scale_layouts(values, cache, layouts);
  if (type.empty() && !layouts.empty()) {
    require(layouts.size() == 1 || values.size() == 1, "{} has shape {}, which fits both {} and {}; give {}",
            name, format_shape(values.get_shape()), layouts.begin()->first, layouts.rbegin()->first, key);
    type = values.size() == 1 ? "per_tensor" : layouts.begin()->first;
  }
  require(layouts.contains(type),
          "{} has shape {}{}; per_tensor takes (1), per_channel (Hkv, 1, D), per_head (B, Hkv) or (Hkv), "
          "per_block (blocks, Hkv), and per_token {}",
          name, format_shape(values.get_shape()), type.empty() ? "" : fmt::format(" and {} is {}", key, type),
          kTokenScaleShapes);
  const Scales& scales = layouts.at(type);
  require(scales.granularity != Granularity::token || !attention.appends_rows(),
          "{} is {}, so the cache must already hold the new tokens; leave out key and value", name,
          type == "per_block" ? "per block" : "per token");
  if (type == "per_block") paged.add_form("block_scales");
  if (type == "per_token" && scales.channel_stride != 0) paged.add_form("group_scales");
  if (type == "per_token" && scales.head_stride < scales.row_stride) paged.add_form("token_scales");

  require_valid_scales(name, scales, attention, cache.head_dim);
  return scales;
}

Scales read_query_scales(const InputReader& reader, const Attention& attention) {
  if (!is_fp8(attention.query.tensor.get_dtype())) {
    require_unit_scales(reader, {"q_scale"}, "query is not FP8");
    return {};
  }
  const Tensor values = reader.read_input("q_scale", {DType::f32});
  const auto layouts = find_scale_layouts(values, attention, attention.head_dim);
  const auto found = layouts.find(values.size() == 1 ? "per_tensor" : "per_head");
  require(found != layouts.end(), "q_scale has shape {}; it must be (1), (B, Hkv) or (Hkv)",
          format_shape(values.get_shape()));
  require_valid_scales("q_scale", found->second, attention, attention.head_dim);
  return found->second;
}

}  // namespace

void read_scales(PagedAttention& paged) {
  const InputReader reader(paged);
  Attention& attention = paged.attention;
  AttentionParameters& parameters = paged.parameters;
  require(attention.keys.cache.get_dtype() != DType::e2m1 || !attention.appends_rows(),
          "key_cache is FP4, so it must already hold the new tokens; leave out key and value");
  attention.query_scales = read_query_scales(reader, attention);
  attention.keys.scales = read_cache_scales(paged, "k", parameters.k_quant_type, attention.keys.layout);
  if (attention.is_latent && !reader.has_input("v_scale")) {
    reader.require_absent({"v_global_scale"}, "v_scale is not");
    require(parameters.v_quant_type.empty() || parameters.v_quant_type == parameters.k_quant_type,
            "v_quant_type is {}, but without v_scale a latent cache has k_quant_type, {}",
            parameters.v_quant_type, parameters.k_quant_type);
    parameters.v_quant_type = parameters.k_quant_type;
    attention.values.scales = attention.keys.scales;
  } else {
    attention.values.scales = read_cache_scales(paged, "v", parameters.v_quant_type, attention.values.layout);
  }
}

}  // namespace lanecheck
