// The warps of xqa that sum the weighted values. Each takes some channels of one fragment, with V^T as
// operand A. Chunks are added in a binary tree on their index, so no schedule changes a bit.
#pragma once

#include "kernels/paged_attention/xqa_pipeline.h"

namespace lanecheck::kernels::attention {

// Lane 4g + t sums columns 2t and 2t + 1, for rows g and g + 8 of each of its warp's steps.
template <class Pipeline>
class Accumulator {
 public:
  __device__ __forceinline__ Accumulator(const Pipeline& pipeline, int warp)
      : pipeline_(pipeline),
        p_(pipeline.p),
        fragment_(warp / kWarpsPerFragment),
        first_step_(warp % kWarpsPerFragment * kStepCount) {}

  __device__ __forceinline__ void run() {
    SpilledLevels spilled;
    Stage* const first_stage = &pipeline_.get_stage(0);
    Stage* const end_stage = &pipeline_.get_stage(pipeline_.plan.stage_count);
#pragma unroll 1
    for (uint32_t parity = 0;; parity ^= 1) {
#pragma unroll 1
      for (Stage* stage = first_stage; stage != end_stage; stage = Pipeline::get_next_stage(stage)) {
        stage->filled.wait_for_phase(parity);
        const Leaf leaf = stage->leaf;
        if (!accumulate_leaf(leaf, pipeline_.get_values(*stage), stage->scores[fragment_])) return;
        stage->consumed.arrive();
        if ((leaf.flags & Leaf::kEndsChunk) != 0) finish_chunk(leaf, spilled);
      }
    }
  }

 private:
  using Tile = typename Pipeline::Tile;
  using Stage = typename Pipeline::Stage;
  static constexpr lc_dtype kType = Tile::kType;
  static constexpr int kWarpsPerFragment = Pipeline::kAccumulatorCount / Pipeline::kFragmentCount;
  static constexpr int kStepCount = Tile::kStepCount / kWarpsPerFragment;
  static constexpr int kThreadCount = Pipeline::kAccumulatorCount * kWarpSize;

  // In the order of the matrix unit's results: element i belongs to column i % 2.
  struct alignas(16) Sums {
    float values[kStepCount][4] = {};
    float weights[2] = {};
    float maxima[2] = {kNoMaximum, kNoMaximum};

    // As Partial::raise_maximum.
    __device__ __forceinline__ void raise_maxima(float even, float odd) {
      const float factors[2] = {compute_power_of_two(maxima[0] - even),
                                compute_power_of_two(maxima[1] - odd)};
      maxima[0] = even;
      maxima[1] = odd;
#pragma unroll
      for (int i = 0; i < 2; ++i) weights[i] *= factors[i];
#pragma unroll
      for (int i = 0; i < 4 * kStepCount; ++i) values[i / 4][i % 4] *= factors[i % 2];
    }

    __device__ __forceinline__ void add(Sums other) {
      raise_maxima(fmaxf(maxima[0], other.maxima[0]), fmaxf(maxima[1], other.maxima[1]));
      other.raise_maxima(maxima[0], maxima[1]);
#pragma unroll
      for (int i = 0; i < 2; ++i) weights[i] += other.weights[i];
#pragma unroll
      for (int i = 0; i < 4 * kStepCount; ++i) values[i / 4][i % 4] += other.values[i / 4][i % 4];
    }
  };

  static_assert(sizeof(Sums) * kThreadCount == Pipeline::kLevelBytes);

  // The levels for which shared memory has no room. Local memory is slow while the cache streams past, but
  // each level is written half as often as the one below.
  union SpilledLevels {
    Sums at[kTreeLevels - 1];

    __device__ __forceinline__ SpilledLevels() {}  // leaves them uninitialised
  };

  __device__ __forceinline__ int get_channel(int step, int half) const {
    return Tile::get_channel(first_step_ + step, half, get_quad_id());
  }

