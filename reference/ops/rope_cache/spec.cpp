#include "reference/ops/rope_cache/spec.h"

#include "reference/error.h"
#include "reference/ops/common/batch_axes.h"
#include "reference/ops/common/interval.h"
#include "reference/ops/common/value_checks.h"
#include "reference/ops/parameter_table.h"

namespace lanecheck {
namespace {

const ParameterTable<RopeCacheParameters> kParameters = [] {
  ParameterTable<RopeCacheParameters> table{
      {&RopeCacheParameters::layout,
       ParameterSpec::make_choice("layout", {"flash", "non_flash", "shuffle", "hnd"},
                                  "the order of the caches' axes")},
      {&RopeCacheParameters::axes, make_axes_spec()},
      {&RopeCacheParameters::head_dim,
       ParameterSpec::make_integer("head_dim", 0, 0, 1 << 20,
                                   "needed where heads are flattened into the last axis")},
      {&RopeCacheParameters::padding_slot,
       ParameterSpec::make_integer("padding_slot", -1, -1, INT32_MAX,
                                   "a slot that many tokens may name, whose rows need not be stored")},
      {&RopeCacheParameters::padding_slot_mode,
       ParameterSpec::make_choice("padding_slot_mode", {"untouched", "unspecified"},
                                  "unspecified allows padding tokens to write any value to padding_slot")
           .mark_as_declaration()},
      {&RopeCacheParameters::bf16_rounding, make_bf16_rounding_spec()},
  };
  table.append_range(make_rotary_parameters());
  table.append_range(make_quantization_parameters());
  return table;
}();

// Returns the last dimension of the first tensor whose last axis is the channels, or 0.
int64_t infer_head_dim(const Tensors& inputs, const std::string& layout) {
  for (const std::string name : {"q", "k", "v", "key_cache"}) {
    if (!inputs.contains(name)) continue;
    const Tensor& tensor = inputs.at(name);
    const bool is_paged =
        name == "key_cache" && tensor.get_rank() == 4 && (layout == "flash" || layout == "hnd");
    if (tensor.get_rank() == 3 || is_paged) return tensor.get_dim(-1);
  }
  return 0;
}

// The slots that are unspecified after the call. Without a padding token, a write to padding_slot is a
// fault.
std::vector<int64_t> find_unspecified_slots(const RopeCacheParameters& parameters, int64_t slot_count,
                                            bool has_padding_token) {
  if (parameters.padding_slot_mode == "untouched") return {};
  const int64_t slot = parameters.padding_slot;
  require(slot >= 0 && slot < slot_count,
          "padding_slot is {}; with padding_slot_mode=unspecified it must be one of the cache's {} slots",
          slot, slot_count);
  return has_padding_token ? std::vector{slot} : std::vector<int64_t>();
}

// Returns (tokens), or (batch, tokens per sequence).
Shape get_token_shape(const Tensor& tensor, const std::string& axes) {
  if (axes.empty()) return {tensor.get_dim(0)};
  return {get_axis_size(tensor.get_shape(), axes, 'b'), get_axis_size(tensor.get_shape(), axes, 't')};
}

// Returns the shape of the tokens.
Shape read_heads(RopeCache& rope, const InputReader& reader) {
  require(reader.has_input("q") || reader.has_input("k"), "rope_cache requires input q or k");
  const std::string& axes = rope.parameters.axes;
  if (!axes.empty()) rope.add_form("axes");
  const std::string first_name = reader.has_input("q") ? "q" : "k";
  const Tensor first_tensor = reader.read_input(first_name, {DType::bf16, DType::f16, DType::f32});
  require(first_tensor.get_rank() >= 2 && first_tensor.get_rank() <= 4 && first_tensor.size() > 0,
          "{} has shape {}; it must be (tokens, heads, D) or (tokens, heads·D), and not empty", first_name,
          format_shape(first_tensor.get_shape()));
  require_axes_rank(first_name, first_tensor, axes);
  const Shape token_shape = get_token_shape(first_tensor, axes);
  rope.activation = first_tensor.get_dtype();
  rope.token_count = count_elements(token_shape);
  rope.head_dim = rope.parameters.head_dim;
  if (rope.head_dim == 0)
    rope.head_dim =
        axes.empty() ? infer_head_dim(rope.get_inputs(), rope.parameters.layout) : first_tensor.get_dim(-1);
  require(rope.head_dim > 0, "{} has its heads flattened into the last axis; give the parameter head_dim",
          first_name);
  rope.parameters.head_dim = rope.head_dim;

  for (const auto& [name, head_rows] : {std::pair{"q", &rope.q}, {"k", &rope.k}, {"v", &rope.v}}) {
    if (!reader.has_input(name)) continue;
    Tensor input = reader.read_input(name, {rope.activation});
    if (!axes.empty()) {
      Shape pattern = first_tensor.get_shape();
      pattern[axes.find('h')] = kAnySize;
      require_shape(name, input, pattern);
      input = gather_token_rows(input, axes);
    }
    require_shape(name, input,
                  input.get_rank() == 2 ? Shape{rope.token_count, kAnySize}
                                        : Shape{rope.token_count, kAnySize, rope.head_dim});
    const int64_t width = input.size() / rope.token_count;
    require(width > 0 && width % rope.head_dim == 0,
            "{} has shape {}; a row must hold one or more whole heads of {}", name,
            format_shape(input.get_shape()), rope.head_dim);
    *head_rows = input.view_with_shape({rope.token_count, width / rope.head_dim, rope.head_dim});
  }
  return token_shape;
}

void read_rotary(RopeCache& rope, const InputReader& reader, const Shape& token_shape) {
  Rotation rotation = read_rotation(rope, rope.parameters, rope.activation, rope.head_dim, token_shape);
  rope.rotary = rotation.rotary;
  rope.positions = std::move(rotation.positions);
  rope.parameters.rotary_dim = 2 * rope.rotary.pair_count;
  for (const std::string name : {"q", "k"}) {
    if (!reader.has_input(name)) continue;
    rope.add_output(make_token_output(name + "_out", rope.activation, rope.get_inputs().at(name).get_shape(),
                                      rope.parameters.axes),
                    (name == "q" ? rope.q : rope.k).get_shape());
  }
}

void read_caches(RopeCache& rope, const InputReader& reader, const Target& target) {
  require(rope.k && rope.v, "input {} is missing, and the cache write needs it", rope.k ? "v" : "k");
  const int64_t head_count = rope.k.get_dim(1);
  require(rope.v.get_dim(1) == head_count, "v has {} heads; it must have {}, as k does", rope.v.get_dim(1),
          head_count);
  read_kv_layout(rope, rope.parameters.layout, rope.activation, head_count, rope.head_dim, target, rope);
  const int64_t slot_count = rope.kv_layout.key.count_slots();

  // Tokens beyond the end of the mapping are padding for a CUDA graph.
  const Tensor mapping = reader.read_input("slot_mapping", kIndexTypes, {kAnySize});
  require(mapping.size() <= rope.token_count, "slot_mapping has {} entries for {} tokens", mapping.size(),
          rope.token_count);
  rope.writes = read_slot_writes("slot_mapping", mapping, slot_count, rope.parameters.padding_slot);
  rope.writes.row_of_token.resize(rope.token_count, -1);
  require(!is_quantized(rope.cache_type) || reader.has_input("k_scale"), "input k_scale is missing");
  add_kv_outputs(
      rope, find_unspecified_slots(rope.parameters, slot_count, rope.writes.count_rows() < rope.token_count),
      rope);
  if (rope.scaling == KvScaling::per_token) rope.add_form("token_scales");
}

RopeCache validate_rope_cache(const Call& call, const Target& target) {
  RopeCache rope(get_rope_cache_operator(), call);
  rope.parameters = load_fields(kParameters, rope.get_params());
  const InputReader reader(rope);
  const Shape token_shape = read_heads(rope, reader);

  const bool has_rotation = reader.has_input("q") || requests_rotation(reader, rope.parameters);
  if (has_rotation) read_rotary(rope, reader, token_shape);
  if (!has_rotation || reader.has_input("v") || reader.has_input("slot_mapping") ||
      reader.has_input("key_cache") || reader.has_input("value_cache")) {
    read_caches(rope, reader, target);
  } else {
    require_unit_scales(reader, {"k_scale", "v_scale"}, "scales are for quantised caches only");
  }
  validate_quantization(rope, rope.parameters, rope);
  rope.set_params(store_fields(kParameters, rope.parameters, rope.get_params()));
  return rope;
}

int64_t count_read_bytes(const RopeCache& rope) {
  const int64_t table_bytes =
      2 * rope.token_count * rope.rotary.pair_count * rope.rotary.cos.get_element_size();
  return rope.q.get_byte_count() + rope.k.get_byte_count() + rope.v.get_byte_count() + table_bytes;
}

}  // namespace

const Operator& get_rope_cache_operator() {
  using enum TensorRole;
  static const Operator op{
      .name = "rope_cache",
      .inputs = {{"q", data, kHeadAxes},
                 {"k", data, kHeadAxes},
                 {"v", data, kHeadAxes},
                 {"cos", table, {"position", "column"}},
                 {"sin", table, {"position", "column"}},
                 {"cos_sin", table, {"position", "column"}},
                 {"positions", index, {"token"}},
                 {"slot_mapping", index, {"token"}},
                 {"key_cache", cache, kCacheAxes, "k_scale"},
                 {"value_cache", cache, kCacheAxes, "v_scale"},
                 {"k_scale", scale, {"head"}},
                 {"v_scale", scale, {"head"}},
                 {"k_global_scale", scale},
                 {"v_global_scale", scale}},
      .outputs = {{"q_out", data, kHeadAxes},
                  {"k_out", data, kHeadAxes},
                  {"key_cache", cache, kHeadAxes, "k_scale"},
                  {"value_cache", cache, kHeadAxes, "v_scale"},
                  {"k_scale", scale, {"token", "head"}},
                  {"v_scale", scale, {"token", "head"}}},
      .parameters = get_specs(kParameters),
      .recipes = {{"fp32", "computed in f32 and rounded once, as by torch.compile"},
                  {"each_op",
                   "both products and their sum rounded to the activation type, as by PyTorch eager"}},
      .implementation = bind_functions<RopeCache>({.validate_call = validate_rope_cache,
                                                   .run_model = run_rope_cache_model,
                                                   .run_oracle = run_rope_cache_oracle,
                                                   .count_read_bytes = count_read_bytes}),
      .bound_encloses_recipes = true,
      .recipe_forms = {"axes", "gathered_tables", "unit_axes", "mrope"}};
  return op;
}

}  // namespace lanecheck
