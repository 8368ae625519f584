#pragma once

#include "kernels/common/heads.h"
#include "kernels/common/indices.h"
#include "kernels/common/paged_cache.h"
#include "kernels/common/rotary.h"

namespace lanecheck::kernels::rope {

// The tensors of one of Q, K and V. V has no `out`; Q has no cache.
struct Part {
  uint32_t head_count = 0;
  Heads in;
  Heads out;
  PagedCache cache;
  const float* scale = nullptr;  // one element; FP8 only
};

enum PartIndex { kQ, kK, kV, kPartCount };

struct Params {
  Part part[kPartCount];
  AngleTables tables;  // (positions, R/2), or (positions, R)
  Indices positions;   // (tokens)
  Indices slots;       // (tokens); without caches, any vector that can be read
  uint32_t token_count;
  uint32_t head_dim;
  uint32_t pair_count;  // R/2
  bool interleaved;
  bool table_per_channel;
  bool each_op;
};

// Each launches with `width` channels in a vector, and returns its kernel's name.
const char* launch_pair_per_lane(const Params& params, lc_dtype dtype, int width, int multiprocessor_count,
                                 void* stream);
const char* launch_wave_per_head(const Params& params, lc_dtype dtype, int width, int wave_size,
                                 void* stream);

}  // namespace lanecheck::kernels::rope
