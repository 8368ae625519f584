#include "reference/ops/paged_attention/spec.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>

#include "reference/error.h"
#include "reference/ops/common/batch_axes.h"
#include "reference/ops/paged_attention/logit_bias.h"
#include "reference/ops/paged_attention/operands.h"
#include "reference/ops/paged_attention/paging.h"
#include "reference/ops/paged_attention/recipes.h"
#include "reference/ops/paged_attention/scales.h"
#include "reference/ops/parameter_table.h"

namespace lanecheck {
namespace {

const std::vector<std::string> kQuantTypes{"",         "none",      "per_tensor", "per_channel",
                                           "per_head", "per_token", "per_block"};

// In the order of QkRounding.
const std::vector<std::string> kQkRoundingNames{"none", "scaled_query", "logits", "products"};

const ParameterTable<AttentionParameters> kParameters{
    {&AttentionParameters::num_heads,
     ParameterSpec::make_integer("num_heads", 0, 0, kMaxHeadCount,
                                 "query heads; 0 to read it from a rank-3 query")},
    {&AttentionParameters::kv_num_heads,
     ParameterSpec::make_integer("kv_num_heads", 0, 0, kMaxHeadCount,
                                 "KV heads; 0 to read it from the caches")},
    {&AttentionParameters::scale,
     ParameterSpec::make_real("scale", 0, -FLT_MAX, FLT_MAX, "the logits' factor; 0 for 1/sqrt(D)")},
    {&AttentionParameters::softcap,
     ParameterSpec::make_real("softcap", 0, -FLT_MAX, FLT_MAX, "caps the logits by tanh, if positive")},
    {&AttentionParameters::local_window_size,
     ParameterSpec::make_integer("local_window_size", -1, INT32_MIN, INT32_MAX,
                                 "visible tokens, if positive")},
    {&AttentionParameters::window_left,
     ParameterSpec::make_integer("window_left", -1, -1, INT32_MAX - 1,
                                 "visible tokens before the query's own; -1 for all")},
    {&AttentionParameters::is_causal, ParameterSpec::make_flag("is_causal", true, "hides later tokens")},
    {&AttentionParameters::do_rotary,
     ParameterSpec::make_flag("do_rotary", false, "rotates Q and K by position")},
    {&AttentionParameters::rotary_interleaved,
     ParameterSpec::make_flag("rotary_interleaved", false, "pairs adjacent channels")},
    {&AttentionParameters::rotary_offset,
     ParameterSpec::make_integer("rotary_offset", 0, 0, INT32_MAX, "the first rotated channel")},
    {&AttentionParameters::qk_norm_epsilon,
     ParameterSpec::make_real("qk_norm_epsilon", 1e-6, FLT_MIN, FLT_MAX, "added to the mean square")},
    {&AttentionParameters::k_quant_type,
     ParameterSpec::make_choice("k_quant_type", kQuantTypes,
                                "what k_scale varies with; empty to read it from the shape")},
    {&AttentionParameters::v_quant_type,
     ParameterSpec::make_choice("v_quant_type", kQuantTypes, "the same for v_scale")},
    {&AttentionParameters::k_cache_dtype,
     ParameterSpec::make_choice("k_cache_dtype", {}, "if given, key_cache's type")},
    {&AttentionParameters::v_cache_dtype,
     ParameterSpec::make_choice("v_cache_dtype", {}, "if given, value_cache's type")},
    {&AttentionParameters::kv_cache_layout,
     ParameterSpec::make_choice("kv_cache_layout", {"separate", "latent"},
                                "latent: a value is the start of its key, as in MLA")},
    {&AttentionParameters::v_head_size,
     ParameterSpec::make_integer("v_head_size", 0, 0, INT32_MAX,
                                 "the head size of values; 0 to read it from their shape")},
    {&AttentionParameters::layout,
     ParameterSpec::make_choice("layout", {"flash", "hnd", "non_flash", "shuffle"},
                                "the order of the caches' axes")},
    {&AttentionParameters::axes, make_axes_spec()},
    {&AttentionParameters::sm_count,
     ParameterSpec::make_integer("sm_count", 132, 1, 1 << 16, "the GPU's multiprocessors, for recipe=xqa")
         .mark_as_declaration()},
    {&AttentionParameters::output_dtype,
     ParameterSpec::make_choice("output_dtype", {"", "bf16", "f16"},
                                "empty for the query's type, or bf16 if that is FP8")},
    {&AttentionParameters::lse_base,
     ParameterSpec::make_choice("lse_base", {"", "e", "2"}, "of the output lse; empty if there is none")},
    {&AttentionParameters::p_dtype,
     ParameterSpec::make_choice("p_dtype", {"", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"},
                                "the probabilities' type, if it is FP8")
         .mark_as_declaration()},
    {&AttentionParameters::q_dtype,
     ParameterSpec::make_choice("q_dtype", {"", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"},
                                "the FP8 type to which the kernel converts a 16-bit query, without a scale")
         .mark_as_declaration()},
    {&AttentionParameters::qk_rounding,
     ParameterSpec::make_choice("qk_rounding", kQkRoundingNames,
                                "what is rounded to the activation type in q.k; each includes those before")
         .mark_as_declaration()},
    {&AttentionParameters::bf16_rounding, make_bf16_rounding_spec()},
    {&AttentionParameters::metadata_entries,
     ParameterSpec::make_integer("metadata_entries", 0, 0, 3, "the size of attention_metadata")},
    {&AttentionParameters::max_new_tokens,
     ParameterSpec::make_integer("max_new_tokens", 0, 0, INT32_MAX, "attention_metadata[0]")},
    {&AttentionParameters::max_length,
     ParameterSpec::make_integer("max_length", 0, 0, INT32_MAX, "attention_metadata[1]")},
    {&AttentionParameters::min_max_length,
     ParameterSpec::make_integer("least_max_length", 0, 0, INT32_MAX, "attention_metadata[2]")},
};

void read_prologue(PagedAttention& paged, const InputReader& reader) {
  Attention& attention = paged.attention;
  for (const char* form : {"unpaged", "extend", "sparse_indices"}) {
    require(!paged.get_forms().contains(form) ||
                (!paged.parameters.do_rotary && !reader.has_input("q_norm_weight")),
            "with the form {}, queries and keys must already be normalised and rotated", form);
  }
  if (reader.has_input("q_norm_weight") || reader.has_input("k_norm_weight")) {
    attention.q_norm_weight =
        reader.read_input("q_norm_weight", {attention.activation}, {attention.head_dim});
    attention.k_norm_weight =
        reader.read_input("k_norm_weight", {attention.activation}, {attention.head_dim});
  }
  attention.norm_epsilon = static_cast<float>(paged.parameters.qk_norm_epsilon);

  const bool has_rotation = paged.parameters.do_rotary;
  if (!has_rotation && !reader.has_input("cos_cache") && !reader.has_input("sin_cache")) return;
  const Tensor cos = reader.read_input("cos_cache", {attention.activation}, {kAnySize, kAnySize});
  const Tensor sin = reader.read_input("sin_cache", {attention.activation}, cos.get_shape());
  const int64_t pair_count = cos.get_dim(1);
  const int64_t offset = paged.parameters.rotary_offset;
  require(attention.head_dim % 16 == 0, "the head size is {}; with cos_cache it must be a multiple of 16",
          attention.head_dim);
  require(pair_count > 0 && pair_count % 8 == 0,
          "cos_cache has {} columns; it must have a positive multiple of 8", pair_count);
  require(offset % 8 == 0, "rotary_offset is {}; it must be a multiple of 8", offset);
  require(offset + 2 * pair_count <= attention.head_dim,
          "rotary_offset {} and {} rotated channels exceed the head size, {}", offset, 2 * pair_count,
          attention.head_dim);
  if (!has_rotation) return;

  for (const Sequence& sequence : attention.sequences) {
    if (sequence.new_token_count == 0) continue;
    const int64_t first = sequence.get_position(sequence.first_token);
    require(first >= 0 && sequence.length <= cos.get_dim(0),
            "sequence {} has positions {} to {}, outside cos_cache's {} rows", sequence.index, first,
            sequence.length - 1, cos.get_dim(0));
  }
  attention.rotary = {paged.parameters.rotary_interleaved ? Pairing::interleaved : Pairing::neox, pair_count,
                      cos, sin};
  attention.rotary_offset = offset;
}

void read_softmax(PagedAttention& paged, const InputReader& reader) {
  Attention& attention = paged.attention;
  attention.scale = static_cast<float>(paged.parameters.scale);
  if (attention.scale == 0) attention.scale = 1 / std::sqrt(static_cast<float>(attention.head_dim));
  paged.parameters.scale = attention.scale;
  attention.softcap = std::max(static_cast<float>(paged.parameters.softcap), 0.0F);
  attention.is_causal = paged.parameters.is_causal;
  attention.sm_count = paged.parameters.sm_count;

  const int64_t size = std::max<int64_t>(paged.parameters.local_window_size, 0);
  const int64_t left = paged.parameters.window_left;
  require(size == 0 || left < 0 || size == left + 1,
          "local_window_size is {} and window_left {}; window_left must be one less, or left out", size,
          left);
  attention.window = std::max(size, left + 1);
  if (attention.window > 0) reader.require_absent({"sparse_indices"}, "a window needs the keys' positions");
  paged.parameters.local_window_size = attention.window > 0 ? attention.window : -1;
  paged.parameters.window_left = attention.window - 1;

  if (!reader.has_input("head_sink")) return;
  const Tensor sinks =
      reader.read_input("head_sink", {attention.activation, DType::f32}, {attention.q_head_count});
  for (int64_t head = 0; head < attention.q_head_count; ++head)
    attention.sinks.push_back(static_cast<float>(sinks.get_value(head)));
}

void read_declared_arithmetic(PagedAttention& paged) {
  const AttentionParameters& parameters = paged.parameters;
  Attention& attention = paged.attention;
  attention.narrowing = {attention.activation, parameters.bf16_rounding, paged};
  attention.probability_type = parameters.p_dtype.value_or(attention.activation);
  attention.qk_rounding = static_cast<QkRounding>(
      std::ranges::find(kQkRoundingNames, parameters.qk_rounding) - kQkRoundingNames.begin());
  attention.query_cast_type = parameters.q_dtype;
  if (!parameters.q_dtype) return;
  const DType query_type = attention.query.tensor.get_dtype();
  require(!is_fp8(query_type), "q_dtype is {}, but query already has the FP8 type {}",
          get_name(*parameters.q_dtype), get_name(query_type));
}

void read_metadata(PagedAttention& paged, const InputReader& reader) {
  std::vector<int64_t> entries;
  if (reader.has_input("attention_metadata")) {
    const Tensor metadata = reader.read_input("attention_metadata", kIndexTypes, {kAnySize});
    require(metadata.size() == 2 || metadata.size() == 3,
            "attention_metadata has {} entries; it must have 2 or 3", metadata.size());
    for (int64_t i = 0; i < metadata.size(); ++i) {
      entries.push_back(metadata.get_integer(i));
      require(entries[i] >= 0, "attention_metadata[{}] is {}; it must not be negative", i, entries[i]);
    }
  }
  set_inferred_parameter("metadata_entries", paged.parameters.metadata_entries, std::ssize(entries),
                         "attention_metadata");
  entries.resize(3);
  set_inferred_parameter("max_new_tokens", paged.parameters.max_new_tokens, entries[0], "attention_metadata");
  set_inferred_parameter("max_length", paged.parameters.max_length, entries[1], "attention_metadata");
  set_inferred_parameter("least_max_length", paged.parameters.min_max_length, entries[2],
                         "attention_metadata");

  int64_t max_length = 0;
  for (const Sequence& sequence : paged.attention.sequences) {
    require(entries[0] == 0 || sequence.new_token_count <= entries[0],
            "attention_metadata[0] is {}, but sequence {} has {} new tokens", entries[0], sequence.index,
            sequence.new_token_count);
    require(entries[1] == 0 || sequence.length <= entries[1],
            "attention_metadata[1] is {}, but sequence {} has {} tokens", entries[1], sequence.index,
            sequence.length);
    max_length = std::max(max_length, sequence.length);
  }
  require(entries[2] <= max_length, "attention_metadata[2] is {}, but the longest sequence has {} tokens",
          entries[2], max_length);
}

void declare_outputs(PagedAttention& paged, const Call& call) {
  Attention& attention = paged.attention;
  const std::string& axes = paged.parameters.axes;
  Shape shape = paged.get_inputs().at("query").get_shape();
  shape.back() = (shape.size() == 2 ? attention.q_head_count : 1) * attention.value_dim;
  Output output = make_token_output("output", attention.activation, shape, axes);
  output.error_group_size = attention.value_dim;
  paged.add_output(std::move(output), {attention.token_count, attention.q_head_count, attention.value_dim});
  if (attention.appends_rows()) {
    add_cache_output(paged, "key_cache", attention.keys.layout, attention.writes.slots);
    if (!attention.is_latent)
      add_cache_output(paged, "value_cache", attention.values.layout, attention.writes.slots);
  }

  const std::string& base = paged.parameters.lse_base;
  require(!base.empty() || !call.recorded_outputs.contains("lse"),
          "the output lse needs lse_base, which is e or 2");
  if (base.empty()) return;
  attention.lse_base = base == "2" ? 2 : std::numbers::e;
  const Shape rows{attention.token_count, attention.q_head_count};
  Output lse = make_token_output("lse", DType::f32, rows, "");
  if (!axes.empty()) {
    // FlashAttention and PyTorch give (B, H, T), whatever the query's order.
    lse = make_token_output(
        "lse", DType::f32,
        {get_axis_size(shape, axes, 'b'), attention.q_head_count, get_axis_size(shape, axes, 't'), 1},
        "bhtd");
    lse.shape.pop_back();
  }
  paged.add_output(std::move(lse), rows);
}

int64_t count_read_bytes(const PagedAttention& paged) {
  const Attention& attention = paged.attention;
  int64_t visible_key_count = 0;
  for (const Sequence& sequence : attention.sequences)
    visible_key_count += attention.get_visible_range(sequence).size();
  const int64_t kv_width =
      attention.kv_head_count * (attention.head_dim + (attention.is_latent ? 0 : attention.value_dim));
  const int64_t row_width =
      attention.q_head_count * attention.head_dim + (attention.appends_rows() ? kv_width : 0);
  return attention.token_count * row_width * attention.query.tensor.get_element_size() +
         count_storage_bytes(
             attention.keys.cache.get_dtype(),
             std::max<int64_t>(visible_key_count - attention.writes.count_rows(), 0) * kv_width);
}

}  // namespace

PagedAttention validate_paged_attention(const Call& call, const Target& target) {
  PagedAttention paged(get_paged_attention_operator(), call);
  paged.parameters = load_fields(kParameters, paged.get_params());
  const InputReader reader(paged);
  if (reader.has_input("query") && call.inputs.at("query").get_dtype() == DType::uint8)
    paged.set_input_dtype("query", target.e4m3);
  paged.attention.matrix_unit = target.get_matrix_unit();

  read_operands(paged, call, target);
  read_paging(paged, reader);
  read_softmax(paged, reader);
  read_logit_biases(paged, reader);
  read_declared_arithmetic(paged);
  read_scales(paged);
  read_prologue(paged, reader);
  read_metadata(paged, reader);
  declare_outputs(paged, call);
  paged.set_params(store_fields(kParameters, paged.parameters, paged.get_params()));
  return paged;
}

const Operator& get_paged_attention_operator() {
  using enum TensorRole;
  static const Operator op{
      .name = "paged_attention",
      .inputs = {{"query", data, kHeadAxes, "q_scale"},
                 {"key", data, kHeadAxes},
                 {"value", data, kHeadAxes},
                 {"key_cache", cache, kCacheAxes, "k_scale"},
                 {"value_cache", cache, kCacheAxes, "v_scale"},
                 {"cumulative_sequence_length", index, {"sequence"}},
                 {"past_seqlens", index, {"sequence"}},
                 {"block_table", index, {"sequence", "page"}},
                 {"cos_cache", table, {"position", "pair"}},
                 {"sin_cache", table, {"position", "pair"}},
                 {"slot_mapping", index, {"token"}},
                 {"head_sink", weight, {"head"}},
                 {"q_norm_weight", weight, {"channel"}},
                 {"k_norm_weight", weight, {"channel"}},
                 {"k_scale", scale},
                 {"v_scale", scale},
                 {"attention_metadata", index, {"entry"}},
                 {"seq_lens", index, {"sequence"}},
                 {"kv_indptr", index, {"sequence"}},
                 {"kv_indices", index, {"page"}},
                 {"kv_last_page_len", index, {"sequence"}},
                 {"q_scale", scale},
                 {"k_global_scale", scale},
                 {"v_global_scale", scale},
                 {"cumulative_key_length", index, {"sequence"}},
                 {"sparse_indices", index, {"token", "entry"}},
                 {"alibi_slopes", weight, {"head"}},
                 {"attention_bias", weight, {"sequence", "head", "token", "key"}},
                 {"qq_bias", weight, {"token", "key"}},
                 {"attention_mask", weight, {"sequence", "head", "token", "key"}},
                 {"packed_mask", weight, {"entry"}},
                 {"tree_mask", weight, {"token", "key"}},
                 {"mask_indptr", index, {"sequence"}}},
      .outputs = {{"output", data, kHeadAxes},
                  {"key_cache", cache, kHeadAxes, "k_scale"},
                  {"value_cache", cache, kHeadAxes, "v_scale"},
                  {"lse", data, {"token", "head"}}},
      .parameters = get_specs(kParameters),
      .recipes = {std::from_range, get_attention_recipes() | std::views::transform(&AttentionRecipe::recipe)},
      .implementation = bind_functions<PagedAttention>(
          {.validate_call = validate_paged_attention,
           .run_model = run_attention_model,
           .run_oracle = run_attention_oracle,
           .check_recipe_support = check_attention_recipe_support,
           .count_read_bytes = count_read_bytes,
           .run_model_until_difference = run_attention_model_until_difference,
           .compute_containment_bounds = compute_attention_containment_bounds}),
      .wide_bound_advice = "use shorter sequences, or data that neither cancels nor has one dominant logit"};
  return op;
}

}  // namespace lanecheck
