#include "golden/inputs/cache_pool.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "golden/inputs/angles.h"
#include "golden/inputs/forms.h"
#include "golden/inputs/values.h"

namespace lanecheck {
namespace {

constexpr int64_t kHugeElements = int64_t{1} << 32;
constexpr int64_t kDefaultMaxPositions = 131072;

}  // namespace

bool is_tiled(const KvCacheConfig& config) {
  return config.layout == "non_flash" || config.layout == "shuffle";
}

int64_t get_tile_size(const KvCacheConfig& config, DType cache_type) {
  return config.tile > 0 ? config.tile : 16 / count_storage_bytes(cache_type, 1);
}

PagePool PagePool::make_pool(const std::string& pool, int64_t required_page_count, int64_t page_elements) {
  if (pool == "small") {
    std::vector<int64_t> pages(required_page_count);
    std::ranges::iota(pages, 0);
    return {required_page_count, std::move(pages)};
  }
  const int64_t block_count = kHugeElements / page_elements + required_page_count + 2;
  std::set<int64_t> pages{0};
  for (const int64_t edge : {int64_t{1} << 16, kHugeElements / 4 / page_elements,
                             kHugeElements / 2 / page_elements, kHugeElements / page_elements}) {
    if (edge > 0 && edge + 1 < block_count) pages.insert({edge - 1, edge, edge + 1});
  }
  for (int64_t page = block_count - 1;
       std::ssize(pages) < required_page_count || !pages.contains(block_count - 1); --page)
    pages.insert(page);
  return {block_count, {pages.begin(), pages.end()}};
}

Tensor PagePool::make_tensor(DType dtype, Shape shape) const {
  const int64_t page_elements = count_elements(shape) / block_count;
  std::vector<Range> resident;
  resident.reserve(pages.size());
  for (const int64_t page : pages) resident.push_back({page * page_elements, (page + 1) * page_elements});
  return Tensor::make_sparse(dtype, std::move(shape), std::move(resident));
}

int64_t get_pool_bytes(const std::string& pool) { return pool == "huge" ? 4 * kHugeElements : 0; }

ParameterTable<SlotWriteConfig> make_slot_write_settings() {
  ParameterTable<SlotWriteConfig> settings{
      {&SlotWriteConfig::block_size,
       ParameterSpec::make_integer("block_size", 16, 1, 4096, "tokens in a page")},
      {&SlotWriteConfig::tile,
       ParameterSpec::make_integer("tile", 0, 0, 256, "x of the tiled layouts; 0 for 16 bytes")},
      {&SlotWriteConfig::slots,
       ParameterSpec::make_choice("slots", {"shuffled", "sequential", "padded"},
                                  "padded: some tokens have a negative slot and NaN rows")},
      {&SlotWriteConfig::pool,
       ParameterSpec::make_choice("pool", {"small", "huge"},
                                  "huge: pages either side of offsets 2^31 and 2^32")},
      {&SlotWriteConfig::index_type,
       ParameterSpec::make_choice("index_type", {"int64", "int32"}, "of positions and slots")},
      {&SlotWriteConfig::positions,
       ParameterSpec::make_choice("positions", {"small", "large"},
                                  "small: below tokens + 63; large: below max_positions")},
      {&SlotWriteConfig::max_positions,
       ParameterSpec::make_integer("max_positions", kDefaultMaxPositions, 1, 1 << 24,
                                   "table rows with positions=large")}};
  settings.append_range(make_angle_settings());
  settings.append_range(make_write_form_settings());
  return settings;
}

void validate_tiles(const KvCacheConfig& config) {
  const int64_t tile_size = get_tile_size(config, config.cache_dtype);
  require(!is_tiled(config) || config.head_dim % tile_size == 0,
          "layout {} needs a head size that is a multiple of its tile, {}; it is {}", config.layout,
          tile_size, config.head_dim);
  require(config.layout != "shuffle" || config.block_size % tile_size == 0,
          "layout shuffle needs a block_size that is a multiple of its tile, {}; it is {}", tile_size,
          config.block_size);
}

void CachePool::validate_config(const SlotWriteConfig& config) {
  validate_tiles(config);
  require(config.pool == "small" || config.kv_heads * config.head_dim >= 16,
          "pool=huge needs at least 16 elements in a slot");
}

CachePool::CachePool(const SlotWriteConfig& config, uint64_t seed) : config_(config), seed_(seed) {
  const int64_t block_size = config.block_size;
  const int64_t required_page_count = (config.tokens + block_size - 1) / block_size + 2;
  pages_ =
      PagePool::make_pool(config.pool, required_page_count, block_size * config.kv_heads * config.head_dim);
}

Tensor CachePool::make_cache(const std::string& name, CacheRole role, DType dtype) const {
  const CacheLayout layout{get_page_order(config_.layout, role),
                           pages_.block_count,
                           config_.block_size,
                           config_.kv_heads,
                           config_.head_dim,
                           get_tile_size(config_, dtype)};
  Tensor tensor = pages_.make_tensor(dtype, layout.get_shape());
  fill_random_bits(tensor, Random(seed_, name));
  return tensor;
}

Tensor CachePool::make_slot_mapping(const std::string& name) const {
  const int64_t token_count = config_.tokens;
  const int64_t block_size = config_.block_size;
  const int64_t capacity = std::ssize(pages_.pages) * block_size;
  const bool is_padded = config_.slots == "padded";
  Random random(seed_, name);

  // With padding tokens, the first and last slots stay unused, because a faulty kernel typically writes the
  // padding there.
  const int64_t reserved_slot_count = is_padded ? 1 : 0;
  std::vector<int64_t> slots = random.draw_sample(capacity - 2 * reserved_slot_count, token_count);
  if (config_.slots == "sequential")
    std::iota(slots.begin(), slots.end(), capacity - token_count - random.draw_below(block_size));
  for (int64_t& slot : slots)
    slot = pages_.pages[(slot + reserved_slot_count) / block_size] * block_size +
           (slot + reserved_slot_count) % block_size;
  if (is_padded) {
    for (int64_t token = random.draw_below(std::min<int64_t>(token_count, 3)); token < token_count;
         token += 3)
      slots[token] = token < 6 ? -1 : -token;
  }
  return Tensor::make_from_integers(config_.index_type, {token_count}, slots);
}

void resolve_position_settings(SlotWriteConfig& config, bool has_tables) {
  resolve_angle_settings(config, has_tables);
  if (config.positions == "small") config.max_positions = kDefaultMaxPositions;
}

int64_t get_large_table_bytes(const SlotWriteConfig& config) {
  if (config.positions == "small") return 0;
  return 2 * count_table_rows(config) * config.rotary_dim * get_element_bytes(config.table_dtype);
}

int64_t count_table_rows(const SlotWriteConfig& config) {
  const int64_t min_row_count = config.tokens + 63;
  return config.positions == "large" ? std::max(min_row_count, config.max_positions) : min_row_count;
}

Tensor make_random_positions(const SlotWriteConfig& config, uint64_t seed, bool has_zero_positions) {
  const int64_t token_count = config.tokens;
  std::vector<int64_t> positions =
      Random(seed, "positions").draw_sample(count_table_rows(config) - 1, token_count);
  for (int64_t token = 0; token < token_count; ++token)
    positions[token] = has_zero_positions && token % 2 == 1 ? 0 : positions[token] + 1;
  if (config.positions == "large") positions.front() = count_table_rows(config) - 1;
  return Tensor::make_from_integers(config.index_type, {token_count}, positions);
}

size_t count_padded_cache_axes(const KvCacheConfig& config) { return is_tiled(config) ? 2 : 3; }

}  // namespace lanecheck
