#pragma once

#include "reference/ops/common/kv_write.h"
#include "reference/ops/common/rotary_inputs.h"
#include "reference/ops/operator_functions.h"

namespace lanecheck {

// Normalises and rotates the heads of a packed projection, and writes the KV and index caches. See
// docs/qk_norm_cache.md.
const Operator& get_qk_norm_cache_operator();

struct QkNormCacheParameters : RotaryParameters, QuantizationParameters {
  int64_t q_heads;
  int64_t kv_heads;
  int64_t index_heads;
  double eps;
  int64_t weight_offset;
  std::string layout;
  std::string kv_scaling;
  bool in_place;
  std::string bf16_rounding;
};

struct QkNormCache final : ValidatedCall, KvWrite {
  using ValidatedCall::ValidatedCall;

  // Adjacent heads of qkv that have the same computation, and their destination.
  struct Part {
    int64_t first_head;
    int64_t head_count;
    Tensor weight;                        // absent for V, which is neither normalised nor rotated
    std::string output{};                 // empty if the part is not written
    int64_t column = 0;                   // in the output's rows
    std::vector<int64_t> row_of_token{};  // as in SlotWrites; empty if every token has a row
    std::string scales{};                 // the output of computed scales, if there is one

    int64_t get_row(int64_t token) const { return row_of_token.empty() ? token : row_of_token[token]; }
  };

  QkNormCacheParameters parameters{};
  Tensor qkv;
  int64_t token_count = 0;
  int64_t head_dim = 0;
  std::vector<Part> parts;
  Rotary rotary;  // has no pairs if the call does not rotate
  std::vector<int64_t> positions;
};

Tensors run_qk_norm_cache_model(const QkNormCache& norm, const Recipe& recipe);
Assessment run_qk_norm_cache_oracle(const QkNormCache& norm, const Tensors& observed);

}  // namespace lanecheck
