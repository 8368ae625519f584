#include "reference/ops/common/cache_layout.h"

#include <array>

#include "reference/error.h"

namespace lanecheck {
namespace {

constexpr std::array<std::string_view, 5> kAxes{"(blocks, S, H, D)", "(blocks, H, S, D)",
                                                "(blocks, H, D/x, S, x)", "(blocks, H, D, S)",
                                                "(blocks, H, S/x, D, x)"};

int64_t get_block_size(const Shape& shape, PageOrder order) {
  switch (order) {
    case PageOrder::token_major:
      return shape[1];
    case PageOrder::head_major:
      return shape[2];
    case PageOrder::token_tiles:
      return shape[2] * shape[4];
    default:
      return shape[3];
  }
}

}  // namespace

PageOrder get_page_order(std::string_view layout, CacheRole role) {
  if (layout == "flash") return PageOrder::token_major;
  if (layout == "hnd") return PageOrder::head_major;
  if (role == CacheRole::key) return PageOrder::channel_tiles;
  return layout == "shuffle" ? PageOrder::token_tiles : PageOrder::channel_major;
}

CacheLayout CacheLayout::infer_layout(const std::string& name, const Tensor& cache, PageOrder order,
                                      int64_t head_count, int64_t head_dim) {
  require(
      cache.get_dtype() != DType::e2m1 || order == PageOrder::token_major || order == PageOrder::head_major,
      "{} has half of the {} channels in its last axis, which means FP4; that needs layout flash or hnd",
      name, head_dim);
  const bool is_tiled = order == PageOrder::channel_tiles || order == PageOrder::token_tiles;
  if (cache.get_rank() == (is_tiled ? 5 : 4) && cache.size() > 0) {
    const CacheLayout layout{order,      cache.get_dim(0), get_block_size(cache.get_shape(), order),
                             head_count, head_dim,         is_tiled ? cache.get_dim(4) : 1};
    if (layout.get_shape() == cache.get_shape() &&
        layout.block_count * layout.count_page_elements() == cache.size())
      return layout;
  }
  throw_invalid_input("{} has shape {}; in this layout it must be {} with H = {} and D = {}, and not empty",
                      name, format_shape(cache.get_shape()), kAxes.at(static_cast<size_t>(order)), head_count,
                      head_dim);
}

Shape CacheLayout::get_shape() const {
  switch (order) {
    case PageOrder::token_major:
      return {block_count, block_size, head_count, head_dim};
    case PageOrder::head_major:
      return {block_count, head_count, block_size, head_dim};
    case PageOrder::channel_tiles:
      return {block_count, head_count, head_dim / tile_size, block_size, tile_size};
    case PageOrder::channel_major:
      return {block_count, head_count, head_dim, block_size};
    default:
      return {block_count, head_count, block_size / tile_size, head_dim, tile_size};
  }
}

int64_t CacheLayout::get_slot_offset(int64_t slot) const {
  const int64_t page_offset = slot / block_size * count_page_elements();
  const int64_t token = slot % block_size;
  switch (order) {
    case PageOrder::token_major:
      return page_offset + token * head_count * head_dim;
    case PageOrder::head_major:
      return page_offset + token * head_dim;
    case PageOrder::channel_tiles:
      return page_offset + token * tile_size;
    case PageOrder::channel_major:
      return page_offset + token;
    default:
      return page_offset + token / tile_size * head_dim * tile_size + token % tile_size;
  }
}

int64_t CacheLayout::get_channel_offset(int64_t head, int64_t channel) const {
  const int64_t head_offset = head * block_size * head_dim;
  switch (order) {
    case PageOrder::token_major:
      return head * head_dim + channel;
    case PageOrder::head_major:
      return head_offset + channel;
    case PageOrder::channel_tiles:
      return head_offset + channel / tile_size * block_size * tile_size + channel % tile_size;
    case PageOrder::channel_major:
      return head_offset + channel * block_size;
    default:
      return head_offset + channel * tile_size;
  }
}

Footprint CacheLayout::make_footprint(const std::vector<int64_t>& written_slots) const {
  std::vector<int64_t> rows;
  rows.reserve(written_slots.size());
  for (const int64_t slot : written_slots) rows.push_back(get_slot_offset(slot));
  std::vector<int64_t> columns;
  for (int64_t head = 0; head < head_count; ++head) {
    for (int64_t channel = 0; channel < head_dim; ++channel)
      columns.push_back(get_channel_offset(head, channel));
  }
  return {std::move(rows), columns};
}

KvLayout KvLayout::infer_layout(const Tensor& key_cache, const Tensor& value_cache, std::string_view layout,
                                int64_t head_count, int64_t head_dim, int64_t value_dim) {
  require(value_cache.get_dtype() == key_cache.get_dtype(),
          "value_cache has type {}; it must be {}, as key_cache is", get_name(value_cache.get_dtype()),
          get_name(key_cache.get_dtype()));
  const auto key = CacheLayout::infer_layout("key_cache", key_cache, get_page_order(layout, CacheRole::key),
                                             head_count, head_dim);
  const auto value =
      CacheLayout::infer_layout("value_cache", value_cache, get_page_order(layout, CacheRole::value),
                                head_count, value_dim > 0 ? value_dim : head_dim);
  require(value.block_count == key.block_count && value.block_size == key.block_size,
          "value_cache has {} blocks of {} tokens; it must have {} of {}, as key_cache does",
          value.block_count, value.block_size, key.block_count, key.block_size);
  return {key, value};
}

Tensor view_as_paged(const Tensor& cache, std::string_view layout, int64_t head_count, int64_t head_dim) {
  if (layout != "flash" || cache.get_rank() < 2) return cache;
  const bool is_flat = cache.get_shape() == Shape{cache.get_dim(0), head_count * head_dim} ||
                       cache.get_shape() == Shape{cache.get_dim(0), head_count, head_dim};
  return is_flat ? cache.view_with_shape({cache.get_dim(0), 1, head_count, head_dim}) : cache;
}

Output& add_cache_output(ValidatedCall& call, const std::string& name, const CacheLayout& layout,
                         const std::vector<int64_t>& slots) {
  const Tensor& cache = call.get_inputs().at(name);
  return call.add_output({name, Output::Kind::partial_overwrite, cache.get_dtype(), cache.get_shape(),
                          layout.make_footprint(slots)},
                         {std::ssize(slots), layout.head_count, layout.head_dim});
}

}  // namespace lanecheck
