// The host's choices for a launch of xqa. The lengths are on the device, so these assume that every sequence
// fills its row of the table and has equally many new tokens. Other lengths cost time, but change no bit.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/paged_attention/xqa_accumulator.h"
#include "kernels/paged_attention/xqa_merge.h"

namespace lanecheck::kernels::attention {

constexpr int kEarlyMergeBlocks = 2;  // that fit on a multiprocessor beside a block of xqa

__host__ __device__ constexpr int count_block_threads(int fragment_count, int stage_count) {
  return (count_accumulators(fragment_count) + stage_count) * kWarpSize;
}

inline int count_mean_tokens(const Params& p) {
  return std::min(ceil_div(p.token_count, p.paging.batch), kMaxDecodeTokens);
}

struct XqaInstantiation {
  void (*kernel)(Params, XqaPlan);
  int fragment_count;
  int stage_bytes;
  int level_bytes;
  int max_stage_count;

  int get_shared_bytes(int stage_count, int level_count = 0,
                       int snapshot_capacity = kMinSnapshotCapacity) const {
    return static_cast<int>(sizeof(BlockHeader) + snapshot_capacity * sizeof(SequenceStart)) +
           stage_count * stage_bytes + level_count * level_bytes;
  }
};

class XqaConfiguration {
 public:
  XqaConfiguration(const Params& p, const Resources& resources, const XqaInstantiation& instantiation)
      : p_(p),
        resources_(resources),
        instantiation_(instantiation),
        row_count_(ceil_div(p.token_count, count_mean_tokens(p))),
        row_leaves_(std::max(ceil_div(p.capacity, kLeaf), 1)),
        chunk_leaves_(ceil_div(row_leaves_, kMaxChunks)) {
    constexpr int kPrefetchedBytes = 64 << 10;  // for each multiprocessor
    // One multiprocessor reads this in about 4 µs, which bounds the imbalance. More columns make a cut
    // dearer.
    constexpr int kMaxGranuleBytesPerFragment = 256 << 10;
    const int mean_tokens = count_mean_tokens(p);
    const int block_columns = instantiation.fragment_count * kFragmentColumns;
    const int blocks_per_kv_head = ceil_div(mean_tokens * p.group, block_columns);
    const int max_row_tokens =
        mean_tokens > 1 ? std::min(blocks_per_kv_head * block_columns / p.group, kMaxDecodeTokens) : 1;
    plan_ = {
        .worker_count = Divisor(choose_worker_count(p.kv_heads * blocks_per_kv_head)),
        .group = Divisor(p.group),
        .blocks_per_kv_head = Divisor(blocks_per_kv_head),
        .max_row_tokens = max_row_tokens,
        .max_granule_leaves = kMaxGranuleBytesPerFragment * instantiation.fragment_count / get_leaf_bytes(),
        .slot_floats = max_row_tokens * p.count_q_heads() * count_partial_floats(p.head_dim),
        .prefetched_leaf_count = ceil_div(kPrefetchedBytes, get_leaf_pair_bytes(p))};
    allot_shared_memory();
  }

  const XqaInstantiation& get_instantiation() const { return instantiation_; }
  const XqaPlan& get_plan() const { return plan_; }

  // Enough that each thread has one tree, since a second takes as long again. There must be a cut.
  int choose_merge_blocks_per_cut() const {
    constexpr int kMaxBlocksPerMultiprocessor = 8;
    constexpr int kBlockPercent = 150;  // for rows that are longer than the others
    const uint32_t granule_chunks =
        std::max(std::min(count_share_leaves(), plan_.max_granule_leaves) / chunk_leaves_, 1);
    const int input_count =
        ceil_div(row_leaves_, chunk_leaves_ * static_cast<int>(std::bit_floor(granule_chunks)));
    const int64_t lane_count = std::bit_ceil<uint32_t>(ceil_div(input_count, Merger::kInputsPerLane));
    const int tree_count = plan_.max_row_tokens * p_.count_q_heads() * p_.head_dim / Merger::kChannelsPerTree;
    const int64_t blocks_per_row =
        lane_count * ceil_div(tree_count, Merger::kThreadCount) * kBlockPercent / 100;
    const int cuts_per_row = std::max(get_worker_count() / row_count_ - 1, 1);
    const int max_count =
        std::max(kMaxBlocksPerMultiprocessor * resources_.multiprocessors / (get_worker_count() - 1), 1);
    return static_cast<int>(std::min<int64_t>(ceil_div(blocks_per_row, cuts_per_row), max_count));
  }

