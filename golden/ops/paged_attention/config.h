#pragma once

#include "golden/inputs/cache_pool.h"

namespace lanecheck::attention_cases {

// generator.cpp describes each setting.
struct AttentionConfig : KvCacheConfig {
  int64_t q_heads;
  int64_t batch_size;
  int64_t context;
  std::string lengths;
  int64_t tokens;
  std::string steps;
  DType dtype;
  DType query_dtype;
  std::string q_quant;
  double q_scale;
  std::string k_quant;
  std::string v_quant;
  double k_scale;
  double v_scale;
  bool page_0;
  int64_t spare_pages;
  std::string unmapped;
  std::string form;
  std::string paging;
  std::string slots;
  int64_t window;
  bool causal;
  bool sinks;
  DType sink_dtype;
  std::string lse_base;
  double scale;
  double softcap;
  bool qk_norm;
  double eps;
  int64_t rotary_dim;
  int64_t rotary_offset;
  std::string pairing;
  std::string data;
  bool poison;
  int64_t metadata;
  std::string policy;
  std::string disable;
  int64_t shared_memory_limit;
  int64_t splits;
  std::string expect;
  std::string required_target;

  // forms.cpp describes these.
  int64_t v_head_dim;
  bool latent;
  int64_t top_k;
  std::string axes;
  bool alibi;
  std::string bias;
  std::string mask;
};

}  // namespace lanecheck::attention_cases
