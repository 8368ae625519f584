#pragma once

#include <optional>

#include "reference/ops/common/cache_layout.h"
#include "reference/ops/common/validation.h"

// Scales that vary with the slot of a cache. See docs/forms.md.
namespace lanecheck {

// The scale of group g of a head's channels is at get_slot_offset(slot) + head·head_stride + g.
struct ScaleLayout {
  int64_t block_size;
  int64_t block_stride;
  int64_t row_stride;  // 0 if a block has one scale per head
  int64_t head_stride;
  int64_t group_count = 1;  // per head

  int64_t get_slot_offset(int64_t slot) const {
    return slot / block_size * block_stride + slot % block_size * row_stride;
  }
};

inline constexpr std::string_view kTokenScaleShapes =
    "(Hkv, slots), (blocks, Hkv, S), (blocks, S, Hkv) or (slots, Hkv), the last three with or without an "
    "axis "
    "of groups";

// For scales per token. A shape that fits both orders of S and Hkv has that of the cache.
std::optional<ScaleLayout> find_token_scale_layout(const Shape& shape, const CacheLayout& cache);

// For the shape (blocks, Hkv).
std::optional<ScaleLayout> find_block_scale_layout(const Shape& shape, const CacheLayout& cache);

// Reads `prefix`_scale, which is f32, E4M3 or E8M0. uint8 means E8M0, or E4M3 beside a global scale.
Tensor read_scale_tensor(ValidatedCall& call, const std::string& prefix);

// Reads `prefix`_global_scale, which multiplies 8-bit scales. It is 1 if absent.
float read_global_scale(ValidatedCall& call, const std::string& prefix);

}  // namespace lanecheck
