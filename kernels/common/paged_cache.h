#pragma once

#include "kernels/common/call.h"
#include "kernels/common/channels.h"
#include "kernels/common/divisor.h"

namespace lanecheck::kernels {

// An axis that a layout may split into tiles.
struct TiledAxis {
  Divisor tile;
  int32_t tile_stride;
  int32_t stride;  // inside a tile

  __device__ __forceinline__ int32_t get_offset(uint32_t index) const {
    const auto [outer, inner] = tile.divide(index);
    return static_cast<int32_t>(outer) * tile_stride + static_cast<int32_t>(inner) * stride;
  }
};

// One cache in any layout. Strides are in elements, and only the block's needs 64 bits.
struct PagedCache {
  unsigned char* data = nullptr;
  lc_dtype dtype = LC_F16;
  int32_t width = 0;  // how many adjacent channels one store can write
  Divisor block_size;
  int64_t block_stride = 0;
  int32_t head_stride = 0;
  TiledAxis token{};
  TiledAxis channel{};

  // `layout` is flash, hnd, non_flash or shuffle. A cache of rank 3 is (blocks, S, D).
  static PagedCache from_tensor(const lc_tensor& cache, std::string_view layout, bool is_value_cache,
                                const lc_device& gpu);

  __device__ __forceinline__ bool is_quantized() const { return dtype != LC_F16 && dtype != LC_BF16; }

  // Whether each channel of a row needs a store of its own, at one stride.
  __host__ __device__ bool needs_scatter() const { return width == 1 && channel.tile_stride == 0; }

  __device__ __forceinline__ int64_t get_offset(uint32_t slot, uint32_t head) const {
    const auto [block, block_offset] = block_size.divide(slot);
    return block * block_stride + (static_cast<int32_t>(head) * head_stride + token.get_offset(block_offset));
  }
};

}  // namespace lanecheck::kernels
