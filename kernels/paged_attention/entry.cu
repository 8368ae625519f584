#include <algorithm>

#include "kernels/paged_attention/dispatch.h"

namespace lanecheck::kernels {
namespace {

using attention::Params;
using attention::Prologue;
using attention::ScaleTable;

// Positions are counted in int, with room to round them up.
constexpr int64_t kMaxPositions = 1 << 30;

lc_tensor require_aligned(const lc_tensor& tensor) {
  require_supported(get_aligned_width(tensor) == 8,
                    std::string(tensor.name) + " must have rows aligned to 8 elements");
  return tensor;
}

// Of a tensor of rank 2 or 3.
Heads make_heads(const lc_tensor& tensor, int first_head, int head_dim) {
  return {static_cast<uint16_t*>(require_aligned(tensor).data) + first_head * head_dim, tensor.strides[0],
          tensor.rank == 3 ? tensor.strides[1] : head_dim};
}

template <class T>
const T* get_contiguous_data(const lc_tensor* tensor) {
  if (tensor == nullptr) return nullptr;
  require_supported(tensor->strides[tensor->rank - 1] == 1,
                    std::string(tensor->name) + " must be contiguous");
  return static_cast<const T*>(tensor->data);
}

const int32_t* get_int32_data(const lc_tensor* tensor) {
  if (tensor != nullptr)
    require_supported(tensor->dtype == LC_INT32, std::string(tensor->name) + " must be int32");
  return get_contiguous_data<int32_t>(tensor);
}

ScaleTable make_scales(const Arguments& call, const std::string& prefix, int head_dim) {
  const std::string type = call.get_string(prefix + "_quant_type");
  if (type == "none") return {};
  const lc_tensor& scales = call.get_input(prefix + "_scale");
  if (type == "per_tensor") return {static_cast<const float*>(scales.data)};
  require_supported(type == "per_channel", "scales must be per tensor or per channel");
  return {get_contiguous_data<float>(&scales),
          scales.shape[0] > 1 && scales.rank > 1 ? static_cast<int>(scales.strides[0]) : head_dim, 1};
}

attention::Paging make_paging(const Arguments& call, const Divisor& block_size) {
  const lc_tensor& table = call.get_input("block_table");
  const lc_tensor* final_lengths = call.find_input("seq_lens");
  const int window = call.get_integer("local_window_size");
  require_supported(table.shape[1] * block_size.get_value() <= kMaxPositions,
                    "a row of block_table must map at most 2^30 tokens");
  return {
      .first_tokens = get_int32_data(call.find_input("cumulative_sequence_length")),
      .lengths = get_int32_data(final_lengths != nullptr ? final_lengths : &call.get_input("past_seqlens")),
      .table = get_int32_data(&table),
      .table_stride = table.strides[0],

      .block_size = block_size,
      .batch = static_cast<int>(table.shape[0]),
      .window = window > 0 ? window : INT32_MAX,
      .lengths_count_new_tokens = final_lengths != nullptr,
      .causal = call.get_integer("is_causal") != 0};
}

Params make_params(const Arguments& call) {
  const lc_tensor& query = call.get_input("query");
  const lc_tensor* sinks = call.find_input("head_sink");
  const std::string layout = call.get_string("layout");
  const int head_dim = call.get_integer("v_head_size");
  const int kv_heads = call.get_integer("kv_num_heads");
  require_supported(query.dtype == LC_F16 || query.dtype == LC_BF16, "the query must be f16 or bf16");
  require_supported(head_dim <= attention::kMaxHeadDim, "the head size must be at most 256");
  require_supported(layout == "flash" || layout == "hnd", "the layout must be flash or hnd");
  require_supported(call.find_output("lse") == nullptr, "these kernels have no output lse");
  require_supported(
      query.shape[0] * 3 * call.get_integer("num_heads") * attention::kMaxHeadDim / 8 <= kMaxPositions,
      "the step has too many tokens");

  const PagedCache keys =
      PagedCache::from_tensor(require_aligned(call.get_input("key_cache")), layout, false, call.get_device());
  const attention::Paging paging = make_paging(call, keys.block_size);
  return {.query = make_heads(query, 0, head_dim),
          .output = make_heads(call.get_output("output"), 0, head_dim),
          .keys = keys,
          .values = PagedCache::from_tensor(require_aligned(call.get_input("value_cache")), layout, true,
                                            call.get_device()),
          .key_scales = make_scales(call, "k", head_dim),
          .value_scales = make_scales(call, "v", head_dim),
          .paging = paging,
          .sinks = get_contiguous_data<void>(sinks),
          .f32_sinks = sinks != nullptr && sinks->dtype == LC_F32,
          .dtype = query.dtype,
          .token_count = static_cast<int>(query.shape[0]),
          .kv_heads = kv_heads,
          .group = call.get_integer("num_heads") / kv_heads,
          .head_dim = head_dim,
          .capacity = static_cast<int>(call.get_input("block_table").shape[1] * keys.block_size.get_value()),
          .pages = static_cast<int>(call.get_input("key_cache").shape[0]),
          .scale = static_cast<float>(call.get_number("scale")),
          .softcap = std::max(static_cast<float>(call.get_number("softcap")), 0.0F)};
}

Prologue make_prologue(const Arguments& call, const Params& p) {
  Prologue steps;
  const lc_tensor& query = call.get_input("query");
  if (const lc_tensor* key = call.find_input("key")) {
    steps.key = make_heads(*key, 0, p.head_dim);
    steps.value = make_heads(call.get_input("value"), 0, p.head_dim);
  } else if (query.rank == 2) {
    steps.key = make_heads(query, p.count_q_heads(), p.head_dim);
    steps.value = make_heads(query, p.count_q_heads() + p.kv_heads, p.head_dim);
  }
  steps.slots = get_int32_data(call.find_input("slot_mapping"));
  steps.slot_count = static_cast<int>(p.pages * p.keys.block_size.get_value());
  if (const lc_tensor* gain = call.find_input("q_norm_weight")) {
    steps.q_gain = static_cast<const uint16_t*>(require_aligned(*gain).data);
    steps.k_gain = static_cast<const uint16_t*>(require_aligned(call.get_input("k_norm_weight")).data);
    steps.epsilon = static_cast<float>(call.get_number("qk_norm_epsilon"));
  }
  if (call.get_integer("do_rotary") != 0) {
    const lc_tensor cos = require_aligned(call.get_input("cos_cache"));
    const lc_tensor sin = require_aligned(call.get_input("sin_cache"));
    steps.angles = {cos.data, sin.data, static_cast<int32_t>(cos.strides[0]),
                    static_cast<int32_t>(sin.strides[0])};
    steps.pair_count = static_cast<int>(cos.shape[1]);
    steps.rotary_offset = call.get_integer("rotary_offset");
    steps.interleaved = call.get_integer("rotary_interleaved") != 0;
  }
  return steps;
}

attention::Resources make_resources(const Arguments& call) {
  const auto limit = static_cast<int64_t>(call.get_number_or("shared_memory_limit", 0));
  const int64_t available = call.get_device().shared_memory_bytes;
  return {call.get_device().multiprocessors, limit > 0 ? std::min(limit, available) : available,
          static_cast<int>(call.get_number_or("splits", 0))};
}

int64_t pad_to_alignment(int64_t bytes) { return (bytes + 255) / 256 * 256; }

}  // namespace

Plan plan_paged_attention(const Arguments& call) {
  const Params params = make_params(call);
  require_supported(params.token_count > 0, "the step has no token, so there is nothing to launch");
  const Prologue steps = make_prologue(call, params);
  const attention::Resources resources = make_resources(call);
  const attention::Choice choice = attention::choose_kernel(call, params, resources);
  const attention::Launcher* launcher = choice.launcher;

  // The matrix unit takes Q in 16 bits, so the prologue must put per-channel scales into it.
  const bool folds_scales =
      params.key_scales.channel_stride != 0 && launcher != &attention::get_portable_launcher();
  const bool changes_query = folds_scales || steps.q_gain != nullptr || steps.pair_count > 0;
  const int64_t query_width = params.count_q_heads() * params.head_dim;
  const int64_t scales_offset = changes_query ? pad_to_alignment(params.token_count * query_width * 2) : 0;
  const int64_t kernel_offset =
      scales_offset + (folds_scales ? pad_to_alignment(params.kv_heads * sizeof(float)) : 0);

  const auto launch = [=, workspace = static_cast<char*>(call.get_workspace()), stream = call.get_stream()] {
    Prologue bound_steps = steps;
    Params prepared = params;
    if (changes_query)
      prepared.query =
          bound_steps.query_out = {reinterpret_cast<uint16_t*>(workspace), query_width, params.head_dim};
    if (folds_scales) {
      bound_steps.max_key_scales = reinterpret_cast<float*>(workspace + scales_offset);
      prepared.key_scales = {bound_steps.max_key_scales, 1, 0};
    }
    attention::launch_prologue(params, bound_steps, stream);
    return launcher->launch(prepared, resources, workspace + kernel_offset, stream);
  };
  return {launch, choice.reason, kernel_offset + launcher->get_workspace_bytes(params, resources),
          launcher->recipe};
}

}  // namespace lanecheck::kernels
