// QK-RMSNorm, RoPE and an FP8 KV cache with a scale per token and head: 32 threads take a head of 128
// channels.
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <lanecheck/plugin_helpers.h>

constexpr int kHeadDim = 128;
constexpr unsigned kAllLanes = 0xffffffff;

struct Cache {
  __nv_fp8_e4m3* codes;  // (page, row, head, channel)
  int64_t stride[3];
  float* scales;  // (head, slot)
  int64_t scale_stride;
};

struct NormArguments {
  const __nv_bfloat16* qkv;
  __nv_bfloat16* q_out;
  const __nv_bfloat16* cos_sin;
  int64_t qkv_stride, q_out_stride, cos_sin_stride;
  const __nv_bfloat16* q_weight;
  const __nv_bfloat16* k_weight;
  const int64_t* positions;
  const int64_t* slots;
  Cache keys, values;
  int q_heads, kv_heads, pairs, page_size;
  float eps;
};

__device__ void normalize_head(float (&x)[4], const __nv_bfloat16* weight, float eps) {
  float squares = 0;
  for (const float value : x) squares = fmaf(value, value, squares);
  for (int distance = 16; distance > 0; distance /= 2)
    squares += __shfl_xor_sync(kAllLanes, squares, distance);
  const float factor = rsqrtf(squares / kHeadDim + eps);
  for (int i = 0; i < 4; ++i) x[i] = x[i] * factor * (1 + __bfloat162float(weight[4 * threadIdx.x + i]));
}

__device__ void rotate_head(float (&x)[4], const __nv_bfloat16* cos_sin, int pairs) {
  __shared__ float head[kHeadDim];
  for (int i = 0; i < 4; ++i) head[4 * threadIdx.x + i] = x[i];
  __syncthreads();
  for (int i = 0; i < 4; ++i) {
    const int channel = 4 * threadIdx.x + i;
    if (channel >= 2 * pairs) return;
    const float partner = channel < pairs ? -head[channel + pairs] : head[channel - pairs];
    const float cos = __bfloat162float(cos_sin[channel % pairs]);
    const float sin = __bfloat162float(cos_sin[channel % pairs + pairs]);
    x[i] = fmaf(x[i], cos, partner * sin);
  }
}

__device__ void append_row(const float (&x)[4], const Cache& cache, int64_t slot, int page_size, int head) {
  float maximum = 0;
  for (const float value : x) maximum = fmaxf(maximum, fabsf(value));
  for (int distance = 16; distance > 0; distance /= 2)
    maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, distance));
  const float scale = maximum == 0 ? 1 : maximum / 448;
  if (threadIdx.x == 0) cache.scales[head * cache.scale_stride + slot] = scale;

  __nv_fp8_e4m3* row = cache.codes + slot / page_size * cache.stride[0] + slot % page_size * cache.stride[1] +
                       head * cache.stride[2];
  for (int i = 0; i < 4; ++i)
    row[4 * threadIdx.x + i] = __nv_fp8_e4m3(__bfloat162float(__float2bfloat16(x[i])) / scale);
}

__global__ void __launch_bounds__(32) norm_and_cache(NormArguments arguments) {
  const int64_t token = blockIdx.x;
  const int head = blockIdx.y;
  const int channel = head * kHeadDim + 4 * threadIdx.x;
  const bool is_query = head < arguments.q_heads;
  const bool is_value = head >= arguments.q_heads + arguments.kv_heads;

  float x[4];
  for (int i = 0; i < 4; ++i)
    x[i] = __bfloat162float(arguments.qkv[token * arguments.qkv_stride + channel + i]);
  if (!is_value) {
    normalize_head(x, is_query ? arguments.q_weight : arguments.k_weight, arguments.eps);
    rotate_head(x, arguments.cos_sin + arguments.positions[token] * arguments.cos_sin_stride,
                arguments.pairs);
  }
  if (is_query) {
    for (int i = 0; i < 4; ++i)
      arguments.q_out[token * arguments.q_out_stride + channel + i] = __float2bfloat16(x[i]);
  } else if (arguments.slots[token] >= 0) {
    append_row(x, is_value ? arguments.values : arguments.keys, arguments.slots[token], arguments.page_size,
               (head - arguments.q_heads) % arguments.kv_heads);
  }
}

