#pragma once

#include "kernels/common/indices.h"
#include "kernels/common/paged_cache.h"

namespace lanecheck::kernels::qk_norm {

constexpr int kHeadDim = 128;
constexpr int kPartCount = 5;  // Q, K, V, index Q, index K

// Per-token scales. In the flash layout a block's stride is that of its S slots.
struct Scales {
  uint32_t* data = nullptr;  // f32
  int64_t block_stride = 0;
  int64_t head_stride = 0;
  int64_t token_stride = 0;
};

// Adjacent heads of qkv with the same weight. They are stored in `out` or to `cache`.
struct Part {
  uint32_t first_head = 0;
  uint32_t head_count = 0;
  uint32_t first_chunk = 0;  // a chunk is the heads of one group of lanes
  uint32_t heads_per_chunk = 0;
  const uint16_t* weight = nullptr;  // (128); null for V
  uint16_t* out = nullptr;           // (tokens, heads·128)
  int64_t out_stride = 0;
  PagedCache cache;
  Indices slots;  // (tokens); without a cache, any vector that can be read
  Scales scales;
};

struct Params {
  const uint16_t* qkv;  // (tokens, all heads·128)
  int64_t qkv_stride;
  const uint16_t* cos_sin;  // (positions, R)
  int64_t table_stride;
  Indices positions;  // (tokens)
  Divisor chunks_per_token;
  uint32_t token_count;
  uint32_t pair_count;  // R/2
  float eps;
  bool offset_weights;
  bool approximate_rsqrt;
  Part part[kPartCount];
};

// `aligned`: every row starts on 16 bytes.
const char* launch_group_per_head(const Params& params, lc_dtype dtype, bool aligned, void* stream);

}  // namespace lanecheck::kernels::qk_norm