  // Returns false if the leaf does not exist. A branch costs as much as a dozen instructions, so the common
  // case has only one.
  __device__ __forceinline__ bool accumulate_leaf(const Leaf& leaf, const Tile& tile,
                                                  const ScoreBuffer& scores) {
    const auto load_exponents = [&] {
      return reinterpret_cast<const float2*>(scores.exponents)[get_quad_lane()];
    };
    if ((leaf.flags & (Leaf::kExists | Leaf::kRaisesMaximum | Leaf::kHasTokenMasks)) != Leaf::kExists) {
      if (leaf.flags == 0) return false;
      const float2 exponents = load_exponents();
      sums_.raise_maxima(exponents.x, exponents.y);
      if ((leaf.flags & Leaf::kHasTokenMasks) != 0) {
        accumulate_by_token(leaf, tile, scores);
        return true;
      }
    }
    const float2 exponents = load_exponents();
    sums_.maxima[0] = exponents.x;
    sums_.maxima[1] = exponents.y;
    float totals[4] = {sums_.weights[0], sums_.weights[1], 0, 0};
    tile.dispatch_format([&](const Tile& typed_tile) {
#pragma unroll
      for (int part = 0; part < kPartsPerLeaf; ++part) {
        uint32_t weights[2];
        add_weights(weights, scores, part, totals);
#pragma unroll
        for (int step = 0; step < kStepCount; ++step) {
          uint32_t values[4];
          typed_tile.load_transposed(values, part * kStep, first_step_ + step);
          device::mma_m16n8k16<kType>(sums_.values[step], values, weights);
        }
      }
    });
    sums_.weights[0] = totals[0];
    sums_.weights[1] = totals[1];
    return true;
  }

  // Loads the weights of 16 positions, and adds them to the denominators in `totals`.
  __device__ __forceinline__ static void add_weights(uint32_t (&weights)[2], const ScoreBuffer& scores,
                                                     int part, float (&totals)[4]) {
    constexpr uint32_t kOnes = kPairOfOnes<kType>;
    device::ldmatrix_x2_trans(weights, scores.weights[part * kStep + get_lane_id() % kStep]);
    device::mma_m16n8k16<kType>(totals, {kOnes, kOnes, kOnes, kOnes}, weights);
  }

  // A weight of zero does not hide a NaN in V. So where the tokens' masks differ, each token has a product of
  // its own, with its masked values set to zero.
  __device__ __forceinline__ void accumulate_by_token(const Leaf& leaf, const Tile& tile,
                                                      const ScoreBuffer& scores) {
    const int first_token = pipeline_.get_column(fragment_ * kFragmentColumns).token_index;
    const int end_token = min(pipeline_.get_column((fragment_ + 1) * kFragmentColumns - 1).token_index + 1,
                              leaf.row.token_count);
    const Span common = leaf.row.get_common_span(p_);
#pragma unroll 1
    for (int part = 0; part < kPartsPerLeaf; ++part) {
      const int position = leaf.position + part * kStep;
      const bool is_common = common.begin <= position && position + kStep <= common.end;
      uint32_t weights[2];
      float totals[4] = {sums_.weights[0], sums_.weights[1], 0, 0};
      add_weights(weights, scores, part, totals);
      sums_.weights[0] = totals[0];
      sums_.weights[1] = totals[1];
#pragma unroll 1
      for (int token_index = first_token; token_index < (is_common ? first_token + 1 : end_token);
           ++token_index) {
        const Span visible = is_common ? common : leaf.row.get_token_span(p_, token_index);
        if (!visible.overlaps(position, kStep)) continue;
        uint32_t masks[2];
        bool is_updated[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int first = position + i * 8 + 2 * get_quad_lane();
          masks[i] =
              (visible.contains(first) ? 0xffffU : 0) | (visible.contains(first + 1) ? 0xffff0000U : 0);
          is_updated[i] = is_common || pipeline_.get_result_column(fragment_, i).token_index == token_index;
        }
#pragma unroll
        for (int step = 0; step < kStepCount; ++step) {
          uint32_t values[4];
          tile.load_transposed(values, part * kStep, first_step_ + step);
#pragma unroll
          for (int i = 0; i < 4; ++i) values[i] &= masks[i / 2];
          float (&sums)[4] = sums_.values[step];
          float updated[4] = {sums[0], sums[1], sums[2], sums[3]};
          device::mma_m16n8k16<kType>(updated, values, weights);
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[i] = is_updated[i % 2] ? updated[i] : sums[i];
        }
      }
    }
  }

  __device__ __forceinline__ Sums& get_shared_level(int level) const {
    return reinterpret_cast<Sums*>(pipeline_.get_level(level))[threadIdx.x];
  }

  // Each memory has its own branch, since an address that may be in either is slow.
  __device__ __forceinline__ Sums load_left_child(int level, const SpilledLevels& spilled) const {
    if (level <= pipeline_.plan.shared_level_count) return get_shared_level(level);
    return spilled.at[level - 1];
  }

