#pragma once

#include "kernels/common/heads.h"
#include "kernels/common/paged_cache.h"
#include "kernels/common/rotary.h"
#include "kernels/paged_attention/paging.h"

namespace lanecheck::kernels::attention {

constexpr int kMaxHeadDim = 256;

// A factor for each KV head and channel. A stride is zero where the factor does not vary.
struct ScaleTable {
  const float* data = nullptr;  // null for all ones
  int head_stride = 0;
  int channel_stride = 0;

  __device__ __forceinline__ float get(int kv_head, int channel) const {
    return data != nullptr ? data[kv_head * head_stride + channel * channel_stride] : 1.0F;
  }

  __device__ __forceinline__ void prefetch(int kv_head, int channel) const {
    if (data != nullptr) device::prefetch_to_l2(data + kv_head * head_stride + channel * channel_stride);
  }
};

// The parameters of an attention kernel. The caches already hold the new tokens.
struct Params {
  Heads query;  // (tokens, q_heads, D), normalised and rotated
  Heads output;
  PagedCache keys;
  PagedCache values;
  ScaleTable key_scales;
  ScaleTable value_scales;
  Paging paging;
  const void* sinks;  // (q_heads), of the activation type or f32; may be null
  bool f32_sinks;
  lc_dtype dtype;
  int token_count;
  int kv_heads;
  int group;  // query heads per KV head
  int head_dim;
  int capacity;  // positions that a row of the table maps
  int pages;     // in each cache
  float scale;
  float softcap;  // 0 for none

  __host__ __device__ int count_q_heads() const { return kv_heads * group; }
};

// The additional parameters of the prologue. It skips Q, or K and V, if they have no destination.
struct Prologue {
  Heads query_out;
  Heads key;
  Heads value;
  const int32_t* slots = nullptr;  // (tokens); null to write through the table
  int slot_count = 0;
  const uint16_t* q_gain = nullptr;  // (D); null without QK-norm
  const uint16_t* k_gain = nullptr;
  float epsilon = 0;
  AngleTables angles;  // (positions, pairs)
  int pair_count = 0;
  int rotary_offset = 0;
  bool interleaved = false;
  // (kv_heads). If not null, per-channel K scales are divided by their head's maximum, stored here, and
  // folded into Q.
  float* max_key_scales = nullptr;
};

}  // namespace lanecheck::kernels::attention
