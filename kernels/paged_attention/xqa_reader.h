// Walks the leaves of one stage, looks up their pages, and copies them from the cache to shared memory.
#pragma once

#include "kernels/paged_attention/xqa_pipeline.h"

namespace lanecheck::kernels::attention {

// A leaf and its pages. Each part of 16 positions is looked up by eight consecutive lanes.
struct PagedLeaf {
  static constexpr int kLanesPerPart = kWarpSize / kPartsPerLeaf;

  Leaf leaf;
  int page = kUnmapped;

  __device__ __forceinline__ bool exists() const { return leaf.flags != 0; }
  __device__ __forceinline__ int get_part_position() const {
    return leaf.position + get_lane_id() / kLanesPerPart * kStep;
  }

  __device__ __forceinline__ int load_page(const Params& p) const {
    return exists() && leaf.row.get_union_span(p).overlaps(get_part_position(), kStep)
               ? p.paging.get_page(leaf.row.sequence, get_part_position())
               : kUnmapped;
  }

  // A speculative lookup may return any number.
  __device__ __forceinline__ bool is_mapped(const Params& p) const {
    return static_cast<uint32_t>(page) < static_cast<uint32_t>(p.pages);
  }

  // A bit for each row of this lane's part that is mapped and visible to some token.
  __device__ __forceinline__ uint32_t get_row_mask(const Params& p) const {
    const Span visible = leaf.row.get_union_span(p);
    const auto get_mask_below = [&](int end) {
      return (1U << min(max(end - get_part_position(), 0), kStep)) - 1;
    };
    return is_mapped(p) ? get_mask_below(visible.end) & ~get_mask_below(visible.begin) : 0;
  }
};

// Iterates over a worker's leaves, across its segments.
class LeafCursor {
 public:
  __device__ __forceinline__ LeafCursor(const Params& p, const Schedule& schedule)
      : p_(p), schedule_(schedule) {}

  // The whole block must call it. The cursor is then one leaf before the first.
  __device__ __forceinline__ void restart() {
    schedule_.restart(static_cast<int>(blockIdx.y));
    segment_end_ = 0;
    position_ = -kLeaf;
  }

  __device__ __forceinline__ bool is_current() const { return schedule_.is_current(); }

  // Must not be called again after it has returned a leaf that does not exist.
  __device__ __forceinline__ PagedLeaf advance(int leaf_count) {
    position_ += leaf_count * kLeaf;
#pragma unroll 1
    while (position_ >= segment_end_) {
      const Span segment = schedule_.find_next_segment();
      if (segment.end == 0) return {};
      position_ += segment.begin - segment_end_;
      segment_end_ = segment.end;
    }
    const Row& row = schedule_.get_row();
    const Span visible = row.get_union_span(p_);
    const Span common = row.get_common_span(p_);
    const uint32_t chunk_leaves = count_chunk_leaves(visible);
    const uint32_t index = position_ / kLeaf - visible.get_first_leaf();
    const uint32_t chunk = chunk_leaves == 1 ? index : index / chunk_leaves;
    const int end = position_ + kLeaf;
    int flags = Leaf::kExists;
    if (index == chunk * chunk_leaves) flags |= Leaf::kStartsChunk;
    if (index + 1 == (chunk + 1) * chunk_leaves) flags |= Leaf::kEndsChunk;
    if (end == segment_end_) flags |= Leaf::kEndsChunk | Leaf::kEndsSegment;
    if (end >= visible.end) flags |= Leaf::kEndsRow;
    if (position_ < common.begin || end > common.end)
      flags |= Leaf::kIsPartlyMasked | (row.token_count > 1 ? Leaf::kHasTokenMasks : 0);
    PagedLeaf paged{{flags, static_cast<int>(chunk), position_, row}};
    paged.page = paged.load_page(p_);
    return paged;
  }

 private:
  const Params& p_;
  Schedule schedule_;
  int segment_end_ = 0;
  int position_ = 0;
};

// A warp's accesses to the rows of a leaf in one cache.
template <class Tile>
class LeafReader {
 public:
  LeafReader() = default;
  __device__ __forceinline__ LeafReader(const Params& p, const PagedCache& cache, int kv_head,
                                        const PagedLeaf& paged)
      : part_rows_(Tile::get_source_row(p, cache, kv_head, paged.is_mapped(p) ? paged.page : 0,
                                        paged.get_part_position())),
        row_mask_(paged.get_row_mask(p)),
        row_stride_bytes_(static_cast<uint32_t>(cache.token.stride) * Tile::kBytes),
        row_bytes_(p.head_dim * Tile::kBytes) {}

  // Starts the copies. Masked rows are zero-filled, since 0 * NaN would not be zero.
  __device__ __forceinline__ void copy_to(Tile tile) const {
    tile.data = device::held_by_lane(tile.data);
    constexpr int kRowsPerCopy = kWarpSize / Tile::kVectorsPerRow;
    const int row = get_lane_id() / Tile::kVectorsPerRow;
    const int vector = get_lane_id() % Tile::kVectorsPerRow;
#pragma unroll 2
    for (int part = 0; part < kPartsPerLeaf; ++part) {
      const auto shuffle = [&](uint64_t bits) -> uint64_t {
        return device::shuffle(static_cast<uint32_t>(bits), part * PagedLeaf::kLanesPerPart, kWarpSize);
      };
      const auto address = reinterpret_cast<uint64_t>(part_rows_);
      const auto* source =
          // NOLINTNEXTLINE(performance-no-int-to-ptr)
          reinterpret_cast<const unsigned char*>(shuffle(address >> 32) << 32 | shuffle(address));
      source += row * row_stride_bytes_ + vector * 16;
      const uint32_t mask =
          static_cast<uint32_t>(shuffle(row_mask_)) >> row & (vector * 16 < row_bytes_ ? ~0U : 0);
#pragma unroll
      for (int i = 0; i < kStep; i += kRowsPerCopy) {
        device::copy_async_16_once(
            tile.offset_by_rows(part * kStep + i / 8 * 8).get_vector(row + i % 8, vector),
            source + size_t{row_stride_bytes_} * i, mask & 1U << i);
      }
    }
  }

  __device__ __forceinline__ void prefetch() const {
#pragma unroll 1
    for (int row = get_lane_id() % PagedLeaf::kLanesPerPart; row < kStep; row += PagedLeaf::kLanesPerPart) {
#pragma unroll
      for (int byte = 0; byte < Tile::kRowBytes; byte += device::kLineBytes) {
        if ((row_mask_ >> row & 1) != 0 && byte < row_bytes_)
          device::prefetch_to_l2(part_rows_ + size_t{row_stride_bytes_} * row + byte);
      }
    }
  }

 private:
  const unsigned char* part_rows_ = nullptr;  // these two are of the lane's part
  uint32_t row_mask_ = 0;
  uint32_t row_stride_bytes_ = 0;
  int row_bytes_ = 0;
};

}  // namespace lanecheck::kernels::attention
