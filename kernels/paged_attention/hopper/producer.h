// The two producer warps. One schedules work items and copies their queries and keys, and the other their
// values.
#pragma once

#include "kernels/paged_attention/hopper/pipeline.h"

namespace lanecheck::kernels::attention::hopper {

template <class Pipeline>
class Producer {
 public:
  __device__ __forceinline__ Producer(const Params& p, const Launch& launch, Pipeline& pipeline)
      : p_(p), launch_(launch), pipeline_(pipeline) {}

  __device__ __forceinline__ void produce_items_and_keys() {
    RingCursor items(pipeline_.item_barriers);
    RingCursor queries(pipeline_.query_barriers);
    RingCursor keys(pipeline_.key_barriers);
    for (int empty_count = 0; empty_count < Pipeline::kItemCount;) {
      items.wait_until_empty();
      const WorkItem item =
          select_next_item(pipeline_.items[items.get_index()], pipeline_.has_nan[items.get_index()] != 0);
      __syncwarp();
      if (get_lane_id() == 0) {
        pipeline_.items[items.get_index()] = item;
        pipeline_.has_nan[items.get_index()] = 0;
      }
      items.publish_entry();
      empty_count = item.count_tokens() == 0 ? empty_count + 1 : 0;
      if (empty_count > 0) continue;
      copy_queries(item, queries);
      copy_keys(item, keys);
    }
  }

  __device__ __forceinline__ void produce_values() const {
    RingCursor values(pipeline_.value_barriers);
    uint32_t boundary_parity = 0;
    pipeline_.read_items([&](const WorkItem& item, int /*index*/) {
      const Span visible = get_visible_union(p_.paging, item.sequence, item.tokens);
      // Other rows are cleared, since 0 * NaN would not be zero. Rows that some token of the step attends to
      // are rarely NaN, so they are cleared only when the tile is repeated.
      const Sequence& sequence = item.sequence;
      const Span kept =
          item.count_tokens() == 1
              ? visible
              : get_visible_union(p_.paging, sequence,
                                  {sequence.first_token, sequence.first_token + sequence.new_tokens});
      for_each_leaf(item, visible, [&](int position, int page) {
        values.wait_until_empty();
        Panel<kLeaf>* panels = pipeline_.values[values.get_index()];
        const bool is_kept = kept.begin <= position && position + kLeaf <= kept.end;
        copy_leaf(panels, launch_.values, item.kv_head, position, page,
                  is_kept ? values.get_full_barrier() : pipeline_.boundary_barrier);
        if (is_kept) return values.advance_index();
        pipeline_.boundary_barrier.wait_for_phase(boundary_parity);
        boundary_parity ^= 1;
        clear_rows_outside(panels, {kept.begin - position, kept.end - position});
        values.publish_entry();
      });
    });
  }

 private:
  static constexpr int kPanelCount = Pipeline::kPanelCount;

  // `previous` has just left the entry. A position that is masked for some of an item's tokens is loaded for
  // all, and they multiply it by zero. If that gave NaN, the tile is repeated one token at a time.
  __device__ __forceinline__ WorkItem select_next_item(WorkItem previous, bool has_nan) {
    const int token = has_nan ? previous.tile_tokens.begin : previous.tokens.end;
    if (token >= previous.tile_tokens.end) return claim_tile();
    previous.tokens = {token, token + 1};
    return previous;
  }

  // Returns an empty item if no tile is left.
  __device__ __forceinline__ WorkItem claim_tile() {
    while (tile_ < launch_.tile_count) {
      if (tile_ < 0) {
        tile_ = blockIdx.x;
      } else {
        if (get_lane_id() == 0) tile_ = gridDim.x + atomicAdd(launch_.claimed_tiles, 1);
        tile_ = broadcast_in_warp(tile_);
        if (tile_ >= launch_.tile_count) break;
      }
      // Later rows have more visible positions, so they are scheduled first.
      const auto [sequence, first_row] =
          find_row_tile(p_, (launch_.tile_count - 1 - tile_) / p_.kv_heads, launch_.tile_tokens * p_.group);
      const int first = sequence.first_token + static_cast<int>(launch_.group.divide(first_row).quotient);
      const Span tokens{first, min(first + launch_.tile_tokens, sequence.first_token + sequence.new_tokens)};
      if (tokens.begin < tokens.end) return {sequence, tile_ % p_.kv_heads, tokens, tokens};
    }
    return {};
  }

