#include "kernels/common/paged_cache.h"

#include <algorithm>

namespace lanecheck::kernels {
namespace {

constexpr int kNoAxis = -1;

// The axis of each index in a layout. Axis 0 is the block.
struct Axes {
  int head;
  int token;
  int channel;
  int token_tile = kNoAxis;
  int channel_tile = kNoAxis;
};

Axes get_layout_axes(const lc_tensor& cache, std::string_view layout, bool is_value_cache) {
  if (cache.rank == 3) return {.head = kNoAxis, .token = 1, .channel = 2};
  if (layout == "flash") return {.head = 2, .token = 1, .channel = 3};
  if (layout == "hnd") return {.head = 1, .token = 2, .channel = 3};
  if (!is_value_cache) return {.head = 1, .token = 3, .channel = 4, .channel_tile = 2};
  if (layout == "non_flash") return {.head = 1, .token = 3, .channel = 2};
  return {.head = 1, .token = 4, .channel = 3, .token_tile = 2};
}

}  // namespace

PagedCache PagedCache::from_tensor(const lc_tensor& cache, std::string_view layout, bool is_value_cache,
                                   const lc_device& gpu) {
  const Axes axes = get_layout_axes(cache, layout, is_value_cache);
  const auto get_size = [&](int axis) { return axis == kNoAxis ? 1 : cache.shape[axis]; };
  const auto get_stride = [&](int axis) {
    return axis == kNoAxis ? 0 : static_cast<int32_t>(cache.strides[axis]);
  };
  const int64_t block_size = get_size(axes.token) * get_size(axes.token_tile);

  int64_t page_extent = 0;
  for (int axis = 1; axis < cache.rank; ++axis) page_extent += (cache.shape[axis] - 1) * cache.strides[axis];
  require_supported(
      page_extent <= INT32_MAX && cache.shape[0] * block_size <= INT32_MAX,
      std::string(cache.name) + " must have under 2^31 slots, and a page must span under 2^31 elements");

  const int64_t channel_run = get_size(axes.channel) | 8;
  return {
      .data = static_cast<unsigned char*>(cache.data),
      .dtype = cache.dtype == LC_UINT8 ? gpu.e4m3 : cache.dtype,
      .width = axes.channel == cache.rank - 1
                   ? std::min(get_aligned_width(cache), static_cast<int>(channel_run & -channel_run))
                   : 1,
      .block_size = Divisor(block_size),
      .block_stride = cache.strides[0],
      .head_stride = get_stride(axes.head),
      .token = {Divisor(get_size(axes.token)), get_stride(axes.token_tile), get_stride(axes.token)},
      .channel = {Divisor(get_size(axes.channel)), get_stride(axes.channel_tile), get_stride(axes.channel)}};
}

}  // namespace lanecheck::kernels
