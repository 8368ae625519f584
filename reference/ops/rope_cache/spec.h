#pragma once

#include "reference/ops/common/kv_write.h"
#include "reference/ops/common/rotary_inputs.h"
#include "reference/ops/operator_functions.h"

namespace lanecheck {

// Rotates Q and K by position and writes K and V into a paged cache. See docs/rope_cache.md.
const Operator& get_rope_cache_operator();

struct RopeCacheParameters : RotaryParameters, QuantizationParameters {
  std::string layout;
  std::string axes;
  int64_t head_dim;
  int64_t padding_slot;
  std::string padding_slot_mode;
  std::string bf16_rounding;
};

struct RopeCache final : ValidatedCall, KvWrite {
  using ValidatedCall::ValidatedCall;

  RopeCacheParameters parameters{};
  // (tokens, heads, D), or absent.
  Tensor q;
  Tensor k;
  Tensor v;
  DType activation = DType::bf16;
  int64_t token_count = 0;
  int64_t head_dim = 0;
  Rotary rotary;  // has no pairs if the call only writes the caches
  std::vector<int64_t> positions;
};

Tensors run_rope_cache_model(const RopeCache& rope, const Recipe& recipe);
Assessment run_rope_cache_oracle(const RopeCache& rope, const Tensors& observed);

}  // namespace lanecheck
