// The warp of xqa that fills one stage: it copies each of its leaves, and computes the softmax weights with K
// as operand A. Only the running maximum passes from one scorer to the next.
#pragma once

#include "kernels/paged_attention/xqa_reader.h"

namespace lanecheck::kernels::attention {

// In each fragment and part, lane 4g + t has positions g and g + 8 of columns 2t and 2t + 1.
template <class Pipeline>
class Scorer {
 public:
  __device__ __forceinline__ Scorer(const Pipeline& pipeline, LeafCursor& cursor, int stage_index)
      : pipeline_(pipeline),
        p_(pipeline.p),
        stage_index_(stage_index),
        stage_(pipeline.get_stage(stage_index)),
        cursor_(cursor) {}

  // The cursor must have been restarted.
  __device__ __forceinline__ void find_first_leaf() { next_ = cursor_.advance(stage_index_ + 1); }

  __device__ __forceinline__ void update_readers() {
    keys_ = {p_, p_.keys, pipeline_.kv_head, next_};
    values_ = {p_, p_.values, pipeline_.kv_head, next_};
  }

  __device__ __forceinline__ void prefetch_first_leaf() const {
    if (!next_.exists()) return;
    prefetch_queries(next_.leaf.row);
    if (stage_index_ >= pipeline_.plan.prefetched_leaf_count) return;
    keys_.prefetch();
    values_.prefetch();
  }

  // Starts the copies. Returns false if the table no longer has the page that this lane found.
  __device__ __forceinline__ bool copy_first_leaf() {
    if (!next_.exists()) return true;
    const int page = next_.load_page(p_);  // before the copies, since loads complete in order
    keys_.copy_to(pipeline_.get_keys(stage_));
    device::copy_async_commit();
    load_queries();
    values_.copy_to(pipeline_.get_values(stage_));
    device::copy_async_commit();
    return page == next_.page;
  }

  // The groups of copies alternate between K and V, so each wait leaves one pending.
  __device__ __forceinline__ void run() {
    const Logits<HardwareFunctions> converter(p_, p_.key_scales.get(pipeline_.kv_head, 0));
    uint32_t round = 0;
#pragma unroll 1
    for (; next_.exists(); ++round) {
      Leaf leaf = next_.leaf;
      const uint32_t mapped_lanes = device::ballot(next_.is_mapped(p_));
      next_ = cursor_.advance(pipeline_.plan.stage_count);
      if (round > 0) {
        wait_until_consumed(round);
        values_.copy_to(pipeline_.get_values(stage_));
        device::copy_async_commit();
      }
      device::copy_async_wait<1>();
      __syncwarp();
      LeafLogits logits = {};
      pipeline_.get_keys(stage_).dispatch_format([&](const Tile& keys) { multiply_keys(keys, logits); });
      __syncwarp();
      if (next_.exists()) {
        update_readers();
        keys_.copy_to(pipeline_.get_keys(stage_));
        if (next_.leaf.row.token != leaf.row.token) load_queries();
      }
      device::copy_async_commit();

      converter.convert_dots(reinterpret_cast<float (&)[kFragmentCount * kPartsPerLeaf * 4]>(logits));
      if ((leaf.flags & Leaf::kIsPartlyMasked) != 0 || mapped_lanes != ~0U)
        mask_logits(leaf, mapped_lanes, logits);
      Exponents exponents;
      reduce_maxima(logits, exponents);
      if (pass_on_exponents(leaf, round % 2, exponents)) leaf.flags |= Leaf::kRaisesMaximum;
      store_weights(logits, exponents);
      if (get_lane_id() == 0) stage_.leaf = leaf;
      device::copy_async_wait<1>();
      stage_.filled.arrive();
    }
    wait_until_consumed(round);
    if (get_lane_id() == 0) stage_.leaf = {};
    stage_.filled.arrive();
  }

 private:
  using Tile = typename Pipeline::Tile;
  static constexpr int kFragmentCount = Pipeline::kFragmentCount;

  using LeafLogits = float[kFragmentCount][kPartsPerLeaf][4];
  using Exponents = float[kFragmentCount][2];

  // For the leaf of the previous round, if there is one.
  __device__ __forceinline__ void wait_until_consumed(uint32_t round) const {
    stage_.consumed.wait_for_phase((round + 1) % 2);
  }

  // Null if the column is unused, or if a speculative row lies outside the query.
  __device__ __forceinline__ const uint16_t* find_query(const Row& row, int fragment) const {
    const Column column = pipeline_.get_column(fragment * kFragmentColumns + get_quad_id());
    const uint32_t token = row.token + column.token_index;
    return column.token_index < row.token_count && token < static_cast<uint32_t>(p_.token_count)
               ? p_.query.get_row(token, column.head)
               : nullptr;
  }

  __device__ __forceinline__ void prefetch_queries(const Row& row) const {
    const int channel = get_quad_lane() * device::kLineBytes / static_cast<int>(sizeof(uint16_t));
#pragma unroll 1
    for (int fragment = 0; fragment < kFragmentCount; ++fragment) {
      const uint16_t* query = find_query(row, fragment);
      if (query != nullptr && channel < p_.head_dim) device::prefetch_to_l2(query + channel);
    }
  }

  __device__ __forceinline__ void load_queries() {
#pragma unroll
    for (int fragment = 0; fragment < kFragmentCount; ++fragment) {
      const auto* pairs = reinterpret_cast<const uint32_t*>(find_query(next_.leaf.row, fragment));
      if (pairs == nullptr) continue;
#pragma unroll
      for (int i = 0; i < 2 * Tile::kStepCount; ++i) {
        const int pair =
            i / 2 * 8 + (Tile::kQuantized ? 2 * get_quad_lane() + i % 2 : get_quad_lane() + i % 2 * 4);
        if (i * 8 < p_.head_dim) queries_[fragment][i / 2][i % 2] = pairs[pair];
      }
    }
  }