 private:
  int get_worker_count() const { return static_cast<int>(plan_.worker_count.get_value()); }
  int get_head_bytes() const { return p_.head_dim * get_element_bytes(p_.keys.dtype); }
  int get_leaf_bytes() const { return 2 * kLeaf * get_head_bytes(); }  // of K and V
  int count_share_leaves() const { return ceil_div(row_count_ * row_leaves_, get_worker_count()); }

  // A count that divides the rows evenly leaves fewer partial sums. That is worth a few idle multiprocessors.
  int choose_worker_count(int blocks_per_worker) const {
    constexpr int kMinBusyPercent = 85;
    if (resources_.splits > 0) return std::min(resources_.splits, XqaPlan::kMaxWorkers);
    const int max_count = std::max(resources_.multiprocessors / blocks_per_worker, 1);
    const int even_count = row_count_ <= max_count ? max_count / row_count_ * row_count_
                                                   : ceil_div(row_count_, ceil_div(row_count_, max_count));
    const int count = 100 * even_count >= kMinBusyPercent * max_count ? even_count : max_count;
    return std::min(count, row_count_ * std::min(row_leaves_, kMaxChunks));
  }

  // No more than a share can use, so that a small launch leaves room for the next one to start early.
  int count_useful_stages() const {
    const int share_leaves = count_share_leaves() + 1;  // since it is rounded to granules
    const bool heads_share_lines = p_.kv_heads > 1 && p_.keys.head_stride < p_.keys.token.stride &&
                                   get_head_bytes() % device::kLineBytes != 0;
    // More fragments are limited by their instructions instead.
    if (!heads_share_lines || instantiation_.fragment_count > 2) return share_leaves;
    // With more in flight, the blocks of neighbouring heads drift apart, and each fetches the line from
    // memory.
    const int max_bytes = share_leaves > 2 * instantiation_.max_stage_count ? 96 << 10 : 128 << 10;
    return std::min(share_leaves, ceil_div(max_bytes, get_leaf_pair_bytes(p_)));
  }

  // Of those above the lowest, which is in registers.
  int count_useful_levels() const {
    const int share_leaves = count_share_leaves();
    const uint32_t max_pending_chunks = share_leaves >= row_leaves_ ? (row_leaves_ - 1) / chunk_leaves_
                                                                    : ceil_div(share_leaves, chunk_leaves_);
    return std::clamp<int>(std::bit_width(max_pending_chunks), 1, kTreeLevels) - 1;
  }

  // Enough stages for the latency of memory come first, then the levels of the tree, further stages, and a
  // snapshot of the whole batch.
  void allot_shared_memory() {
    constexpr int kSystemBytes = 1024 + 128;  // of each block, with its rounding
    constexpr int kMergeBytes = kEarlyMergeBlocks * (sizeof(Merger::Scratch) + kSystemBytes);
    constexpr int kMinBytesInFlight = 128 << 10;
    const auto& [kernel, fragment_count, stage_bytes, level_bytes, max_stage_count] = instantiation_;
    int free_bytes =
        static_cast<int>(resources_.shared_bytes) - kMergeBytes - instantiation_.get_shared_bytes(0);
    const int fitting_count =
        std::max((free_bytes - count_useful_levels() * level_bytes) / stage_bytes,
                 std::min(free_bytes / stage_bytes, ceil_div(kMinBytesInFlight, get_leaf_bytes())));
    plan_.stage_count = std::clamp(std::min(fitting_count, count_useful_stages()), 1, max_stage_count);
    free_bytes = std::max(free_bytes - plan_.stage_count * stage_bytes, 0);
    plan_.shared_level_count = std::min(free_bytes / level_bytes, count_useful_levels());
    free_bytes -= plan_.shared_level_count * level_bytes;
    plan_.snapshot_capacity = std::min(
        p_.paging.batch, kMinSnapshotCapacity + free_bytes / static_cast<int>(sizeof(SequenceStart)));
  }

  const Params& p_;
  const Resources& resources_;
  XqaInstantiation instantiation_;
  int row_count_;
  int row_leaves_;
  int chunk_leaves_;
  XqaPlan plan_;
};

}  // namespace lanecheck::kernels::attention
