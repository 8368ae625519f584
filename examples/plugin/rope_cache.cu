// RoPE and the KV-cache write: a block per token and head, a thread per pair of channels.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <lanecheck/plugin_helpers.h>

// A tensor of (row, head, channel) or (page, row, head, channel).
template <class T>
struct Rows {
  T* data;
  int64_t stride[3];
};

template <class T>
struct RopeArguments {
  Rows<T> q, k, v, q_out, k_out, key_cache, value_cache, cos, sin;
  const int64_t* positions;
  const int64_t* slots;
  int q_heads;
  int page_size;
  bool interleaved;
};

template <class T>
__device__ T* get_row(Rows<T> rows, int64_t i, int64_t j = 0, int64_t k = 0) {
  return rows.data + i * rows.stride[0] + j * rows.stride[1] + k * rows.stride[2];
}

template <class T>
__global__ void rope_and_cache(RopeArguments<T> arguments) {
  const int token = blockIdx.x;
  const bool is_key = blockIdx.y >= arguments.q_heads;
  const int head = is_key ? blockIdx.y - arguments.q_heads : blockIdx.y;
  const int pair = threadIdx.x;
  const int first = arguments.interleaved ? 2 * pair : pair;
  const int second = arguments.interleaved ? first + 1 : first + blockDim.x;

  const T* in = get_row(is_key ? arguments.k : arguments.q, token, head);
  const float x = in[first];
  const float y = in[second];
  const float cos = get_row(arguments.cos, arguments.positions[token])[pair];
  const float sin = get_row(arguments.sin, arguments.positions[token])[pair];
  const T rotated_x = fmaf(x, cos, -y * sin);
  const T rotated_y = fmaf(y, cos, x * sin);

  T* out = get_row(is_key ? arguments.k_out : arguments.q_out, token, head);
  out[first] = rotated_x;
  out[second] = rotated_y;

  const int64_t slot = arguments.slots[token];
  if (!is_key || slot < 0) return;
  T* key = get_row(arguments.key_cache, slot / arguments.page_size, slot % arguments.page_size, head);
  T* value = get_row(arguments.value_cache, slot / arguments.page_size, slot % arguments.page_size, head);
  key[first] = rotated_x;
  key[second] = rotated_y;
  value[first] = get_row(arguments.v, token, head)[first];
  value[second] = get_row(arguments.v, token, head)[second];
}

// The rest is the plugin interface.

template <class T>
static void launch_as(const lc_call* call) {
  const auto make_rows = [](const lc_tensor* t) {
    return Rows<T>{static_cast<T*>(t->data), {t->strides[0], t->strides[1], t->strides[2]}};
  };
  const auto get_input = [&](const char* name) { return make_rows(lc_input(call, name)); };
  const auto get_output = [&](const char* name) { return make_rows(lc_output(call, name)); };
  const int64_t* shape = lc_input(call, "q")->shape;
  const RopeArguments<T> arguments{get_input("q"),
                                   get_input("k"),
                                   get_input("v"),
                                   get_output("q_out"),
                                   get_output("k_out"),
                                   get_output("key_cache"),
                                   get_output("value_cache"),
                                   get_input("cos"),
                                   get_input("sin"),
                                   static_cast<const int64_t*>(lc_input(call, "positions")->data),
                                   static_cast<const int64_t*>(lc_input(call, "slot_mapping")->data),
                                   static_cast<int>(shape[1]),
                                   static_cast<int>(lc_input(call, "key_cache")->shape[1]),
                                   lc_parameter_is(call, "pairing", "interleaved") != 0};
  const dim3 grid(shape[0], shape[1] + lc_input(call, "k")->shape[1]);
  rope_and_cache<<<grid, shape[2] / 2, 0, static_cast<cudaStream_t>(call->stream)>>>(arguments);
}

static lc_status plan(const lc_call* call, lc_answer* answer) {
  if (strcmp(call->op, "rope_cache") != 0) return lc_unsupported(answer, "only rope_cache");
  const lc_tensor* q = lc_input(call, "q");
  const lc_tensor* cos = lc_input(call, "cos");
  const lc_tensor* cache = lc_input(call, "key_cache");
  if (q == nullptr || cos == nullptr || q->rank != 3 || q->dtype == LC_F32)
    return lc_unsupported(answer, "only a 16-bit q of rank 3, with the tables cos and sin");
  if (cache == nullptr || cache->dtype != q->dtype || cache->rank != 4 ||
      !lc_parameter_is(call, "layout", "flash"))
    return lc_unsupported(answer, "only 16-bit caches in the flash layout");
  if (lc_parameter(call, "rotary_dim")->number != q->shape[2] || cos->dtype != q->dtype ||
      2 * cos->shape[1] != q->shape[2])
    return lc_unsupported(answer, "only whole heads, with a 16-bit angle per pair");
  if (lc_input(call, "positions")->dtype != LC_INT64 || lc_input(call, "slot_mapping")->dtype != LC_INT64)
    return lc_unsupported(answer, "only int64 indices");
  if (lc_input(call, "slot_mapping")->shape[0] != q->shape[0] ||
      lc_parameter(call, "padding_slot")->number >= 0)
    return lc_unsupported(answer, "only a slot for every token, which is negative for padding");
  LC_SET(answer->recipe, "fp32");
  return LC_OK;
}

static lc_status launch(const lc_call* call, lc_answer* answer) {
  lc_input(call, "q")->dtype == LC_F16 ? launch_as<__half>(call) : launch_as<__nv_bfloat16>(call);
  LC_SET(answer->kernel, "rope_and_cache");
  return LC_OK;
}

LC_DEFINE_PLUGIN(plan, launch)