  __device__ __forceinline__ void multiply_keys(const Tile& tile, LeafLogits& dots) const {
#pragma unroll
    for (int step = 0; step < Tile::kStepCount; ++step) {
#pragma unroll
      for (int part = 0; part < kPartsPerLeaf; ++part) {
        uint32_t keys[4];
        tile.load(keys, part * kStep, step);
#pragma unroll
        for (int fragment = 0; fragment < kFragmentCount; ++fragment)
          device::mma_m16n8k16<Tile::kType>(dots[fragment][part], keys, queries_[fragment][step]);
      }
    }
  }

  __device__ __forceinline__ void mask_logits(const Leaf& leaf, uint32_t mapped_lanes,
                                              LeafLogits& logits) const {
#pragma unroll
    for (int i = 0; i < 2 * kFragmentCount; ++i) {
      const Span visible = leaf.row.get_token_span(p_, pipeline_.get_result_column(i / 2, i % 2).token_index);
      // Four bits for each of the lane's positions, which are eight apart.
      const auto get_mask_below = [&](int end) {
        const int count = min(max(end - leaf.position - get_quad_id() + 7, 0) / 8, 8);
        return static_cast<uint32_t>((uint64_t{1} << 4 * count) - 1);
      };
      const uint32_t mask = mapped_lanes & get_mask_below(visible.end) & ~get_mask_below(visible.begin);
#pragma unroll
      for (int row = 0; row < 2 * kPartsPerLeaf; ++row) {
        if ((mask >> 4 * row & 1) == 0) logits[i / 2][row / 2][row % 2 * 2 + i % 2] = kMasked;
      }
    }
  }

  __device__ __forceinline__ static void reduce_maxima(const LeafLogits& logits, Exponents& maxima) {
#pragma unroll
    for (int i = 0; i < 2 * kFragmentCount; ++i) {
      const auto get_maximum = [&](int part) {
        return fmaxf(logits[i / 2][part][i % 2], logits[i / 2][part][2 + i % 2]);
      };
      maxima[i / 2][i % 2] =
          fmaxf(fmaxf(get_maximum(0), get_maximum(1)), fmaxf(get_maximum(2), get_maximum(3)));
    }
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2) {
#pragma unroll
      for (int i = 0; i < 2 * kFragmentCount; ++i) {
        float& maximum = maxima[i / 2][i % 2];
        maximum = fmaxf(maximum, device::shuffle_xor(maximum, distance, kWarpSize));
      }
    }
  }

  // Turns the leaf's maxima into the chunk's running exponents, and returns whether that raised any. It waits
  // for the previous leaf even at the start of a chunk, so that no scorer gets a whole phase ahead of the
  // next.
  __device__ __forceinline__ bool pass_on_exponents(const Leaf& leaf, uint32_t parity,
                                                    Exponents& exponents) const {
#pragma unroll
    for (int i = 0; i < 2 * kFragmentCount; ++i)
      exponents[i / 2][i % 2] = floorf(fmaxf(exponents[i / 2][i % 2], kNoMaximum));
    const bool wraps = stage_index_ == 0;
    auto& previous_stage = pipeline_.get_stage((wraps ? pipeline_.plan.stage_count : stage_index_) - 1);
    previous_stage.exponents_stored.wait_for_phase(wraps ? parity ^ 1 : parity);
    bool is_raised = false;
    if ((leaf.flags & Leaf::kStartsChunk) == 0) {
#pragma unroll
      for (int i = 0; i < 2 * kFragmentCount; ++i) {
        const float previous = previous_stage.scores[i / 2].exponents[2 * get_quad_lane() + i % 2];
        is_raised |= exponents[i / 2][i % 2] > previous;
        exponents[i / 2][i % 2] = fmaxf(exponents[i / 2][i % 2], previous);
      }
    }
    __syncwarp();  // With one stage, the previous leaf's exponents are overwritten next.
    if (get_quad_id() == 0) {
#pragma unroll
      for (int i = 0; i < 2 * kFragmentCount; ++i)
        stage_.scores[i / 2].exponents[2 * get_quad_lane() + i % 2] = exponents[i / 2][i % 2];
    }
    stage_.exponents_stored.arrive();
    return device::ballot(is_raised) != 0;
  }

  __device__ __forceinline__ void store_weights(const LeafLogits& logits, const Exponents& exponents) const {
#pragma unroll
    for (int fragment = 0; fragment < kFragmentCount; ++fragment) {
#pragma unroll
      for (int row = 0; row < 2 * kPartsPerLeaf; ++row) {
        const float* pair = &logits[fragment][row / 2][row % 2 * 2];
        uint16_t* weights = stage_.scores[fragment].weights[8 * row + get_quad_id()];
        reinterpret_cast<uint32_t*>(weights)[get_quad_lane()] =
            narrow_pair<Tile::kType>(device::approximate_ex2(pair[0] - exponents[fragment][0]),
                                     device::approximate_ex2(pair[1] - exponents[fragment][1]));
      }
    }
  }

  const Pipeline& pipeline_;
  const Params& p_;
  int stage_index_;
  typename Pipeline::Stage& stage_;
  LeafCursor& cursor_;
  PagedLeaf next_;  // the leaf whose copies start next, or have started if it is the first
  LeafReader<Tile> keys_;
  LeafReader<Tile> values_;  // of the last leaf whose K was copied
  uint32_t queries_[kFragmentCount][Tile::kStepCount][2] = {};
};

}  // namespace lanecheck::kernels::attention
