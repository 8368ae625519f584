// QK-RMSNorm and RoPE in place. It is right on every NVIDIA GPU, and wrong once ported to a GPU with waves of
// 64:
//
//   lanecheck verify qk_norm_cache caches=false index_heads=0 --plugin libqk_norm_emu.so --target sm90
//   lanecheck verify qk_norm_cache caches=false index_heads=0 --plugin libqk_norm_emu.so --target gfx942
#include <cuda_bf16.h>
#include <lanecheck/plugin_helpers.h>

constexpr int kHeadDim = 128;

// A block takes a token, and each 32 threads take a head.
__global__ void qk_norm(__nv_bfloat16* qkv, int64_t qkv_stride, const __nv_bfloat16* q_weight,
                        const __nv_bfloat16* k_weight, const __nv_bfloat16* cos_sin, int64_t cos_sin_stride,
                        const int64_t* positions, int q_heads, int pairs, float eps) {
  const int head = threadIdx.y;
  const int first = 4 * threadIdx.x;
  __nv_bfloat16* row = qkv + blockIdx.x * qkv_stride + head * kHeadDim;
  const __nv_bfloat16* weight = head < q_heads ? q_weight : k_weight;
  const __nv_bfloat16* angles = cos_sin + positions[blockIdx.x] * cos_sin_stride;

  float x[4];
  float squares = 0;
  for (int i = 0; i < 4; ++i) {
    x[i] = __bfloat162float(row[first + i]);
    squares = fmaf(x[i], x[i], squares);
  }
  // The fault: a head has 32 lanes whatever warpSize is. A wave of 64 adds two heads together.
  for (int distance = warpSize / 2; distance > 0; distance /= 2)
    squares += __shfl_xor_sync(__activemask(), squares, distance);
  const float factor = rsqrtf(squares / kHeadDim + eps);

  for (int i = 0; i < 4; ++i) {
    const int channel = first + i;
    float y = x[i] * factor * (1 + __bfloat162float(weight[channel]));
    const float partner = __shfl_sync(__activemask(), y, (channel + pairs) % (2 * pairs) / 4, 32);
    if (channel < 2 * pairs) {
      const float cos = __bfloat162float(angles[channel % pairs]);
      const float sin = __bfloat162float(angles[channel % pairs + pairs]);
      y = fmaf(y, cos, (channel < pairs ? -partner : partner) * sin);
    }
    row[channel] = __float2bfloat16(y);
  }
}

// The rest is the plugin interface.

static int get_integer(const lc_call* call, const char* name) { return lc_parameter(call, name)->number; }

static lc_status plan(const lc_call* call, lc_answer* answer) {
  if (strcmp(call->op, "qk_norm_cache") != 0 || lc_input(call, "key_cache") != nullptr)
    return lc_unsupported(answer, "only qk_norm_cache without caches");
  if (lc_input(call, "qkv")->dtype != LC_BF16 || lc_input(call, "positions")->dtype != LC_INT64)
    return lc_unsupported(answer, "only bf16 with int64 positions");
  if (get_integer(call, "index_heads") != 0 || get_integer(call, "weight_offset") != 1 ||
      get_integer(call, "q_heads") + get_integer(call, "kv_heads") > 32)
    return lc_unsupported(answer, "only up to 32 heads of Q and K, with a gain of 1 + weight");
  return LC_OK;
}

static lc_status launch(const lc_call* call, lc_answer* /*answer*/) {
  const auto get_bf16_data = [&](const char* name) {
    return static_cast<__nv_bfloat16*>(lc_input(call, name)->data);
  };
  const lc_tensor* qkv = lc_input(call, "qkv");
  const lc_tensor* cos_sin = lc_input(call, "cos_sin");
  const dim3 block(32, get_integer(call, "q_heads") + get_integer(call, "kv_heads"));
  qk_norm<<<qkv->shape[0], block, 0, static_cast<cudaStream_t>(call->stream)>>>(
      get_bf16_data("qkv"), qkv->strides[0], get_bf16_data("q_weight"), get_bf16_data("k_weight"),
      get_bf16_data("cos_sin"), cos_sin->strides[0],
      static_cast<const int64_t*>(lc_input(call, "positions")->data), get_integer(call, "q_heads"),
      cos_sin->shape[1] / 2, lc_parameter(call, "eps")->number);
  return LC_OK;
}

LC_DEFINE_PLUGIN(plan, launch)
