#pragma once

#include "golden/inputs/cache_pool.h"

// Converts a generated call from the main form to the optional forms that the operators share. See
// docs/forms.md.
namespace lanecheck {

// scale_form, scale_group and scale_dtype.
ParameterTable<KvCacheConfig> make_scale_form_settings();

// Those, and angles, the M-RoPE settings, scale_rounding and min_scale.
ParameterTable<SlotWriteConfig> make_write_form_settings();

// `has_token_scales` says whether the case has a scale per token.
void validate_cache_forms(const KvCacheConfig& config, bool has_token_scales);
void validate_write_forms(const SlotWriteConfig& config, bool has_rotation);

// The main form of an FP4 case has an int8 cache, which replace_with_fp4_caches() replaces.
template <class Config>
Config get_main_form_config(Config config) {
  if (config.cache_dtype == DType::e2m1) config.cache_dtype = DType::int8;
  return config;
}

// With random codes, if the case has FP4 caches.
void replace_with_fp4_caches(const KvCacheConfig& config, uint64_t seed, Tensors& inputs);

// Whether scales per token have the axes of the cache, in place of AITER's.
bool has_cache_shaped_scales(const KvCacheConfig& config);

// Sets `prefix`_scale to random scales of that shape, and adds the global scale of E4M3 ones.
void add_cache_shaped_scales(const KvCacheConfig& config, uint64_t seed, const std::string& prefix,
                             int64_t block_count, int64_t head_dim, float mean, Tensors& inputs);

// From (tokens, heads, D).
Tensor convert_to_batch_axes(const Tensor& rows, int64_t batch_size, const std::string& axes);

// `token_shape` is (tokens), or (batch, tokens per sequence).
void apply_write_forms(const SlotWriteConfig& config, uint64_t seed, const Shape& token_shape, Call& call);

}  // namespace lanecheck
