#pragma once

#include "golden/cases/case_generator.h"
#include "golden/inputs/angles.h"
#include "golden/inputs/random.h"
#include "reference/ops/common/cache_layout.h"

namespace lanecheck {

// The settings of every operator that has paged KV caches.
struct KvCacheConfig : CommonConfig, AngleConfig {
  int64_t kv_heads;
  int64_t head_dim;
  int64_t block_size;
  int64_t tile;  // 0 for 16 bytes
  std::string layout;
  std::string pool;
  DType cache_dtype;
  DType index_type;
  std::string scale_form;
  int64_t scale_group;
  DType scale_dtype;
};

// The further settings of an operator that rotates tokens by `positions` and stores them by `slot_mapping`.
struct SlotWriteConfig : KvCacheConfig {
  int64_t tokens;
  int64_t rotary_dim;
  int64_t max_positions;
  std::string slots;
  std::string positions;
  DType table_dtype;
  std::string angles;
  std::string mrope_section;
  bool mrope_interleaved;
  std::string kv_scaling;
  std::string scale_rounding;
  double min_scale;
};

// block_size, tile, slots, pool, index_type, positions, max_positions, the angles and the optional forms. The
// operator binds the others.
ParameterTable<SlotWriteConfig> make_slot_write_settings();

// The pages of a paged cache that a case uses.
struct PagePool {
  int64_t block_count;
  std::vector<int64_t> pages;  // ascending

  // `pool=small` has only the required pages. `pool=huge` spans 2^32 elements, and its pages are on both
  // sides of page 2^16 and of offsets 2^31 and 2^32 in bytes and in elements, and then at the end.
  static PagePool make_pool(const std::string& pool, int64_t required_page_count, int64_t page_elements);

  // A zeroed tensor whose first axis is the blocks, with only this pool's pages resident.
  Tensor make_tensor(DType dtype, Shape shape) const;
};

// What a pool of this kind adds to CaseGenerator::estimate_bytes().
int64_t get_pool_bytes(const std::string& pool);

template <class Config>
bool has_huge_pool(const Config& config) {
  return config.pool == "huge";
}

// The layouts non_flash and shuffle have tiles, whose size is in elements.
bool is_tiled(const KvCacheConfig& config);
int64_t get_tile_size(const KvCacheConfig& config, DType cache_type);
void validate_tiles(const KvCacheConfig& config);

// The caches and slots of an operator that stores one token per slot.
class CachePool {
 public:
  static void validate_config(const SlotWriteConfig& config);

  CachePool(const SlotWriteConfig& config, uint64_t seed);

  const PagePool& get_page_pool() const { return pages_; }
  // Filled with random bits.
  Tensor make_cache(const std::string& name, CacheRole role, DType dtype) const;
  Tensor make_slot_mapping(const std::string& name) const;

 private:
  const SlotWriteConfig& config_;

  uint64_t seed_;
  PagePool pages_;
};

void resolve_position_settings(SlotWriteConfig& config, bool has_tables);

// What positions=large adds to CaseGenerator::estimate_bytes().
int64_t get_large_table_bytes(const SlotWriteConfig& config);

// The row count of the rotary tables, and a distinct position for each token. With `has_zero_positions`,
// every other token has position 0, whose rotation preserves the input's edge values.
int64_t count_table_rows(const SlotWriteConfig& config);
Tensor make_random_positions(const SlotWriteConfig& config, uint64_t seed, bool has_zero_positions);

// The number of leading cache axes that LaunchPlan::assign_strides() may pad, which excludes those inside a
// tile.
size_t count_padded_cache_axes(const KvCacheConfig& config);

}  // namespace lanecheck
