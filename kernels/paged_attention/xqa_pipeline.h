// A block of xqa streams one worker's leaves of one KV head through a ring buffer of stages. A single warp is
// bound by the latency of its instructions, so the warps work on different leaves and meet only in pairs:
//   Scorer       owns one stage. It copies a leaf there, and turns K into softmax weights;
//   Accumulator  visits the stages in order, and multiplies its part of V by the weights.
// The queries are the columns of the matrix unit's operand B, in fragments of eight.
#pragma once

#include "kernels/paged_attention/xqa_schedule.h"

namespace lanecheck::kernels::attention {

constexpr int kFragmentColumns = 8;

// They come first in a block, and each fragment has equally many.
__host__ __device__ constexpr int count_accumulators(int fragment_count) {
  return fragment_count == 3 ? 6 : 4;
}

// Limited by shared memory, or by the registers of the scorers.
__host__ __device__ constexpr int get_max_stage_count(int row_bytes, int fragment_count) {
  if (row_bytes > 256) return fragment_count > 2 ? 2 : 3;
  return fragment_count > (row_bytes > 128 ? 1 : 2) ? 4 : 6;
}

// One of a worker's leaves.
struct alignas(16) Leaf {
  enum Flag : uint8_t {
    kExists = 1,
    kStartsChunk = 2,
    kEndsChunk = 4,
    kEndsSegment = 8,
    kEndsRow = 16,
    kIsPartlyMasked = 32,  // for some token of the row
    kHasTokenMasks = 64,   // and the row has several tokens
    kRaisesMaximum = 128,  // of some column, within a chunk
  };

  int flags = 0;
  int chunk = 0;
  int position = 0;
  Row row{};
};

// What the scorer passes on for one fragment.
struct alignas(16) ScoreBuffer {
  uint16_t weights[kLeaf][kFragmentColumns];
  float exponents[kFragmentColumns];  // the running maxima, to which the weights are relative
};

// A stage is this, followed by a tile of K and one of V. Each barrier has one phase for each leaf.
template <int FragmentCount>
struct alignas(128) StageHeader {
  ScoreBuffer scores[FragmentCount];
  Leaf leaf;

  device::Mbarrier exponents_stored;  // for the scorer of the next leaf
  device::Mbarrier filled;            // `leaf`, the weights and V
  device::Mbarrier consumed;
};

// Shared memory holds this, followed by the stages, the accumulators' tree levels and the snapshot.
struct alignas(128) BlockHeader {
  Schedule::Scratch scratch;
};

constexpr int kMinSnapshotCapacity = 128;

// The sum is the 2,816 bytes of the documented minimum, which the choice of a kernel depends on.
static_assert(sizeof(BlockHeader) + sizeof(StageHeader<1>) + kMinSnapshotCapacity * sizeof(SequenceStart) ==
              2816);

// A query vector of a row.
struct Column {
  int token_index;  // in the row; the column is unused from the row's token_count on
  int head;
};

// What the warps of a block have in common.
template <class TileType, int FragmentCount>
struct Pipeline {
  using Tile = TileType;
  using Stage = StageHeader<FragmentCount>;
  static constexpr int kFragmentCount = FragmentCount;
  static constexpr int kAccumulatorCount = count_accumulators(FragmentCount);
  static constexpr int kStageBytes = sizeof(Stage) + 2 * Tile::kLeafBytes;
  static constexpr int kLevelBytes =  // of one level of the tree
      (FragmentCount * kFragmentColumns * Tile::kWidth + 4 * kAccumulatorCount * kWarpSize) * sizeof(float);

  const Params& p;
  const XqaPlan& plan;
  BlockHeader& header;
  int kv_head;
  int first_column;  // a KV head's columns are ordered by token and then by query head

  __device__ __forceinline__ static Pipeline make(const Params& p, const XqaPlan& plan) {
    const auto [kv_head, block] = plan.blocks_per_kv_head.divide(blockIdx.x);
    return {p, plan, *reinterpret_cast<BlockHeader*>(device::dynamic_shared()), static_cast<int>(kv_head),
            static_cast<int>(block) * FragmentCount * kFragmentColumns};
  }

  // A barrier of the block must follow. Every lane arrives, since compute-sanitizer does not see that one
  // lane's arrival after __syncwarp() orders the accesses of the others.
  __device__ __forceinline__ void initialize_barriers() const {
    if (static_cast<int>(threadIdx.x) >= plan.stage_count) return;
    Stage& stage = get_stage(static_cast<int>(threadIdx.x));
    stage.exponents_stored.initialize(kWarpSize);
    stage.filled.initialize(kWarpSize);
    stage.consumed.initialize(kAccumulatorCount * kWarpSize);
  }

  __device__ __forceinline__ Column get_column(int index) const {
    const auto [token_index, member] = plan.group.divide(first_column + index);
    return {static_cast<int>(token_index), static_cast<int>(kv_head * plan.group.get_value() + member)};
  }

  // In the results of the matrix unit, lane 4g + t has columns 2t and 2t + 1.
  __device__ __forceinline__ Column get_result_column(int fragment, int i) const {
    return get_column(fragment * kFragmentColumns + 2 * get_quad_lane() + i);
  }

  __device__ __forceinline__ Stage& get_stage(int index) const {
    return *reinterpret_cast<Stage*>(reinterpret_cast<unsigned char*>(&header + 1) + index * kStageBytes);
  }
  __device__ __forceinline__ static Stage* get_next_stage(Stage* stage) {
    return reinterpret_cast<Stage*>(reinterpret_cast<unsigned char*>(stage) + kStageBytes);
  }
  __device__ __forceinline__ Tile get_keys(Stage& stage) const {
    return {reinterpret_cast<unsigned char*>(&stage + 1), p.keys.dtype == LC_INT8};
  }
  __device__ __forceinline__ Tile get_values(Stage& stage) const {
    return get_keys(stage).offset_by_rows(kLeaf);
  }

  // Level 0 is in registers.
  __device__ __forceinline__ unsigned char* get_level(int level) const {
    return reinterpret_cast<unsigned char*>(&get_stage(plan.stage_count)) + (level - 1) * kLevelBytes;
  }
  __device__ __forceinline__ Snapshot get_snapshot() const {
    return {reinterpret_cast<SequenceStart*>(get_level(plan.shared_level_count + 1)), plan.snapshot_capacity};
  }
};

}  // namespace lanecheck::kernels::attention
