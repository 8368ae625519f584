#include "golden/cases/operator_descriptor.h"
#include "golden/inputs/cache_pool.h"
#include "golden/inputs/forms.h"
#include "golden/ops/qk_norm_cache/inputs.h"
#include "reference/ops/qk_norm_cache/spec.h"

namespace lanecheck {
namespace {

void validate_cache_type(const QkNormConfig& config, std::string_view key, DType type, const Target& target) {
  require(is_quantized(type) || type == config.dtype, "{} is {}; it must be {} or a quantised type", key,
          get_name(type), get_name(config.dtype));
  if (is_fp8(type) && config.storage == "uint8" && type != target.e4m3) {
    throw UnsupportedTargetError(fmt::format("uint8 storage means {} on {}, not {}", get_name(target.e4m3),
                                             target.name, get_name(type)));
  }
}

ParameterTable<QkNormConfig> make_settings() {
  const std::vector<std::string> cache_types{"bf16", "f16", "fp8", "e4m3fn", "e4m3fnuz"};
  std::vector<std::string> kv_cache_types = cache_types;
  kv_cache_types.insert(kv_cache_types.end(), {"e5m2", "int8", "e2m1"});
  ParameterTable<QkNormConfig> settings{
      {&QkNormConfig::tokens, ParameterSpec::make_integer("tokens", 9, 1, 1 << 22, "rows of qkv")},
      {&QkNormConfig::q_heads, ParameterSpec::make_integer("q_heads", 6, 1, 1024, "query heads")},
      {&QkNormConfig::kv_heads, ParameterSpec::make_integer("kv_heads", 2, 1, 1024, "key and value heads")},
      {&QkNormConfig::index_heads,
       ParameterSpec::make_integer("index_heads", 3, 0, 1024, "index query heads")},
      {&QkNormConfig::head_dim,
       ParameterSpec::make_integer("head_dim", 128, 2, 1024,
                                   "channels in a head: 64, 128 or 256, unless sizes=any")},
      {&QkNormConfig::sizes,
       ParameterSpec::make_choice("sizes", {"main", "any"},
                                  "any allows every head_dim, and every even rotary_dim")},
      {&QkNormConfig::table,
       ParameterSpec::make_choice("table", {"joint", "separate"}, "joint: cos_sin; separate: cos and sin")},
      {&QkNormConfig::rotary_dim, ParameterSpec::make_integer("rotary_dim", 64, 2, 1024, "rotated channels")},
      {&QkNormConfig::pairing, make_pairing_spec()},
      {&QkNormConfig::dtype, ParameterSpec::make_choice("dtype", {"bf16", "f16"}, "of qkv")},
      {&QkNormConfig::table_dtype,
       ParameterSpec::make_choice("table_dtype", {"bf16", "f16", "f32"}, "of cos_sin")
           .take_default_from("dtype")},
      {&QkNormConfig::weight_dtype,
       ParameterSpec::make_choice("weight_dtype", {"bf16", "f16", "f32"}, "of the weights")
           .take_default_from("dtype")},
      {&QkNormConfig::eps, ParameterSpec::make_real("eps", 1e-6, 1e-30, 1e30, "added to the mean square")},
      {&QkNormConfig::weight_offset,
       ParameterSpec::make_integer("weight_offset", 1, 0, 1, "the gain is this plus the weight")},
      {&QkNormConfig::data,
       ParameterSpec::make_choice("data", {"normal", "edges", "magnitudes", "coordinates"},
                                  "edges: zero, tiny, saturating and midpoint rows")},
      {&QkNormConfig::has_caches, ParameterSpec::make_flag("caches", true, "0 updates qkv in place")},
      {&QkNormConfig::in_place,
       ParameterSpec::make_flag("in_place", false, "with caches, Q and index Q stay in qkv")},
      {&QkNormConfig::cache_dtype,
       ParameterSpec::make_choice("cache_dtype", kv_cache_types, "of the KV caches")
           .take_default_from("dtype")},
      {&QkNormConfig::index_cache_dtype,
       ParameterSpec::make_choice("index_cache_dtype", cache_types, "of the index cache")
           .take_default_from("dtype")},
      {&QkNormConfig::index_cache_form,
       ParameterSpec::make_choice("index_cache_form", {"paged", "flat"},
                                  "flat: the index cache is (slots, head_dim)")},
      {&QkNormConfig::kv_scaling,
       ParameterSpec::make_choice("kv_scaling", {"per_token", "unit", "per_tensor", "per_head", "per_block"},
                                  "for quantised KV caches")},
      {&QkNormConfig::storage,
       ParameterSpec::make_choice("storage", {"typed", "uint8"}, "how FP8 caches are passed")},
      {&QkNormConfig::index_slots,
       ParameterSpec::make_choice("index_slots", {"same", "own"}, "own: a separate index_slot_mapping")},
      {&QkNormConfig::layout, ParameterSpec::make_choice("layout", {"flash", "shuffle", "hnd", "non_flash"},
                                                         "the order of the KV caches' axes")}};
  settings.append_range(make_slot_write_settings());
  return settings;
}

void resolve_config(QkNormConfig& config, const Target& target) {
  const int64_t head_dim = config.head_dim;
  const int64_t rotary_dim = config.rotary_dim;
  const bool has_any_sizes = config.sizes == "any";
  require(has_any_sizes || head_dim == 64 || head_dim == 128 || head_dim == 256,
          "head_dim is {}; it must be 64, 128 or 256", head_dim);
  const int64_t rotary_step = has_any_sizes ? 2 : 8;
  require(rotary_dim % rotary_step == 0 && rotary_dim <= head_dim,
          "rotary_dim is {}; it must be a multiple of {} and at most head_dim, {}", rotary_dim, rotary_step,
          head_dim);
  require(config.weight_dtype == config.dtype || config.weight_dtype == DType::f32,
          "weight_dtype is {}; it must be {} or f32", get_name(config.weight_dtype), get_name(config.dtype));
  require(config.table_dtype == config.dtype || config.table_dtype == DType::f32,
          "table_dtype is {}; it must be {} or f32", get_name(config.table_dtype), get_name(config.dtype));
  require(config.index_cache_form == "paged" || config.pool == "small",
          "index_cache_form=flat requires pool=small");
  resolve_position_settings(config, /*has_tables=*/config.angles != "none");
  validate_write_forms(config, config.angles != "none");
  validate_cache_type(config, "cache_dtype", config.cache_dtype, target);
  validate_cache_type(config, "index_cache_dtype", config.index_cache_dtype, target);
  const DType kv_type = config.cache_dtype;
  const DType index_type = config.index_cache_dtype;
  require(!is_fp8(kv_type) || !is_fp8(index_type) || kv_type == index_type,
          "index_cache_dtype is {}, and cache_dtype {}; FP8 caches must have one dialect",
          get_name(index_type), get_name(kv_type));
  if (config.has_caches) CachePool::validate_config(config);
}

LaunchPlan plan_launch(const QkNormConfig& config, const ValidatedCall& validated_call) {
  LaunchPlan plan;
  const std::string& strides = config.strides;
  plan.assign_strides(strides, validated_call, {"qkv", "q_out", "index_q_out"}, 1);
  plan.assign_strides(strides, validated_call, {"cos_sin"}, 1);
  plan.assign_strides(strides, validated_call, {"key_cache", "value_cache"}, count_padded_cache_axes(config));
  plan.assign_strides(strides, validated_call, {"index_cache"}, 2);
  plan.assign_strides(strides, validated_call, {"k_scale", "v_scale"}, 2);
  return plan;
}

ExpectedDispatch predict_dispatch(const QkNormConfig& config, const Target& /*device*/,
                                  std::string_view backend) {
  if (backend == "hip" && config.recipe == "aiter")
    return {.skip_reason = "the bits of AMD's approximate rsqrt have no model"};
  if (config.tokens * count_packed_heads(config) * config.head_dim > INT32_MAX)
    return {.skip_reason = "qkv must have under 2^31 elements"};
  return {"group_per_head", config.recipe};
}

int64_t estimate_bytes(const QkNormConfig& config) {
  const int64_t row_count = 2 * config.tokens + 3 * config.block_size;
  return 2 * config.head_dim * count_packed_heads(config) * row_count + 2 * get_pool_bytes(config.pool) +
         get_large_table_bytes(config);
}

}  // namespace

const CaseGenerator& get_qk_norm_cache_generator() {
  static const TypedCaseGenerator<QkNormConfig> generator(
      {.op = get_qk_norm_cache_operator(),
       .settings = make_settings(),
       .make_call = make_qk_norm_call,
       .estimate_bytes = estimate_bytes,
       .resolve_config = resolve_config,
       .plan_launch = plan_launch,
       .has_sparse_inputs = has_huge_pool,
       .predict_dispatch = predict_dispatch,
       .kernels = {.names = {"group_per_head"},
                   .default_only_keys = {"head_dim", "pairing", "table_dtype", "index_cache_form"}}});
  return generator;
}

}  // namespace lanecheck
