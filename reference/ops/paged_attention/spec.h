#pragma once

#include "reference/ops/operator_functions.h"
#include "reference/ops/paged_attention/attention.h"

namespace lanecheck {

// Appends new keys and values to a paged cache and attends over it. See docs/paged_attention.md.
const Operator& get_paged_attention_operator();

// Validation infers the head counts, scale, both quant types and both spellings of the window. A plugin
// cannot read the host tensor `attention_metadata`, so it is copied to metadata_entries (0, 2 or 3),
// max_new_tokens, max_length and least_max_length (each 0 if unknown).
struct AttentionParameters {
  int64_t num_heads;
  int64_t kv_num_heads;
  double scale;
  double softcap;
  int64_t local_window_size;
  int64_t window_left;
  bool is_causal;
  bool do_rotary;
  bool rotary_interleaved;
  int64_t rotary_offset;
  double qk_norm_epsilon;
  std::string k_quant_type;
  std::string v_quant_type;
  std::string k_cache_dtype;
  std::string v_cache_dtype;
  std::string kv_cache_layout;
  int64_t v_head_size;
  std::string layout;
  std::string axes;
  int64_t sm_count;
  std::optional<DType> output_dtype;
  std::string lse_base;
  std::optional<DType> p_dtype;
  std::optional<DType> q_dtype;
  std::string qk_rounding;
  std::string bf16_rounding;
  int64_t metadata_entries;
  int64_t max_new_tokens;
  int64_t max_length;
  int64_t min_max_length;
};

struct PagedAttention final : ValidatedCall {
  using ValidatedCall::ValidatedCall;

  AttentionParameters parameters{};
  Attention attention;
};

PagedAttention validate_paged_attention(const Call& call, const Target& target);
RecipeSupport check_attention_recipe_support(const PagedAttention& paged, const Recipe& recipe);
Tensors run_attention_model(const PagedAttention& paged, const Recipe& recipe);
std::optional<Tensors> run_attention_model_until_difference(const PagedAttention& paged, const Recipe& recipe,
                                                            const Tensors& observed);
Assessment run_attention_oracle(const PagedAttention& paged, const Tensors& observed);
Bounds compute_attention_containment_bounds(const PagedAttention& paged, const Tensors& observed);

}  // namespace lanecheck
