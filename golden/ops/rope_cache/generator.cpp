#include "golden/cases/operator_descriptor.h"
#include "golden/inputs/cache_pool.h"
#include "golden/inputs/forms.h"
#include "golden/ops/rope_cache/inputs.h"
#include "reference/ops/common/batch_axes.h"
#include "reference/ops/rope_cache/spec.h"

namespace lanecheck {
namespace {

// Whether a head fits into a wave with 1, 2, 4 or 8 channels per lane. It suffices to test the largest valid
// width.
bool fits_one_wave(int64_t head_dim, int64_t rotary_dim, int wave_size) {
  const int64_t sizes = head_dim | rotary_dim / 2 | 8;
  return head_dim / (sizes & -sizes) <= wave_size;
}

void validate_conventions(const RopeConfig& config) {
  const bool has_caches = config.has_caches;
  const std::string& rotates = config.rotates;
  require(config.dtype != DType::f32 || config.data == "normal", "dtype=f32 requires data=normal");
  require(rotates != "q" || !has_caches, "rotates=q requires caches=0");
  require(rotates != "none" || (has_caches && !config.in_place),
          "rotates=none requires caches=1 and in_place=0");
  require(config.cache_form == "paged" || (config.layout == "flash" && config.pool == "small"),
          "cache_form=flat requires layout=flash and pool=small");
  require(config.unmapped_tokens < config.tokens, "unmapped_tokens is {}; it must be less than tokens, {}",
          config.unmapped_tokens, config.tokens);
  require(config.angles != "none", "angles=none is for qk_norm_cache; use rotates=none");
  require(config.axes.empty() ? config.batch_size == 1
                              : config.form == "heads" && config.tokens % config.batch_size == 0,
          "batch requires axes, and axes requires form=heads and a batch that divides tokens");
  require(config.kv_scaling != "per_token" || config.pool == "small",
          "kv_scaling=per_token requires pool=small");
  require(config.kv_scaling != "per_block" ||
              (config.cache_form == "paged" && config.padding_slot_mode == "untouched"),
          "kv_scaling=per_block requires cache_form=paged and padding_slot_mode=untouched");
  require(config.cache_form == "paged" || config.kv_scaling != "per_token" || config.block_size == 1,
          "kv_scaling=per_token with cache_form=flat requires block_size=1");
  const int64_t padding_slot = config.padding_slot;
  require(padding_slot < 0 || (has_caches && config.slots == "padded"),
          "padding_slot requires caches=1 and slots=padded");
  require(padding_slot >= 0 || config.padding_slot_mode == "untouched",
          "padding_slot_mode=unspecified requires a padding_slot");
  require(padding_slot < config.block_size, "padding_slot is {}; it must be less than block_size, {}",
          padding_slot, config.block_size);
}

ParameterTable<RopeConfig> make_settings() {
  ParameterTable<RopeConfig> settings{
      {&RopeConfig::tokens, ParameterSpec::make_integer("tokens", 9, 1, 1 << 22, "rows of q, k and v")},
      {&RopeConfig::q_heads, ParameterSpec::make_integer("q_heads", 4, 1, 1024, "query heads")},
      {&RopeConfig::kv_heads, ParameterSpec::make_integer("kv_heads", 2, 1, 1024, "key and value heads")},
      {&RopeConfig::head_dim, ParameterSpec::make_integer("head_dim", 128, 2, 4096, "channels in a head")},
      {&RopeConfig::rotary_dim, ParameterSpec::make_integer("rotary_dim", 0, 2, 4096, "rotated channels")
                                    .take_default_from("head_dim")},
      {&RopeConfig::pairing, make_pairing_spec()},
      {&RopeConfig::dtype, ParameterSpec::make_choice("dtype", {"bf16", "f16", "f32"}, "of q, k and v")},
      {&RopeConfig::form,
       ParameterSpec::make_choice("form", {"heads", "flat"}, "flat: q, k and v have rank 2")},
      {&RopeConfig::rotates,
       ParameterSpec::make_choice("rotates", {"qk", "q", "none"},
                                  "q: there is no k; none: only the caches are written")},
      {&RopeConfig::table, ParameterSpec::make_choice("table", {"per_pair", "per_channel", "joint"},
                                                      "the columns of cos and sin; joint: cos_sin")},
      {&RopeConfig::table_dtype,
       ParameterSpec::make_choice("table_dtype", {"bf16", "f16", "f32"}, "of cos and sin")
           .take_default_from("dtype")},
      {&RopeConfig::in_place, ParameterSpec::make_flag("in_place", false, "q_out and k_out are q and k")},
      {&RopeConfig::data, ParameterSpec::make_choice("data", {"normal", "edges", "coordinates"},
                                                     "edges: special values, FP8 codes and midpoints")},
      {&RopeConfig::has_caches, ParameterSpec::make_flag("caches", true, "0 for plain RoPE")},
      {&RopeConfig::cache_dtype, ParameterSpec::make_choice("cache_dtype",
                                                            {"bf16", "f16", "f32", "fp8", "e4m3fn", "e5m2",
                                                             "e4m3fnuz", "e5m2fnuz", "int8", "e2m1"},
                                                            "of the caches")
                                     .take_default_from("dtype")},
      {&RopeConfig::k_scale, ParameterSpec::make_real("k_scale", 0.3, 1e-30, 1e30, "for an FP8 cache")},
      {&RopeConfig::v_scale, ParameterSpec::make_real("v_scale", 1.7, 1e-30, 1e30, "for an FP8 cache")},
      {&RopeConfig::kv_scaling,
       ParameterSpec::make_choice("kv_scaling", {"per_tensor", "per_head", "per_token", "per_block"},
                                  "what k_scale and v_scale vary with; the kernel computes the last two")},
      {&RopeConfig::axes, make_axes_spec()},
      {&RopeConfig::batch_size,
       ParameterSpec::make_integer("batch", 1, 1, 1 << 22, "with axes, the sequences that share the tokens")},
      {&RopeConfig::cache_form,
       ParameterSpec::make_choice("cache_form", {"paged", "flat"},
                                  "flat: the caches are (slots, kv_heads * head_dim)")},
      {&RopeConfig::padding_slot,
       ParameterSpec::make_integer("padding_slot", -1, -1, 4095,
                                   "the slot of padding tokens; -1 for negative slots")},
      {&RopeConfig::unmapped_tokens,
       ParameterSpec::make_integer("unmapped_tokens", 0, 0, 1 << 22, "final tokens that slot_mapping omits")},
      {&RopeConfig::layout, ParameterSpec::make_choice("layout", {"flash", "non_flash", "shuffle", "hnd"},
                                                       "the order of the caches' axes")}};
  settings.append_range(make_slot_write_settings());
  settings.emplace_back(&RopeConfig::padding_slot_mode,
                        find_parameter_spec(get_rope_cache_operator().parameters, "padding_slot_mode"));
  return settings;
}

void resolve_config(RopeConfig& config, const Target& target) {
  const int64_t head_dim = config.head_dim;
  const int64_t rotary_dim = config.rotary_dim;
  require(rotary_dim % 2 == 0 && rotary_dim <= head_dim,
          "rotary_dim is {}; it must be even and at most head_dim, {}", rotary_dim, head_dim);
  const DType dtype = config.dtype;
  require(config.table_dtype == dtype || config.table_dtype == DType::f32,
          "table_dtype is {}; it must be {} or f32", get_name(config.table_dtype), get_name(dtype));
  require(config.cache_dtype == dtype || is_quantized(config.cache_dtype),
          "cache_dtype is {}; it must be {} or a quantised type", get_name(config.cache_dtype),
          get_name(dtype));
  if (config.has_caches) CachePool::validate_config(config);
  validate_conventions(config);
  resolve_position_settings(config, config.rotates != "none");
  validate_write_forms(config, config.rotates != "none");

  if (config.kernel != "wave_per_head") return;
  require(config.strides != "odd", "wave_per_head loads whole vectors, so it cannot take strides=odd");
  if (!fits_one_wave(head_dim, rotary_dim, target.wave_size)) {
    throw UnsupportedTargetError(fmt::format(
        "wave_per_head has no width that fits head_dim {} with rotary_dim {} into the {} lanes of {}",
        head_dim, rotary_dim, target.wave_size, target.name));
  }
}

LaunchPlan plan_launch(const RopeConfig& config, const ValidatedCall& validated_call) {
  LaunchPlan plan;
  if (config.in_place) plan.aliases = {{"q_out", "q"}, {"k_out", "k"}};
  const std::string& strides = config.strides;
  plan.assign_strides(strides, validated_call, {"q", "k", "v"}, 2);
  plan.assign_strides(strides, validated_call, {"cos", "sin", "cos_sin"}, 1);
  plan.assign_strides(strides, validated_call, {"q_out", "k_out"}, 2);
  plan.assign_strides(strides, validated_call, {"key_cache", "value_cache"}, count_padded_cache_axes(config));
  return plan;
}

ExpectedDispatch predict_dispatch(const RopeConfig& config, const Target& /*device*/,
                                  std::string_view /*backend*/) {
  const int64_t head_count = config.q_heads + 2 * config.kv_heads;
  if (config.tokens * head_count * config.head_dim > INT32_MAX)
    return {.skip_reason = "q, k and v must have under 2^31 elements together"};
  return {config.kernel == "auto" ? "pair_per_lane" : config.kernel, config.recipe};
}

int64_t estimate_bytes(const RopeConfig& config) {
  const int64_t head_bytes = get_element_bytes(config.dtype) * config.head_dim;
  const int64_t spare_slots = 3 * config.block_size;
  return head_bytes * (config.tokens * (2 * config.q_heads + 5 * config.kv_heads) +
                       2 * spare_slots * config.kv_heads) +
         get_pool_bytes(config.pool) + get_large_table_bytes(config);
}

}  // namespace

const CaseGenerator& get_rope_cache_generator() {
  static const TypedCaseGenerator<RopeConfig> generator(
      {.op = get_rope_cache_operator(),
       .settings = make_settings(),
       .make_call = make_rope_call,
       .estimate_bytes = estimate_bytes,
       .resolve_config = resolve_config,
       .plan_launch = plan_launch,
       .has_sparse_inputs = has_huge_pool,
       .predict_dispatch = predict_dispatch,
       .kernels = {.names = {"pair_per_lane", "wave_per_head"},
                   .launch_keys = {"in_place"},
                   .default_only_keys = {"form", "rotates", "kv_scaling", "cache_form", "padding_slot",
                                         "unmapped_tokens"},
                   .unsupported_values = {{"dtype", "f32"}, {"table", "joint"}}}});
  return generator;
}

}  // namespace lanecheck
