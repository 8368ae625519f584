// A consumer warpgroup, which attends for 64 rows of each work item. While the matrix unit multiplies one
// leaf's weights by its values, the warpgroup computes the next leaf's weights.
#pragma once

#include "kernels/paged_attention/hopper/pipeline.h"

namespace lanecheck::kernels::attention::hopper {

// Lane t of a quad ends with word t of each lane, in the order of the lanes.
__device__ __forceinline__ void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool is_upper = (get_lane_id() & distance) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & distance) != 0) continue;
      const int high = low + distance;
      const uint32_t received = device::shuffle_xor(is_upper ? words[low] : words[high], distance, kWarpSize);
      words[low] = is_upper ? received : words[low];
      words[high] = is_upper ? words[high] : received;
    }
  }
}

template <lc_dtype T, class Pipeline>
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const Params& p, const Launch& launch, Pipeline& pipeline)
      : p_(p),
        launch_(launch),
        pipeline_(pipeline),
        queries_(pipeline.query_barriers),
        keys_(pipeline.key_barriers),
        values_(pipeline.value_barriers),
        next_values_(pipeline.value_barriers) {}

  __device__ __forceinline__ void consume_items() {
    pipeline_.read_items([&](const WorkItem& item, int item_index) {
      const Span item_visible = get_visible_union(p_.paging, item.sequence, item.tokens);
      const int first_row = get_warpgroup_row();
      const Span tokens{max(item.tokens.begin, get_token(item, first_row)),
                        min(item.tokens.end, get_token(item, first_row + kWarpgroupRows - 1) + 1)};
      if (broadcast_in_warp(tokens.end - tokens.begin) <= 0) {
        queries_.skip_entry();
        return skip_leaves(item_visible.count_leaves());
      }
      const Span visible = get_visible_union(p_.paging, item.sequence, tokens);
      const int leading_count = visible.get_first_leaf() - item_visible.get_first_leaf();
      const int trailing_count =
          broadcast_in_warp(item_visible.count_leaves() - leading_count - visible.count_leaves());
      skip_leaves(leading_count);
      attend_tokens(item, tokens, visible, first_row);
      skip_leaves(trailing_count);
      const bool has_nan = store_rows(item);
      if (has_nan && item.count_tokens() > 1) atomicOr(&pipeline_.has_nan[item_index], 1);
    });
  }

 private:
  static constexpr int kStepCount = Pipeline::kWidth / kStep;
  static constexpr int kStepsPerPanel = kPanelChannels / kStep;
  static constexpr int kDenominator = Pipeline::kWidth / 8;  // its fragment

  // Rows are recomputed where they are used, since there is no register to hold them across the leaves.
  __device__ __forceinline__ static int get_warp_row() {
    return broadcast_in_warp(get_warp_id() * kStep) - kWarpgroupRows;
  }
  __device__ __forceinline__ static int get_warpgroup_row() { return get_warp_row() & -kWarpgroupRows; }
  __device__ __forceinline__ static int get_lane_row(int half) {
    return get_warp_row() + get_quad_id() + 8 * half;
  }
  __device__ __forceinline__ int get_token(const WorkItem& item, int row) const {
    return item.tile_tokens.begin + static_cast<int>(launch_.group.divide(row).quotient);
  }

  // Those that only other warpgroups attend to.
  __device__ __forceinline__ void skip_leaves(int count) {
#pragma unroll 1
    for (count = broadcast_in_warp(count); count > 0; --count) {
      keys_.skip_entry();
      values_.skip_entry();
      next_values_.advance_index();
    }
  }

  __device__ __forceinline__ void attend_tokens(const WorkItem& item, const Span& tokens, const Span& visible,
                                                int first_row) {
    Span row_visible[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // A row outside the item is not stored. An empty span would make its warp mask every leaf.
      const int token = min(max(get_token(item, get_lane_row(half)), tokens.begin), tokens.end - 1);
      row_visible[half] = p_.paging.get_visible_span(item.sequence, token);
    }
    const Logits<HardwareFunctions> to_logits(p_, p_.key_scales.get(item.kv_head, 0));
    int position = visible.get_first_leaf() * kLeaf;
    int remaining_count = broadcast_in_warp(visible.count_leaves()) - 1;
    LeafFragments logits;
    const auto compute_weights = [&] {
      device::fence_fragments(logits);
      // Only the lane that releases the entry reads it.
      const uint32_t unmapped =
          broadcast_in_warp(get_lane_id() == 0 ? pipeline_.unmapped_parts[keys_.get_index()] : 0);
      keys_.release_entry();
      if (remaining_count == 0) queries_.release_entry();
      to_logits.convert_dots(reinterpret_cast<float (&)[8 * kPartsPerLeaf]>(logits));
      apply_mask(logits, row_visible, position, unmapped);
      maxima_.update_maxima(logits);
      maxima_.exponentiate_logits(logits);
      device::fence_fragments(logits);
      // The loop in this wait also keeps ptxas from moving the wait for the matrix unit before the softmax.
      next_values_.wait_until_full();
      next_values_.advance_index();
    };

    queries_.wait_until_full();
    keys_.wait_until_full();
    start_key_product(logits, first_row);
    maxima_ = {};
#pragma unroll
    for (int i = 0; i < 4 * (kDenominator + 1); ++i) sums_[i / 4][i % 4] = 0;
    device::wait_for_wgmma_groups<0>();
    compute_weights();
    maxima_.rescale[0] = maxima_.rescale[1] = 1;
    narrow_weights<T>(logits, weights_);

#pragma unroll 1
    while (remaining_count-- > 0) {
      position += kLeaf;
      keys_.wait_until_full();
      start_key_product(logits, first_row);
      start_value_product();
      device::wait_for_wgmma_groups<1>();
      compute_weights();
      finish_value_product();
      narrow_weights<T>(logits, weights_);
    }
    start_value_product();
    finish_value_product();
  }

  __device__ __forceinline__ void start_key_product(LeafFragments& dots, int first_row) const {
    const auto& query_panels = pipeline_.queries[queries_.get_index()];
    const auto& key_panels = pipeline_.keys[keys_.get_index()];
    const device::SharedMatrix queries(query_panels[0].rows[first_row], 0);
    const device::SharedMatrix keys(key_panels, 0);
    device::begin_wgmma_group();
#pragma unroll
    for (int step = 0; step < kStepCount; ++step) {
      const auto get_offset = [&](int panel_bytes) {
        return step / kStepsPerPanel * panel_bytes + step % kStepsPerPanel * kStep * 2;
      };
      device::wgmma_transposed<T>(dots, queries.get_descriptor(get_offset(sizeof query_panels[0])),
                                  keys.get_descriptor(get_offset(sizeof key_panels[0])), step > 0);
    }
    device::commit_wgmma_group();
  }

  __device__ __forceinline__ void start_value_product() {
    constexpr int kPanelBytes = sizeof(Panel<kLeaf>);
    // One instruction has at most 256 columns, which leaves none for the denominator of the widest head.
    constexpr int kSplitColumn = Pipeline::kWidth == 256 ? 128 : 0;
    maxima_.rescale_sums(sums_);
    const device::SharedMatrix values(pipeline_.values[values_.get_index()], kPanelBytes);
    device::fence_fragments(sums_);
    device::begin_wgmma_group();
#pragma unroll
    for (int part = 0; part < kPartsPerLeaf; ++part) {
      const int offset = part * kStep * device::kSwizzleBytes;
      if constexpr (kSplitColumn > 0)
        device::wgmma<T, kSplitColumn>(sums_, weights_[part], values.get_descriptor(offset));
      device::wgmma<T, Pipeline::kWidth - kSplitColumn + 8>(
          sums_ + kSplitColumn / 8, weights_[part],
          values.get_descriptor(offset + kSplitColumn / kPanelChannels * kPanelBytes));
    }
    device::commit_wgmma_group();
  }

  __device__ __forceinline__ void finish_value_product() {
    device::wait_for_wgmma_groups<0>();
    device::fence_fragments(sums_);
    values_.release_entry();
  }

  // Returns whether the lane stored NaN.
  __device__ __forceinline__ bool store_rows(const WorkItem& item) const {
    bool has_nan = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = get_lane_row(half);
      const int token = get_token(item, row);
      const int head = item.kv_head * p_.group + static_cast<int>(launch_.group.divide(row).remainder);
      const bool is_stored = item.tokens.contains(token);
      has_nan |= is_stored & contains_nan(sums_, half);
      const float factor =
          compute_normalizer<T>(p_, head, maxima_.maximum[half], sums_[kDenominator][2 * half]);
      uint16_t* out = p_.output.get_row(token, head) + 8 * get_quad_lane();
      const int channel_count = is_stored ? p_.head_dim - 8 * get_quad_lane() : 0;
#pragma unroll
      for (int first = 0; first < kDenominator; first += 4) {
        Packed<8> channels;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float (&x)[4] = sums_[first + i];
          channels.word[i] = narrow_pair<T>(x[2 * half] * factor, x[2 * half + 1] * factor);
        }
        transpose_in_quad(channels.word);
        if (8 * first < channel_count) channels.store(out + 8 * first);
      }
    }
    return has_nan;
  }

  const Params& p_;
  const Launch& launch_;
  Pipeline& pipeline_;
  RingCursor<Pipeline::kQueryStageCount> queries_;
  RingCursor<Pipeline::kStageCount> keys_;
  RingCursor<Pipeline::kStageCount> values_;
  RingCursor<Pipeline::kStageCount> next_values_;
  uint32_t weights_[kPartsPerLeaf][4];
  RowMaxima maxima_;
  float sums_[kDenominator + 1][4];
};

}  // namespace lanecheck::kernels::attention::hopper
