// The matrices in shared memory that wgmma's descriptors describe.
#pragma once

#include "reference/emulator/ptx/matrix/matrix.h"

namespace lanecheck::emulator::ptx {

// Each 8 rows of A, or columns of B, are a tile of two fragments.
struct TileRange {
  uint64_t descriptor;
  size_t first_tile;
  size_t tile_count;   // At most kMaxTileCount.
  bool is_transposed;  // The depth is the outer dimension. Elements then have 16 bits.
};

constexpr size_t kMaxTileCount = 32;

// Reads 2 * tile_count fragments, as part of the asynchronous operation `async_id`.
void load_shared_tiles(Warp& warp, const Instruction& instruction, const TileRange& range, AsyncId async_id,
                       Fragment* fragments);

}  // namespace lanecheck::emulator::ptx
