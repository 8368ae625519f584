#include "reference/emulator/ptx/matrix/shared_matrix.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "reference/emulator/engine/block.h"

namespace lanecheck::emulator::ptx {
namespace {

constexpr size_t kMaxChunkCount = kMaxTileCount * 2 * kFragmentRowCount;

// The offset in shared memory of a row of a fragment. In a transposed matrix, that is a row before
// transposing.
uint32_t compute_chunk_offset(const TileRange& range, size_t tile, size_t depth_index, size_t row) {
  const auto read_offset = [&](int first_bit) {
    return (range.descriptor >> first_bit & 0x3fff) * kFragmentRowBytes;
  };
  const uint64_t leading_offset = read_offset(16);
  const uint64_t stride_offset = read_offset(32);
  const uint64_t mode = range.descriptor >> 62;
  const uint64_t row_chunks = mode == 0 ? 1 : 16 >> mode;
  uint64_t offset = read_offset(0) + row * row_chunks * kFragmentRowBytes;
  if (mode == 0) {
    offset += tile * stride_offset + depth_index * leading_offset;
  } else if (range.is_transposed) {
    offset += tile % row_chunks * kFragmentRowBytes + tile / row_chunks * leading_offset +
              depth_index * stride_offset;
  } else {
    offset += tile * stride_offset + depth_index * kFragmentRowBytes;
  }
  return swizzle_address(offset, row_chunks * kFragmentRowBytes, range.descriptor >> 49 & 7);
}

// Exactly the bytes of a TileRange, as few accesses.
struct LoadPlan {
  struct Run {
    uint32_t bytes;
    uint32_t offset;

    auto operator<=>(const Run&) const = default;
  };
  struct Chunk {
    uint16_t run;
    uint16_t offset;  // In the run.
  };

  std::vector<Run> runs;  // Sorted, so that one access can cover many of the same size.
  std::vector<Chunk> chunks;

  explicit LoadPlan(const TileRange& range) {
    std::vector<uint32_t> offsets(range.tile_count * 2 * kFragmentRowCount);
    for (size_t i = 0; i < offsets.size(); ++i) {
      const size_t fragment = i / kFragmentRowCount;
      offsets[i] =
          compute_chunk_offset(range, range.first_tile + fragment / 2, fragment % 2, i % kFragmentRowCount);
    }
    std::map<uint32_t, Chunk> chunks_by_offset;
    for (const uint32_t offset : offsets) chunks_by_offset[offset] = {};
    for (const auto& [offset, chunk] : chunks_by_offset) {
      if (runs.empty() || runs.back().offset + runs.back().bytes != offset) runs.push_back({0, offset});
      runs.back().bytes += kFragmentRowBytes;
    }
    std::ranges::sort(runs);
    for (size_t run = 0; run < runs.size(); ++run) {
      for (uint32_t offset = 0; offset < runs[run].bytes; offset += kFragmentRowBytes)
        chunks_by_offset[runs[run].offset + offset] = {static_cast<uint16_t>(run),
                                                       static_cast<uint16_t>(offset)};
    }
    for (const uint32_t offset : offsets) chunks.push_back(chunks_by_offset[offset]);
  }
};

// A kernel cycles through a few descriptors.
const LoadPlan& get_load_plan(const TileRange& range) {
  constexpr size_t kMaxPlanCount = 1024;
  thread_local std::map<std::tuple<uint64_t, size_t, size_t, bool>, LoadPlan> plans;
  if (plans.size() > kMaxPlanCount) plans.clear();
  return plans.try_emplace({range.descriptor, range.first_tile, range.tile_count, range.is_transposed}, range)
      .first->second;
}

}  // namespace

void load_shared_tiles(Warp& warp, const Instruction& instruction, const TileRange& range, AsyncId async_id,
                       Fragment* fragments) {
  const LoadPlan& plan = get_load_plan(range);
  const Address block_base = static_cast<Address>(warp.block.cluster_rank) << kSharedRankShift;
  std::array<const std::byte*, kMaxChunkCount> run_pointers;
  Row<Address> addresses{};
  Row<std::byte*> pointers{};
  for (size_t first = 0, count = 0; first < plan.runs.size(); first += count) {
    const uint32_t bytes = plan.runs[first].bytes;
    for (count = 0;
         count < kLaneCount && first + count < plan.runs.size() && plan.runs[first + count].bytes == bytes;
         ++count)
      addresses[count] = block_base + plan.runs[first + count].offset;
    warp.resolve_access(instruction,
                        {.space = StateSpace::shared,
                         .kind = AccessKind::load,
                         .bytes = bytes,
                         .alignment = 1,
                         .async_id = async_id,
                         .issuing_lane = 0},
                        kFullMask >> (kLaneCount - count), addresses, pointers);
    std::copy_n(pointers.begin(), count, &run_pointers[first]);
  }
  auto* output = reinterpret_cast<std::byte*>(fragments);
  for (const LoadPlan::Chunk chunk : plan.chunks) {
    std::memcpy(output, run_pointers[chunk.run] + chunk.offset, kFragmentRowBytes);
    output += kFragmentRowBytes;
  }
  if (!range.is_transposed) return;
  for (Fragment& fragment : std::span(fragments, 2 * range.tile_count)) transpose_fragment(fragment);
}

}  // namespace lanecheck::emulator::ptx