// The rest is the plugin interface.

static lc_status plan(const lc_call* call, lc_answer* answer) {
  if (strcmp(call->op, "qk_norm_cache") != 0) return lc_unsupported(answer, "only qk_norm_cache");
  if (lc_input(call, "qkv")->dtype != LC_BF16 || lc_input(call, "positions")->dtype != LC_INT64)
    return lc_unsupported(answer, "only bf16 with int64 indices");
  if (lc_output(call, "q_out") == nullptr || lc_parameter(call, "index_heads")->number != 0 ||
      lc_parameter(call, "weight_offset")->number != 1)
    return lc_unsupported(answer, "only out of place, with no index heads and a gain of 1 + weight");
  if (lc_input(call, "k_scale") == nullptr || lc_input(call, "key_cache")->dtype != LC_E4M3FN ||
      !lc_parameter_is(call, "layout", "flash"))
    return lc_unsupported(answer, "only e4m3fn caches in the flash layout, with a scale per token");
  if (lc_input(call, "q_weight")->shape[0] != kHeadDim || !lc_parameter_is(call, "pairing", "neox") ||
      lc_input(call, "cos_sin")->dtype != LC_BF16)
    return lc_unsupported(answer, "only a head size of 128, NeoX pairs and a bf16 table");
  LC_SET(answer->recipe, "aiter");
  return LC_OK;
}

static Cache make_cache(const lc_tensor* codes, const lc_tensor* scales) {
  return {static_cast<__nv_fp8_e4m3*>(codes->data),
          {codes->strides[0], codes->strides[1], codes->strides[2]},
          static_cast<float*>(scales->data),
          scales->strides[0]};
}

static lc_status launch(const lc_call* call, lc_answer* answer) {
  const auto get_bf16_data = [](const lc_tensor* tensor) {
    return static_cast<__nv_bfloat16*>(tensor->data);
  };
  const lc_tensor* qkv = lc_input(call, "qkv");
  const lc_tensor* q_out = lc_output(call, "q_out");
  const lc_tensor* cos_sin = lc_input(call, "cos_sin");
  NormArguments arguments;
  arguments.qkv = get_bf16_data(qkv);
  arguments.q_out = get_bf16_data(q_out);
  arguments.cos_sin = get_bf16_data(cos_sin);
  arguments.qkv_stride = qkv->strides[0];
  arguments.q_out_stride = q_out->strides[0];
  arguments.cos_sin_stride = cos_sin->strides[0];
  arguments.q_weight = get_bf16_data(lc_input(call, "q_weight"));
  arguments.k_weight = get_bf16_data(lc_input(call, "k_weight"));
  arguments.positions = static_cast<const int64_t*>(lc_input(call, "positions")->data);
  arguments.slots = static_cast<const int64_t*>(lc_input(call, "slot_mapping")->data);
  arguments.keys = make_cache(lc_output(call, "key_cache"), lc_output(call, "k_scale"));
  arguments.values = make_cache(lc_output(call, "value_cache"), lc_output(call, "v_scale"));
  arguments.q_heads = lc_parameter(call, "q_heads")->number;
  arguments.kv_heads = lc_parameter(call, "kv_heads")->number;
  arguments.pairs = cos_sin->shape[1] / 2;
  arguments.page_size = lc_input(call, "key_cache")->shape[1];
  arguments.eps = lc_parameter(call, "eps")->number;

  const dim3 grid(qkv->shape[0], arguments.q_heads + 2 * arguments.kv_heads);
  norm_and_cache<<<grid, 32, 0, static_cast<cudaStream_t>(call->stream)>>>(arguments);
  LC_SET(answer->kernel, "norm_and_cache");
  return LC_OK;
}

LC_DEFINE_PLUGIN(plan, launch)
