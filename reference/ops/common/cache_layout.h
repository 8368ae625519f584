#pragma once

#include "reference/ops/operator.h"

namespace lanecheck {

// The order of one cache's axes. A layout is a pair of these, one for keys and one for values.
enum class PageOrder {
  token_major,    // (blocks, S, H, D)
  head_major,     // (blocks, H, S, D)
  channel_tiles,  // (blocks, H, D/x, S, x)
  channel_major,  // (blocks, H, D, S)
  token_tiles,    // (blocks, H, S/x, D, x)
};

enum class CacheRole { key, value };

// `layout` is flash, hnd, non_flash or shuffle.
PageOrder get_page_order(std::string_view layout, CacheRole role);

// The flat index of channel d of head h in a slot is get_slot_offset(slot) + get_channel_offset(h, d).
struct CacheLayout {
  PageOrder order;
  int64_t block_count;
  int64_t block_size;
  int64_t head_count;
  int64_t head_dim;
  int64_t tile_size = 1;  // x, for the tiled orders

  // Reads block_count, S and x from the cache's shape. Throws InvalidInputError if the shape does not match
  // the other arguments.
  static CacheLayout infer_layout(const std::string& name, const Tensor& cache, PageOrder order,
                                  int64_t head_count, int64_t head_dim);

  Shape get_shape() const;
  int64_t count_slots() const { return block_count * block_size; }
  int64_t count_page_elements() const { return block_size * head_count * head_dim; }
  int64_t get_slot_offset(int64_t slot) const;
  int64_t get_channel_offset(int64_t head, int64_t channel) const;

  // A row of H·D columns for each slot.
  Footprint make_footprint(const std::vector<int64_t>& written_slots) const;
};

// The layouts of `key_cache` and `value_cache`, which must agree in type, blocks and block size.
struct KvLayout {
  CacheLayout key;
  CacheLayout value;

  // `value_dim` is 0 if values have the keys' head size.
  static KvLayout infer_layout(const Tensor& key_cache, const Tensor& value_cache, std::string_view layout,
                               int64_t head_count, int64_t head_dim, int64_t value_dim = 0);
};

// A flat cache, (slots, H·D) or (slots, H, D), is the flash layout with pages of one token.
Tensor view_as_paged(const Tensor& cache, std::string_view layout, int64_t head_count, int64_t head_dim);

// Adds the output that overwrites `slots` of the input `name`.
Output& add_cache_output(ValidatedCall& call, const std::string& name, const CacheLayout& layout,
                         const std::vector<int64_t>& slots);

// The logical axes of a paged cache, and those of rows of heads.
inline const std::vector<std::string> kCacheAxes{"block", "offset", "head", "channel"};
inline const std::vector<std::string> kHeadAxes{"token", "head", "channel"};

}  // namespace lanecheck
