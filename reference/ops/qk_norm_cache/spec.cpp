#include "reference/ops/qk_norm_cache/spec.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "reference/error.h"
#include "reference/ops/common/interval.h"
#include "reference/ops/parameter_table.h"

namespace lanecheck {
namespace {

using Part = QkNormCache::Part;

// Indices into QkNormCache::parts.
enum PartIndex { kQ, kK, kV, kIndexQ, kIndexK };

// In the order of KvScaling.
const std::vector<std::string> kKvScalingNames{"unit", "per_tensor", "per_head", "per_token", "per_block"};

const ParameterTable<QkNormCacheParameters> kParameters = [] {
  ParameterTable<QkNormCacheParameters> table{
      {&QkNormCacheParameters::q_heads, ParameterSpec::make_integer("q_heads", 0, 1, 1 << 16, "query heads")},
      {&QkNormCacheParameters::kv_heads,
       ParameterSpec::make_integer("kv_heads", 0, 1, 1 << 16, "key and value heads")},
      {&QkNormCacheParameters::index_heads,
       ParameterSpec::make_integer("index_heads", 0, 0, 1 << 16, "index query heads")},
      {&QkNormCacheParameters::eps,
       ParameterSpec::make_real("eps", 1e-6, 1e-30, 1e30, "added to the mean square")},
      {&QkNormCacheParameters::weight_offset,
       ParameterSpec::make_integer("weight_offset", 1, 0, 1, "the gain is this plus the weight")},
      {&QkNormCacheParameters::layout,
       ParameterSpec::make_choice("layout", {"flash", "shuffle", "hnd", "non_flash"},
                                  "the order of the KV caches' axes")},
      {&QkNormCacheParameters::kv_scaling,
       ParameterSpec::make_choice("kv_scaling",
                                  {"auto", "per_token", "unit", "per_tensor", "per_head", "per_block"},
                                  "auto reads it from the shape of k_scale")},
      {&QkNormCacheParameters::in_place,
       ParameterSpec::make_flag("in_place", false, "with caches, Q and index Q stay in qkv")},
      {&QkNormCacheParameters::bf16_rounding, make_bf16_rounding_spec()},
  };
  table.append_range(make_rotary_parameters());
  table.append_range(make_quantization_parameters());
  return table;
}();

const DTypes kE4m3Types{DType::e4m3fn, DType::e4m3fnuz};

void read_parts(QkNormCache& norm, const InputReader& reader) {
  norm.qkv = reader.read_input("qkv", kActivationTypes, {kAnySize, kAnySize});
  norm.token_count = norm.qkv.get_dim(0);
  const DTypes weight_types{norm.qkv.get_dtype(), DType::f32};
  norm.head_dim = reader.read_input("q_weight", weight_types, {kAnySize}).get_dim(0);
  require(norm.head_dim > 0, "q_weight is empty");
  if (norm.head_dim != 64 && norm.head_dim != 128 && norm.head_dim != 256) norm.add_form("head_dim");

  int64_t head_count = 0;
  const auto add_part = [&](int64_t count, const char* weight) {
    norm.parts.push_back({head_count, count,
                          count > 0 && weight != nullptr
                              ? reader.read_input(weight, weight_types, {norm.head_dim})
                              : Tensor()});
    if (norm.parts.back().weight && norm.parts.back().weight.get_dtype() == DType::f32)
      norm.add_form("f32_weights");
    head_count += count;
  };
  const int64_t index_heads = norm.parameters.index_heads;
  if (index_heads == 0) reader.require_absent({"index_cache", "index_slot_mapping"}, "index_heads is 0");
  add_part(norm.parameters.q_heads, "q_weight");
  add_part(norm.parameters.kv_heads, "k_weight");
  add_part(norm.parameters.kv_heads, nullptr);
  add_part(index_heads, "index_q_weight");
  add_part(index_heads > 0 ? 1 : 0, "index_k_weight");
  require(norm.token_count > 0 && norm.qkv.get_dim(1) == head_count * norm.head_dim,
          "qkv has shape {}; with these head counts it must be (tokens, {}), and not empty",
          format_shape(norm.qkv.get_shape()), head_count * norm.head_dim);
}

void read_rotary(QkNormCache& norm, const InputReader& reader) {
  if (!requests_rotation(reader, norm.parameters) && norm.parameters.rotary_dim == 0) {
    norm.add_form("no_rotation");
    norm.positions.resize(norm.token_count);
    return;
  }
  Rotation rotation =
      read_rotation(norm, norm.parameters, norm.qkv.get_dtype(), norm.head_dim, {norm.token_count});
  norm.rotary = rotation.rotary;
  norm.positions = std::move(rotation.positions);
  if (reader.has_input("cos")) norm.add_form("separate_tables");
  if (norm.rotary.pair_count % 4 != 0) norm.add_form("rotary_dim");
}

void add_in_place_output(QkNormCache& norm, const std::vector<PartIndex>& parts) {
  std::vector<Range> columns;
  int64_t column = 0;
  for (const PartIndex index : parts) {
    Part& part = norm.parts[index];
    if (part.head_count == 0) continue;
    part.output = "qkv";
    part.column = std::exchange(column, column + part.head_count * norm.head_dim);
    columns.push_back({part.first_head * norm.head_dim, (part.first_head + part.head_count) * norm.head_dim});
  }
  Footprint written(Footprint::make_full_footprint(norm.qkv.get_shape()).get_row_offsets(),
                    std::move(columns));
  norm.add_output(
      {"qkv", Output::Kind::in_place, norm.qkv.get_dtype(), norm.qkv.get_shape(), std::move(written)},
      {norm.token_count, column / norm.head_dim, norm.head_dim});
}

void add_separate_output(QkNormCache& norm, PartIndex part, const std::string& name) {
  if (norm.parts[part].head_count == 0) return;
  norm.parts[part].output = name;
  const Shape shape{norm.token_count, norm.parts[part].head_count * norm.head_dim};
  norm.add_output(
      {name, Output::Kind::out_of_place, norm.qkv.get_dtype(), shape, Footprint::make_full_footprint(shape)},
      {norm.token_count, norm.parts[part].head_count, norm.head_dim});
}

// Marks all that AITER's kernel does not take.
void add_cache_forms(QkNormCache& norm) {
  const std::string& layout = norm.parameters.layout;
  const CacheLayout& cache = norm.kv_layout.key;
  if (layout == "hnd" || layout == "non_flash") norm.add_form("cache_layout");
  if (norm.get_inputs().at("key_cache").get_rank() < 4) norm.add_form("flat_cache");
  if (is_fp8(norm.cache_type) && !std::ranges::contains(kE4m3Types, norm.cache_type))
    norm.add_form("e5m2_cache");
  if (norm.scaling == KvScaling::per_tensor || norm.scaling == KvScaling::per_head)
    norm.add_form("provided_scales");
  if (norm.scaling != KvScaling::per_token) return;
  for (const char* name : {"k_scale", "v_scale"}) {
    const Shape& shape = norm.get_inputs().at(name).get_shape();
    const bool is_main_form =
        layout == "flash" ? shape == Shape{cache.head_count, cache.count_slots()}
                          : shape == Shape{cache.block_count, cache.head_count, cache.block_size} ||
                                shape == Shape{cache.block_count, cache.head_count, cache.block_size, 1};
    if (!is_main_form) norm.add_form("token_scales");
  }
}

void read_kv_caches(QkNormCache& norm, const InputReader& reader, const Target& target) {
  read_kv_layout(norm, norm.parameters.layout, norm.qkv.get_dtype(), norm.parts[kK].head_count, norm.head_dim,
                 target, norm);
  norm.writes =
      read_slot_writes("slot_mapping", reader.read_input("slot_mapping", kIndexTypes, {norm.token_count}),
                       norm.kv_layout.key.count_slots());
  std::string& scaling = norm.parameters.kv_scaling;
  if (scaling == "unit") reader.require_absent({"k_scale", "v_scale"}, "kv_scaling is unit");
  require(scaling == "auto" || scaling == "unit" || is_quantized(norm.cache_type),
          "key_cache has type {}; with kv_scaling={} it must be quantised", get_name(norm.cache_type),
          scaling);
  add_kv_outputs(norm, {}, norm);
  const std::string& inferred = kKvScalingNames.at(static_cast<size_t>(norm.scaling));
  require(scaling == "auto" || scaling == inferred, "kv_scaling is {}, but {}", scaling,
          norm.scaling == KvScaling::unit ? "input k_scale is missing"
                                          : "the shape of k_scale means " + inferred);
  scaling = inferred;
  add_cache_forms(norm);

  for (const auto& [part, cache, scales] :
       {std::tuple{kK, "key_cache", "k_scale"}, {kV, "value_cache", "v_scale"}}) {
    norm.parts[part].output = cache;
    norm.parts[part].row_of_token = norm.writes.row_of_token;
    if (norm.computes_scales()) norm.parts[part].scales = scales;
  }
}

void read_index_cache(QkNormCache& norm, InputReader& reader, const Target& target) {
  if (norm.parts[kIndexK].head_count == 0) return;
  // All FP8 caches of a call have the same type.
  const DType kv_type = norm.cache_type;
  const Tensor cache = reader.read_cache("index_cache", norm.qkv.get_dtype(),
                                         is_fp8(kv_type) ? DTypes{kv_type} : kE4m3Types, target);
  require_shape(
      "index_cache", cache,
      cache.get_rank() == 2 ? Shape{kAnySize, norm.head_dim} : Shape{kAnySize, kAnySize, norm.head_dim});
  const CacheLayout layout{PageOrder::token_major, cache.size() / norm.head_dim, 1, 1, norm.head_dim};

  const std::string mapping = reader.has_input("index_slot_mapping") ? "index_slot_mapping" : "slot_mapping";
  const SlotWrites writes = read_slot_writes(
      mapping, reader.read_input(mapping, kIndexTypes, {norm.token_count}), layout.count_slots());
  add_cache_output(norm, "index_cache", layout, writes.slots);
  norm.parts[kIndexK].output = "index_cache";
  norm.parts[kIndexK].row_of_token = writes.row_of_token;
}

void declare_outputs(QkNormCache& norm, const Call& call, InputReader& reader, const Target& target) {
  if (!reader.has_input("key_cache") && !reader.has_input("value_cache")) {
    reader.require_absent({"slot_mapping", "index_slot_mapping", "index_cache", "k_scale", "v_scale"},
                          "key_cache and value_cache are not");
    norm.parameters.kv_scaling = "unit";
    add_in_place_output(norm, {kQ, kK, kIndexQ, kIndexK});
    return;
  }
  if (!call.params.contains("in_place") && call.recorded_outputs.contains("qkv") &&
      !call.recorded_outputs.contains("q_out"))
    norm.parameters.in_place = true;
  if (norm.parameters.in_place) {
    add_in_place_output(norm, {kQ, kIndexQ});
  } else {
    add_separate_output(norm, kQ, "q_out");
    add_separate_output(norm, kIndexQ, "index_q_out");
  }
  read_kv_caches(norm, reader, target);
  read_index_cache(norm, reader, target);
}

QkNormCache validate_qk_norm_cache(const Call& call, const Target& target) {
  QkNormCache norm(get_qk_norm_cache_operator(), call);
  norm.parameters = load_fields(kParameters, norm.get_params());
  for (const char* name : {"q_heads", "kv_heads"})
    require(call.params.contains(name), "the parameter {} is missing", name);
  InputReader reader(norm);
  read_parts(norm, reader);

  read_rotary(norm, reader);
  declare_outputs(norm, call, reader, target);
  validate_quantization(norm, norm.parameters, norm);
  norm.set_params(store_fields(kParameters, norm.parameters, norm.get_params()));
  return norm;
}

RecipeSupport check_recipe_support(const QkNormCache& norm, const Recipe& /*recipe*/) {
  if (norm.head_dim != 128)
    return std::unexpected("its order of summation is defined for a head size of 128 only");
  return {};
}

int64_t count_read_bytes(const QkNormCache& norm) {
  int64_t head_count = 0;
  for (const Part& part : norm.parts) head_count += part.output.empty() ? 0 : part.head_count;
  return norm.token_count * (head_count * norm.head_dim * norm.qkv.get_element_size() +
                             2 * norm.rotary.pair_count * norm.rotary.cos.get_element_size());
}

}  // namespace

const Operator& get_qk_norm_cache_operator() {
  using enum TensorRole;
  static const Operator op{
      .name = "qk_norm_cache",
      .inputs = {{"qkv", data, kHeadAxes},
                 {"q_weight", weight, {"channel"}},
                 {"k_weight", weight, {"channel"}},
                 {"index_q_weight", weight, {"channel"}},
                 {"index_k_weight", weight, {"channel"}},
                 {"cos_sin", table, {"position", "column"}},
                 {"cos", table, {"position", "column"}},
                 {"sin", table, {"position", "column"}},
                 {"positions", index, {"token"}},
                 {"slot_mapping", index, {"token"}},
                 {"index_slot_mapping", index, {"token"}},
                 {"key_cache", cache, kCacheAxes, "k_scale"},
                 {"value_cache", cache, kCacheAxes, "v_scale"},
                 {"index_cache", cache, {"block", "offset", "channel"}},
                 {"k_scale", scale, {"block", "offset", "head"}},
                 {"v_scale", scale, {"block", "offset", "head"}},
                 {"k_global_scale", scale},
                 {"v_global_scale", scale}},
      .outputs = {{"qkv", data, kHeadAxes},
                  {"q_out", data, kHeadAxes},
                  {"index_q_out", data, kHeadAxes},
                  {"key_cache", cache, kHeadAxes, "k_scale"},
                  {"value_cache", cache, kHeadAxes, "v_scale"},
                  {"index_cache", cache, kHeadAxes},
                  {"k_scale", scale, {"token", "head"}},
                  {"v_scale", scale, {"token", "head"}}},
      .parameters = get_specs(kParameters),
      .recipes = {{"portable",
                   "f32 in AITER's order, with 1 / sqrt correctly rounded: the same bits on every target"},
                  {"aiter", "the same with the hardware's approximate rsqrt, as AITER's kernel",
                   /*uses_special_functions=*/true}},
      .implementation = bind_functions<QkNormCache>({.validate_call = validate_qk_norm_cache,
                                                     .run_model = run_qk_norm_cache_model,
                                                     .run_oracle = run_qk_norm_cache_oracle,
                                                     .check_recipe_support = check_recipe_support,
                                                     .count_read_bytes = count_read_bytes}),
      .bound_encloses_recipes = true,
      .recipe_forms = {"gathered_tables", "unit_axes", "mrope", "separate_tables", "rotary_dim",
                       "f32_weights", "cache_layout", "flat_cache", "token_scales"}};
  return op;
}

}  // namespace lanecheck
