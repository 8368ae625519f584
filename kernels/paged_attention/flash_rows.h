// What both variants of `flash` do with a warp's 16 rows, where a row is one query head of one token.
// Lane 4g + t holds rows g and g + 8, and columns 2t and 2t + 1 of every fragment of eight.
#pragma once

#include "kernels/paged_attention/tile.h"

namespace lanecheck::kernels::attention {

using LeafFragments = float[2 * kPartsPerLeaf][4];

// The positions that are visible to any of `tokens`.
__device__ __forceinline__ Span get_visible_union(const Paging& paging, const Sequence& sequence,
                                                  const Span& tokens) {
  if (tokens.begin >= tokens.end) return {0, 0};
  return {paging.get_visible_span(sequence, tokens.begin).begin,
          paging.get_visible_span(sequence, tokens.end - 1).end};
}

// For the leaf at `position`. Bit i of `unmapped` stands for its part i.
__device__ __forceinline__ void apply_mask(LeafFragments& logits, const Span (&row_visible)[2], int position,
                                           uint32_t unmapped) {
  if (unmapped == 0 && position >= max(row_visible[0].begin, row_visible[1].begin) &&
      position + kLeaf <= min(row_visible[0].end, row_visible[1].end)) [[likely]] {
    return;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int first_column = position + 2 * get_quad_lane();
    const Span columns{row_visible[half].begin - first_column, row_visible[half].end - first_column};
#pragma unroll
    for (int i = 0; i < 4 * kPartsPerLeaf; ++i) {
      if ((unmapped >> (i / 4) & 1) != 0 || !columns.contains(i / 2 * 8 + i % 2))
        logits[i / 2][2 * half + i % 2] = kMasked;
    }
  }
}

// The running exponents of a lane's two rows.
struct RowMaxima {
  float maximum[2] = {kNoMaximum, kNoMaximum};
  float rescale[2] = {1, 1};  // converts sums from the previous exponents

  __device__ __forceinline__ void update_maxima(const LeafFragments& logits) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float maximum_value = maximum[half];
#pragma unroll
      for (const float (&x)[4] : logits)
        maximum_value = fmaxf(maximum_value, fmaxf(x[2 * half], x[2 * half + 1]));
      maximum_value = reduce_floored_row_maximum(maximum_value);
      rescale[half] = compute_power_of_two(maximum[half] - maximum_value);
      maximum[half] = maximum_value;
    }
  }

  template <int Count>
  __device__ __forceinline__ void rescale_sums(float (&sums)[Count][4]) const {
    // An integer maximum rarely changes.
    if (device::ballot(rescale[0] != 1 || rescale[1] != 1) == 0) return;
#pragma unroll
    for (int i = 0; i < 4 * Count; ++i) sums[i / 4][i % 4] *= rescale[i % 4 / 2];
  }

  __device__ __forceinline__ void exponentiate_logits(LeafFragments& logits) const {
#pragma unroll
    for (int i = 0; i < 8 * kPartsPerLeaf; ++i)
      logits[i / 4][i % 4] = device::approximate_ex2(logits[i / 4][i % 4] - maximum[i % 4 / 2]);
  }
};

// Rounds a leaf's weights to operand A of each of its parts.
template <lc_dtype T>
__device__ __forceinline__ void narrow_weights(const LeafFragments& weights,
                                               uint32_t (&operands)[kPartsPerLeaf][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kPartsPerLeaf; ++i)
    operands[i / 4][i % 4] = narrow_pair<T>(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
}

// Also true if one of the lane's two rows has infinities of both signs.
template <int Count>
__device__ __forceinline__ bool contains_nan(const float (&sums)[Count][4], int half) {
  float total = 0;
#pragma unroll
  for (const float (&x)[4] : sums) total += x[2 * half] + x[2 * half + 1];
  return total != total;
}

// The host does not know the sequences' sizes. Their tiles of rows start here, which leaves room for each.
__host__ __device__ inline int get_first_tile(int sequence, int first_row, int rows_per_tile) {
  return first_row / rows_per_tile + sequence;
}

struct RowTile {
  Sequence sequence;
  int first_row;  // in the sequence; beyond its rows if the tile is unused
};

__device__ __forceinline__ RowTile find_row_tile(const Params& p, int tile, int rows_per_tile) {
  const auto get_start = [&](int index, int first_token) {
    return get_first_tile(index, first_token * p.group, rows_per_tile);
  };
  const Sequence sequence = p.paging.find_last_sequence(
      [&](int index, int first_token) { return get_start(index, first_token) <= tile; });
  return {sequence, (tile - get_start(sequence.index, sequence.first_token)) * rows_per_tile};
}

// For all KV heads.
inline int count_row_tiles(const Params& p, int rows_per_tile) {
  return get_first_tile(p.paging.batch, p.token_count * p.group, rows_per_tile) * p.kv_heads;
}

}  // namespace lanecheck::kernels::attention