  // Carries the chunk up the tree until it is a left child whose sibling is pending, a right child whose
  // sibling another worker shares, or the root.
  __device__ __forceinline__ void finish_chunk(const Leaf& leaf, SpilledLevels& spilled) {
    const int ends_segment = leaf.flags & Leaf::kEndsSegment;
    if (((leaf.chunk & 1) | ends_segment) == 0) {
      lowest_level_ = sums_;
      pending_levels_ |= 1;
      sums_ = {};
      return;
    }
    // At the end of a row, a left child has no sibling.
    const int carried_levels =
        pending_levels_ | ((leaf.flags & Leaf::kEndsRow) != 0 ? ~leaf.chunk & (kMaxChunks - 1) : 0);
    const int height = __ffs(~carried_levels) - 1;
    if ((pending_levels_ & 1) != 0) sums_.add(lowest_level_);
    pending_levels_ &= ~1;
#pragma unroll 1
    for (; (pending_levels_ & carried_levels & ~(carried_levels + 1)) != 0;
         pending_levels_ &= pending_levels_ - 1)
      sums_.add(load_left_child(31 - __clz(pending_levels_ & -pending_levels_), spilled));
    if (((leaf.chunk >> height & 1) | ends_segment) == 0) {
      if (height <= pipeline_.plan.shared_level_count) {
        get_shared_level(height) = sums_;
      } else {
        spilled.at[height - 1] = sums_;
      }
      pending_levels_ |= 1 << height;
    } else if (height == kTreeLevels) {
      store_row(leaf.row);
    } else {
      store_subtrees(leaf, height, spilled);
    }
    sums_ = {};
  }

  // For the merge kernel: first the subtree of this height in sums_, then the pending left children above it.
  __device__ __forceinline__ void store_subtrees(const Leaf& leaf, int height, const SpilledLevels& spilled) {
    int chunk = leaf.chunk;
#pragma unroll 1
    while (true) {
      store_partial_sums(leaf.row, XqaPlan::get_slot(static_cast<int>(blockIdx.y), chunk, height));
      if (pending_levels_ == 0) return;
      height = __ffs(pending_levels_) - 1;
      pending_levels_ ^= 1 << height;
      chunk ^= 1 << height;
      sums_ = load_left_child(height, spilled);
    }
  }

  // Calls visitor(channel, sum) for this lane's channels of its column i that lie within the head.
  template <class Visitor>
  __device__ __forceinline__ void for_each_channel(int i, Visitor visitor) const {
#pragma unroll
    for (int row = 0; row < 2 * kStepCount; ++row) {
      const int channel = get_channel(row / 2, row % 2);
      if (channel < p_.head_dim) visitor(channel, sums_.values[row / 2][row % 2 * 2 + i]);
    }
  }

  __device__ __forceinline__ void store_partial_sums(const Row& row, int slot) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Column column = pipeline_.get_result_column(fragment_, i);
      if (column.token_index >= row.token_count) continue;
      float* stored = pipeline_.plan.get_partial(p_, slot, column.token_index, column.head);
      for_each_channel(i, [&](int channel, float sum) { stored[channel] = sum; });
      // A sector that is only partly written would be read from memory.
      if (first_step_ == 0 && get_quad_id() < kSectorFloats / 2)
        reinterpret_cast<float2*>(stored + p_.head_dim)[get_quad_id()] =
            make_float2(sums_.maxima[i], sums_.weights[i]);
    }
  }

  __device__ __forceinline__ void store_row(const Row& row) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Column column = pipeline_.get_result_column(fragment_, i);
      if (column.token_index >= row.token_count) continue;
      const float factor = compute_normalizer<kType>(p_, column.head, sums_.maxima[i], sums_.weights[i]);
      uint16_t* out = p_.output.get_row(row.token + column.token_index, column.head);
      for_each_channel(i, [&](int channel, float sum) {
        const float scale = Tile::kQuantized ? p_.value_scales.get(pipeline_.kv_head, channel) : 1.0F;
        out[channel] = static_cast<uint16_t>(narrow_pair<kType>(sum * factor * scale, 0.0F));
      });
    }
  }

  const Pipeline& pipeline_;
  const Params& p_;
  int fragment_;
  int first_step_;
  Sums sums_;
  Sums lowest_level_;
  int pending_levels_ = 0;  // a bit for each level that holds a left child
};

}  // namespace lanecheck::kernels::attention