  // Each lane copies one panel.
  __device__ __forceinline__ void copy_queries(const WorkItem& item,
                                               RingCursor<Pipeline::kQueryStageCount>& queries) const {
    const int panel = get_lane_id();
    const int4 origin{panel * kPanelChannels, 0, item.tile_tokens.begin, item.kv_head};
    if (Pipeline::kQueryStageCount == 1 && panel < kPanelCount)
      device::prefetch_box_to_l2(launch_.queries, origin);
    queries.wait_until_empty();
    expect_rows(queries.get_full_barrier(), launch_.tile_tokens * p_.group);
    if (panel < kPanelCount) {
      device::copy_box_async(&pipeline_.queries[queries.get_index()][panel], launch_.queries, origin,
                             queries.get_full_barrier());
    }
    queries.advance_index();
  }

  __device__ __forceinline__ void copy_keys(const WorkItem& item,
                                            RingCursor<Pipeline::kStageCount>& keys) const {
    for_each_leaf(item, get_visible_union(p_.paging, item.sequence, item.tokens),
                  [&](int position, int page) {
                    const uint32_t unmapped = device::ballot(page < 0) & ((1 << kPartsPerLeaf) - 1);
                    keys.wait_until_empty();
                    if (get_lane_id() == 0) pipeline_.unmapped_parts[keys.get_index()] = unmapped;
                    copy_leaf(pipeline_.keys[keys.get_index()], launch_.keys, item.kv_head, position, page,
                              keys.get_full_barrier());
                    keys.advance_index();
                  });
  }

  // Calls body(position, page) for each leaf. Lane t of each quad gets the page of the box that holds part t.
  template <class Body>
  __device__ __forceinline__ void for_each_leaf(const WorkItem& item, const Span& visible, Body body) const {
    const int box_offset = get_quad_lane() * kStep & -launch_.box_rows;
    int position = visible.get_first_leaf() * kLeaf;
#pragma unroll 1
    for (int count = visible.count_leaves(); count > 0; --count, position += kLeaf) {
      body(position, visible.overlaps(position + box_offset, launch_.box_rows)
                         ? p_.paging.get_page(item.sequence.index, position + box_offset)
                         : kUnmapped);
    }
  }

  __device__ __forceinline__ static void expect_rows(device::Mbarrier& barrier, int row_count) {
    if (get_lane_id() == 0) barrier.arrive_and_expect(row_count * kPanelCount * device::kSwizzleBytes);
    __syncwarp();
  }

  // Quad g copies panel g. An unmapped page lies outside the tensor, and so gives zeros.
  __device__ __forceinline__ void copy_leaf(Panel<kLeaf>* panels, const CUtensorMap& cache, int kv_head,
                                            int position, int page, device::Mbarrier& barrier) const {
    expect_rows(barrier, kLeaf);
    const int row = get_quad_lane() * kStep;
    if (get_quad_id() < kPanelCount && (row & (launch_.box_rows - 1)) == 0) {
      const auto row_in_page = static_cast<int>(p_.paging.block_size.divide(position + row).remainder);
      device::copy_box_async(panels[get_quad_id()].rows[row], cache,
                             {get_quad_id() * kPanelChannels, row_in_page, kv_head, max(page, kUnmapped)},
                             barrier);
    }
    __syncwarp();
  }

  __device__ __forceinline__ static void clear_rows_outside(Panel<kLeaf>* panels, const Span& kept_rows) {
    constexpr int kVectorCount = device::kSwizzleBytes / sizeof(uint4);
#pragma unroll 4
    for (int row = get_lane_id() / kVectorCount; row < kLeaf; row += kWarpSize / kVectorCount) {
      if (kept_rows.contains(row)) continue;
#pragma unroll
      for (int panel = 0; panel < kPanelCount; ++panel)
        panels[panel].rows[row][get_lane_id() % kVectorCount] = {};
    }
    device::fence_async_proxy();
  }

  const Params& p_;
  const Launch& launch_;
  Pipeline& pipeline_;
  int tile_ = -1;  // the last that was claimed
};

}  // namespace lanecheck::kernels::attention::hopper
