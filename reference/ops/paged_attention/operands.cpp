#include "reference/ops/paged_attention/operands.h"

#include <tuple>

#include "reference/error.h"
#include "reference/ops/common/batch_axes.h"

namespace lanecheck {
namespace {

// Returns 0 if no tensor has that axis.
int64_t infer_kv_head_count(const PagedAttention& paged) {
  const Tensors& inputs = paged.get_inputs();
  const AttentionParameters& parameters = paged.parameters;
  if (inputs.contains("key_cache")) {
    const Tensor& cache = inputs.at("key_cache");
    if (cache.get_rank() >= 4) return cache.get_dim(parameters.layout == "flash" ? 2 : 1);
    if (cache.get_rank() == 3) return paged.attention.is_latent ? 1 : cache.get_dim(1);
  } else if (inputs.contains("key")) {
    const Tensor& key = inputs.at("key");
    require_axes_rank("key", key, parameters.axes);
    if (key.get_rank() == 4) return get_axis_size(key.get_shape(), parameters.axes, 'h');
    if (key.get_rank() == 3) return key.get_dim(1);
  }
  return 0;
}

void read_head_counts(PagedAttention& paged, const Tensor& query) {
  Attention& attention = paged.attention;
  if (query.get_rank() == 3)
    set_inferred_parameter("num_heads", paged.parameters.num_heads, query.get_dim(1), "query");
  if (paged.parameters.kv_num_heads == 0) paged.parameters.kv_num_heads = infer_kv_head_count(paged);
  attention.q_head_count = paged.parameters.num_heads;
  attention.kv_head_count = paged.parameters.kv_num_heads;
  require(attention.q_head_count > 0 && attention.q_head_count <= kMaxHeadCount,
          "num_heads is {}; it must be given, from 1 to {}", attention.q_head_count, kMaxHeadCount);
  require(attention.kv_head_count > 0,
          "kv_num_heads is not given, and there is no key_cache of rank 3, 4 or 5 to give it");
  require(attention.q_head_count % attention.kv_head_count == 0,
          "num_heads is {}; it must be a multiple of kv_num_heads, {}", attention.q_head_count,
          attention.kv_head_count);
}

bool is_packed_query(const PagedAttention& paged) {
  return paged.attention.query.tensor.get_rank() == 2 && !paged.get_inputs().contains("key");
}

void read_query(PagedAttention& paged, const InputReader& reader) {
  Attention& attention = paged.attention;
  DTypes types = kActivationTypes;
  types.append_range(kFp8Types);
  const Tensor input = reader.read_input("query", types);
  require_axes_rank("query", input, paged.parameters.axes);
  if (!paged.parameters.axes.empty()) paged.add_form("axes");
  const Tensor query = attention.query.tensor = gather_token_rows(input, paged.parameters.axes);
  require(query.get_rank() == 2 || query.get_rank() == 3,
          "query has shape {}; it must be (tokens, width) or (tokens, heads, D)",
          format_shape(query.get_shape()));
  require(query.get_dim(0) > 0, "query has shape {}; with no tokens there is nothing to check",
          format_shape(query.get_shape()));
  attention.token_count = query.get_dim(0);
  read_head_counts(paged, query);

  const bool is_packed = is_packed_query(paged);
  const int64_t width = query.size() / attention.token_count;
  const int64_t head_count = attention.q_head_count + (is_packed ? 2 * attention.kv_head_count : 0);
  if (is_packed && reader.has_input("key_cache") && paged.get_inputs().at("key_cache").get_rank() >= 3) {
    const Tensor& cache = paged.get_inputs().at("key_cache");
    const int64_t cached_dim =
        cache.get_rank() == 5 ? cache.get_dim(2) * cache.get_dim(4) : cache.get_dim(-1);
    require(width != attention.q_head_count * cached_dim,
            "query is {} wide, which holds Q alone; without key and value it must be (tokens, heads, D), or "
            "pack Q, K and V",
            width);
  }
  require(width % head_count == 0, "query is {} wide, which is no multiple of its {} {}", width, head_count,
          is_packed ? "packed heads of Q, K and V" : "heads");
  attention.head_dim = width / head_count;
  require(attention.head_dim > 0 && attention.head_dim % 8 == 0,
          "query gives a head size of {}; it must be a positive multiple of 8", attention.head_dim);
  attention.query = {query, 0, width, attention.head_dim};

  const std::optional<DType> output_dtype = paged.parameters.output_dtype;
  if (is_fp8(query.get_dtype())) {
    require(!paged.parameters.do_rotary && !reader.has_input("q_norm_weight"),
            "an FP8 query must already be normalised and rotated");
    attention.activation = output_dtype.value_or(DType::bf16);
  } else {
    attention.activation = query.get_dtype();
    if (output_dtype && output_dtype != attention.activation)
      throw_invalid_input("output_dtype is {}, but query is {}", get_name(*output_dtype),
                          get_name(attention.activation));
  }
}

// Returns the keys' head size if the values' shape does not fit the layout, which is reported later.
int64_t infer_value_dim(const Tensor& values, std::string_view layout, int64_t head_dim) {
  const int64_t rank = layout == "shuffle" ? 5 : 4;
  if (values.get_rank() != rank && (values.get_rank() != 3 || layout != "flash")) return head_dim;
  return std::max<int64_t>(values.get_dim(layout == "non_flash" || layout == "shuffle" ? -2 : -1), 1);
}

void set_caches(PagedAttention& paged, const Tensor& keys, const Tensor& values, std::string_view layout) {
  Attention& attention = paged.attention;
  const int64_t head_count = attention.kv_head_count;
  attention.value_dim = infer_value_dim(values, layout, attention.head_dim);
  attention.keys.cache = view_as_paged(keys, layout, head_count, attention.head_dim);
  attention.values.cache = view_as_paged(values, layout, head_count, attention.value_dim);
  const auto layouts = KvLayout::infer_layout(attention.keys.cache, attention.values.cache, layout,
                                              head_count, attention.head_dim, attention.value_dim);
  attention.keys.layout = layouts.key;
  attention.values.layout = layouts.value;
  set_inferred_parameter("v_head_size", paged.parameters.v_head_size, attention.value_dim, "value_cache");
  if (attention.value_dim != attention.head_dim) paged.add_form("v_head_size");
}

void set_latent_cache(PagedAttention& paged, const Tensor& cache) {
  Attention& attention = paged.attention;
  attention.value_dim = paged.parameters.v_head_size;
  require(attention.value_dim > 0 && attention.value_dim <= attention.head_dim,
          "v_head_size is {}; with a latent cache it must be from 1 to the head size, {}",
          attention.value_dim, attention.head_dim);
  const bool has_head_axis = cache.get_rank() != 3;
  attention.keys.cache =
      has_head_axis ? cache
                    : cache.view_with_shape({cache.get_dim(0), cache.get_dim(1), 1, cache.get_dim(2)});
  attention.keys.layout = CacheLayout::infer_layout(
      "key_cache", attention.keys.cache,
      get_page_order(has_head_axis ? paged.parameters.layout : "flash", CacheRole::key),
      attention.kv_head_count, attention.head_dim);
  attention.values = attention.keys;
}

void read_caches(PagedAttention& paged, const Target& target) {
  Attention& attention = paged.attention;
  const auto [keys, values] = InputReader(paged).read_kv_caches(
      {"key_cache", attention.is_latent ? "" : "value_cache"}, attention.activation, attention.kv_head_count,
      attention.head_dim, target);
  for (const auto& [key, declared, cache] :
       {std::tuple{"k_cache_dtype", paged.parameters.k_cache_dtype, keys},
        {"v_cache_dtype", paged.parameters.v_cache_dtype, values ? values : keys}}) {
    const std::string type(get_name(cache.get_dtype()));
    require(declared.empty() || declared == type || declared == "float8" + type,
            "{} is {}, but {} has type {}", key, declared, key[0] == 'k' ? "key_cache" : "value_cache", type);
  }
  if (attention.is_latent) return set_latent_cache(paged, keys);
  if (keys.get_rank() < 4) paged.add_form("flat_cache");
  set_caches(paged, keys, values, paged.parameters.layout);
}

// As (tokens, Hkv, channels).
Tensor read_kv_rows(const PagedAttention& paged, const InputReader& reader, const std::string& name) {
  const Attention& attention = paged.attention;
  const std::string& axes = paged.parameters.axes;
  const Tensor input = reader.read_input(name, {attention.query.tensor.get_dtype()});
  require_axes_rank(name, input, axes);
  if (!axes.empty()) {
    Shape pattern(4, kAnySize);
    pattern[axes.find('b')] = get_axis_size(paged.get_inputs().at("query").get_shape(), axes, 'b');
    require_shape(name, input, pattern);
  }
  Tensor rows = gather_token_rows(input, axes);
  if (rows.get_rank() == 2 && rows.get_dim(1) % attention.kv_head_count == 0)
    return rows.view_with_shape(
        {rows.get_dim(0), attention.kv_head_count, rows.get_dim(1) / attention.kv_head_count});
  require_shape(name, rows, {kAnySize, attention.kv_head_count, kAnySize});
  return rows;
}

void read_unpaged_rows(PagedAttention& paged, const InputReader& reader) {
  paged.add_form("unpaged");
  for (const char* name : {"value_cache", "block_table", "past_seqlens", "kv_indptr", "sparse_indices"})
    require(!reader.has_input(name), "input key_cache is missing, and {} needs it", name);
  const Tensor keys = read_kv_rows(paged, reader, "key");
  const Tensor values = read_kv_rows(paged, reader, "value");
  require(
      keys.size() > 0 && keys.get_dim(2) == paged.attention.head_dim && values.get_dim(0) == keys.get_dim(0),
      "key has {} tokens of head size {}, and value {} tokens; they must have equally many, and key the "
      "query's head size, {}",
      keys.get_dim(0), keys.get_dim(2), values.get_dim(0), paged.attention.head_dim);
  set_caches(paged, keys, values, "flash");
}

void read_new_rows(PagedAttention& paged, const InputReader& reader) {
  Attention& attention = paged.attention;
  const int64_t head_count = attention.kv_head_count;
  if (is_packed_query(paged)) {
    require(attention.value_dim == attention.head_dim && !attention.is_latent,
            "a packed query needs separate caches of one head size; give query as (tokens, heads, D)");
    const HeadRows& query = attention.query;
    attention.keys.new_rows = attention.values.new_rows = query;
    attention.keys.new_rows.first_column = query.width - 2 * head_count * attention.head_dim;
    attention.values.new_rows.first_column = query.width - head_count * attention.head_dim;
  }
  for (const auto& [name, kv_cache] : {std::pair{"key", &attention.keys}, {"value", &attention.values}}) {
    if (!reader.has_input(name)) continue;
    const Tensor rows = read_kv_rows(paged, reader, name);
    const int64_t head_dim = kv_cache->layout.head_dim;
    require(rows.get_shape() == Shape{attention.token_count, head_count, head_dim},
            "{} has shape {}; it must hold {} tokens of {} heads of {}", name,
            format_shape(paged.get_inputs().at(name).get_shape()), attention.token_count, head_count,
            head_dim);
    kv_cache->new_rows = {rows, 0, head_count * head_dim, head_dim};
  }
  if (attention.is_latent) attention.values.new_rows = attention.keys.new_rows;
  require(!attention.appends_rows() || !is_fp8(attention.query.tensor.get_dtype()),
          "an FP8 query must have rank 3 and come without key and value");
}

}  // namespace

void set_inferred_parameter(std::string_view name, int64_t& parameter, int64_t value,
                            std::string_view source) {
  require(parameter == 0 || parameter == value, "{} is {}, but {} gives {}", name, parameter, source, value);
  parameter = value;
}

void read_operands(PagedAttention& paged, const Call& call, const Target& target) {
  const InputReader reader(paged);
  AttentionParameters& parameters = paged.parameters;
  if (!call.params.contains("kv_cache_layout") && parameters.v_head_size > 0 &&
      reader.has_input("key_cache") && !reader.has_input("value_cache"))
    parameters.kv_cache_layout = "latent";
  paged.attention.is_latent = parameters.kv_cache_layout == "latent";
  if (paged.attention.is_latent) {
    paged.add_form("latent_cache");
    reader.require_absent({"value", "value_cache"}, "kv_cache_layout is latent");
  } else {
    require(reader.has_input("key") == reader.has_input("value"), "key and value must be given together");
  }

  read_query(paged, reader);
  if (reader.has_input("value") && !reader.has_input("key_cache")) {
    read_unpaged_rows(paged, reader);
  } else {
    read_caches(paged, target);
    read_new_rows(paged, reader);
  }
  paged.attention.block_size = paged.attention.keys.layout.block_size;
}

}  // namespace lanecheck
