// The shared memory through which the producer warps of Hopper's `flash` feed its consumer warpgroups.
#pragma once

#include "kernels/device/cuda/wgmma.h"
#include "kernels/paged_attention/flash_rows.h"

namespace lanecheck::kernels::attention::hopper {

constexpr int kWarpgroupWarpCount = device::kWarpgroupSize / kWarpSize;
constexpr int kWarpgroupRows = kWarpgroupWarpCount * kStep;
constexpr int kPanelChannels = device::kSwizzleBytes / 2;

struct Launch {
  CUtensorMap queries;  // (kv_heads, tokens, group, D)
  CUtensorMap keys;     // (pages, kv_heads, S, D)
  CUtensorMap values;
  Divisor group;
  int consumer_count;  // warpgroups
  int tile_tokens;
  int tile_count;
  int box_rows;        // positions in one copy, which stays inside a page
  int* claimed_tiles;  // beyond the first of each block
};

// Some or all tokens of a tile of rows.
struct WorkItem {
  Sequence sequence;
  int kv_head;
  Span tile_tokens;
  Span tokens;

  __device__ __forceinline__ int count_tokens() const { return tokens.end - tokens.begin; }
};

template <int Size>
struct RingBarriers {
  device::Mbarrier full[Size];
  device::Mbarrier empty[Size];

  __device__ __forceinline__ void initialize(int release_count) {
    for (device::Mbarrier& barrier : full) barrier.initialize(1);
    for (device::Mbarrier& barrier : empty) barrier.initialize(release_count);
  }
};

// One warp's position in a ring buffer that one warp writes and several read.
template <int Size>
class RingCursor {
 public:
  __device__ __forceinline__ explicit RingCursor(RingBarriers<Size>& barriers) : barriers_(barriers) {}

  __device__ __forceinline__ int get_index() const { return index_; }
  __device__ __forceinline__ device::Mbarrier& get_full_barrier() const { return barriers_.full[index_]; }
  __device__ __forceinline__ void wait_until_full() const { get_full_barrier().wait_for_phase(parity_); }
  __device__ __forceinline__ void wait_until_empty() const {
    barriers_.empty[index_].wait_for_phase(parity_ ^ 1);
  }

  __device__ __forceinline__ void advance_index() {
    if (++index_ < Size) return;
    index_ = 0;
    parity_ ^= 1;
  }

  // For an entry that the warp wrote with ordinary stores.
  __device__ __forceinline__ void publish_entry() { arrive_and_advance(get_full_barrier()); }
  // One release for the warp.
  __device__ __forceinline__ void release_entry() { arrive_and_advance(barriers_.empty[index_]); }

  // compute-sanitizer does not order a lane's loads before another lane's release, despite __syncwarp().
  __device__ __forceinline__ void release_entry_per_lane() {
    barriers_.empty[index_].arrive();
    advance_index();
  }

  // An entry must be full before its release counts for it.
  __device__ __forceinline__ void skip_entry() {
    wait_until_full();
    release_entry();
  }

 private:
  __device__ __forceinline__ void arrive_and_advance(device::Mbarrier& barrier) {
    __syncwarp();
    if (get_lane_id() == 0) barrier.arrive();
    advance_index();
  }

  RingBarriers<Size>& barriers_;
  int index_ = 0;
  uint32_t parity_ = 0;
};

// kPanelChannels channels of Rows rows, in the layout of a tensor copy.
template <int Rows>
struct alignas(8 * device::kSwizzleBytes) Panel {
  uint4 rows[Rows][device::kSwizzleBytes / sizeof(uint4)];
};

// Rows have room for Width channels. Copies pad a narrower head with zeros, which change no sum.
template <int Width>
struct Pipeline {
  static constexpr int kWidth = Width;
  static constexpr int kPanelCount = Width / kPanelChannels;
  // Registers limit the consumers, and shared memory the stages.
  static constexpr int kMaxConsumerCount = Width == 256 ? 2 : Width == 128 ? 3 : 4;
  static constexpr int kStageCount = Width == 256 ? 2 : Width == 128 ? 3 : 6;
  static constexpr int kQueryStageCount = Width == 256 ? 1 : 2;
  static constexpr int kItemCount = 2;
  static constexpr int kThreadCount = (1 + kMaxConsumerCount) * device::kWarpgroupSize;

  Panel<kMaxConsumerCount * kWarpgroupRows> queries[kQueryStageCount][kPanelCount];
  Panel<kLeaf> keys[kStageCount][kPanelCount];
  // The last panel holds ones, so that one product gives a row's numerators and its denominator.
  Panel<kLeaf> values[kStageCount][kPanelCount + 1];
  uint32_t unmapped_parts[kStageCount];  // of the keys
  WorkItem items[kItemCount];
  int has_nan[kItemCount];
  RingBarriers<kItemCount> item_barriers;
  RingBarriers<kQueryStageCount> query_barriers;
  RingBarriers<kStageCount> key_barriers;
  RingBarriers<kStageCount> value_barriers;
  device::Mbarrier boundary_barrier;  // for values that the producer changes after their copy

  // By the whole block.
  __device__ __forceinline__ void initialize(int consumer_count, uint32_t pair_of_ones) {
    if (threadIdx.x == 0) {
      const int consumer_warp_count = consumer_count * kWarpgroupWarpCount;
      item_barriers.initialize((consumer_warp_count + 1) * kWarpSize);
      query_barriers.initialize(consumer_warp_count);
      key_barriers.initialize(consumer_warp_count);
      value_barriers.initialize(consumer_warp_count);
      boundary_barrier.initialize(1);
    }
    if (threadIdx.x < kItemCount) {
      items[threadIdx.x] = {};
      has_nan[threadIdx.x] = 0;
    }
    // No copy writes the rows after a tile's last whole token.
    fill_words(queries, 0);
    for (auto& stage : values) fill_words(stage[kPanelCount], pair_of_ones);
    device::fence_async_proxy();
    __syncthreads();
  }

  // Calls process(item, index) for each item. The scheduler ends with an empty item in every entry.
  template <class Process>
  __device__ __forceinline__ void read_items(Process process) {
    RingCursor cursor(item_barriers);
    for (int empty_count = 0; empty_count < kItemCount; cursor.release_entry_per_lane()) {
      cursor.wait_until_full();
      const WorkItem& item = items[cursor.get_index()];
      empty_count = broadcast_in_warp(item.count_tokens()) == 0 ? empty_count + 1 : 0;
      if (empty_count == 0) process(item, cursor.get_index());
    }
  }

 private:
  template <class Array>
  __device__ __forceinline__ static void fill_words(Array& array, uint32_t word) {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < sizeof array / sizeof(uint4); i += kThreadCount)
      reinterpret_cast<uint4*>(&array)[i] = {word, word, word, word};
  }
};

}  // namespace lanecheck::kernels::attention::hopper
