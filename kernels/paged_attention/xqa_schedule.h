// Work distribution over xqa's blocks. With the leaves of all rows concatenated, each worker has an equal
// share. A row that crosses the end of a share is cut between two subtrees of its chunks.
#pragma once

#include "kernels/paged_attention/tile.h"

namespace lanecheck::kernels::attention {

constexpr int kTreeLevels = 6;
constexpr int kMaxChunks = 1 << kTreeLevels;

// What the host chooses for a launch. None of it changes a bit of the result.
struct XqaPlan {
  Divisor worker_count;
  Divisor group;               // query heads per KV head
  Divisor blocks_per_kv_head;  // of one worker; each has other columns
  int max_row_tokens;
  int max_granule_leaves;
  int slot_floats;                // in `partials`
  int stage_count = 0;            // in the ring buffer; each has a tile of K and one of V
  int shared_level_count = 0;     // levels of the tree in shared memory
  int snapshot_capacity = 0;      // in sequences
  int prefetched_leaf_count = 0;  // before the previous kernel ends
  float* partials = nullptr;  // (workers * kSlotsPerWorker, max_row_tokens, q_heads, count_partial_floats)

  static constexpr int kMaxWorkers = 1 << 15;  // so that a product of two worker indices fits an int

  // A worker stores its maximal subtrees of split rows: at each height, at most a right child of its first
  // row and a left child of its last.
  static constexpr int kSlotsPerWorker = 2 * kTreeLevels;

  // `chunk` is any chunk of the subtree.
  __device__ __forceinline__ static int get_slot(int worker, int chunk, int height) {
    return worker * kSlotsPerWorker + 2 * height + (chunk >> height & 1);
  }

  __device__ __forceinline__ float* get_partial(const Params& p, int slot, int token_index, int head) const {
    return partials + (token_index * p.count_q_heads() + head) * count_partial_floats(p.head_dim) +
           uint64_t{static_cast<uint32_t>(slot)} * static_cast<uint32_t>(slot_floats);
  }
};

__device__ __forceinline__ int count_chunk_leaves(const Span& visible) {
  return ceil_div(visible.count_leaves(), kMaxChunks);
}

// The first new token of a sequence.
struct SequenceStart {
  int token;
  int position;
  int length;  // of the sequence

  // Confined to the table and the query, so that it may be loaded from lengths that are still being written.
  __device__ __forceinline__ static SequenceStart load(const Params& p, int sequence_index) {
    const Sequence sequence = p.paging.get_sequence(sequence_index);
    const int length = min(max(sequence.length, 0), p.capacity);
    return {sequence.first_token, length - min(max(sequence.new_tokens, 0), p.token_count), length};
  }
};

// Consecutive tokens of a sequence whose chunks have the same boundaries, so that one pass over the cache
// serves them all. The last leaf or chunk may be masked for the earlier tokens, which changes no sum.
struct Row {
  int sequence;
  int token;        // the first
  int position;     // of `token`
  int length;       // of the sequence
  int token_count;  // 0 past the end of the sequence

  // An empty row, which precedes the sequence's first.
  __device__ __forceinline__ static Row make_start(int sequence, const SequenceStart& start) {
    return {sequence, start.token, start.position, start.length, 0};
  }

  __device__ __forceinline__ bool ends_sequence() const { return position + token_count == length; }

  // Becomes the next row of its sequence.
  __device__ __forceinline__ void advance(const Params& p, int max_tokens) {
    token += token_count;
    position += token_count;
    token_count = min(max_tokens, length - position);
#pragma unroll 1
    for (; token_count > 1; --token_count) {
      const Span first = get_token_span(p, 0);
      const Span last = get_token_span(p, token_count - 1);
      if (first.get_first_leaf() == last.get_first_leaf() &&
          count_chunk_leaves(first) == count_chunk_leaves(last))
        break;
    }
  }

  __device__ __forceinline__ Span get_token_span(const Params& p, int token_index) const {
    return p.paging.get_visible_span({sequence, 0, length - position, length}, token_index);
  }

  // The positions that are visible to any of the tokens.
  __device__ __forceinline__ Span get_union_span(const Params& p) const {
    return {get_token_span(p, 0).begin, get_token_span(p, token_count - 1).end};
  }

  // The positions that are visible to all of the tokens.
  __device__ __forceinline__ Span get_common_span(const Params& p) const {
    return {get_token_span(p, token_count - 1).begin, get_token_span(p, 0).end};
  }
};

// The subtrees of one height, between which a row may be cut. Larger ones balance the workers less well, but
// leave fewer partial sums. A granule belongs to the share that contains its middle leaf.
struct Granules {
  int row_leaf_count;
  int height;
  int leaf_count;  // of each but the last

  __device__ __forceinline__ Granules(const Span& visible, int share_leaves, int max_granule_leaves)
      : row_leaf_count(visible.count_leaves()) {
    const int max_leaves = min(share_leaves, max_granule_leaves);
    const int chunk_leaves = count_chunk_leaves(visible);
    height = min(max(__clz(chunk_leaves) - __clz(max_leaves), 0), kTreeLevels);
    if (height > 0 && chunk_leaves << height > max_leaves) --height;
    leaf_count = chunk_leaves << height;
    if (is_doubling_free(share_leaves)) {
      ++height;
      leaf_count *= 2;
    }
  }

  // Whether some workers would get two granules, but none would get two of twice the size. Small ones stay,
  // since idle multiprocessors then cost more than partial sums do.
  __device__ __forceinline__ bool is_doubling_free(int share_leaves) const {
    constexpr int kMaxSmallLeaves = 16;
    const int doubled = 2 * leaf_count;
    if (leaf_count <= kMaxSmallLeaves || share_leaves <= leaf_count || row_leaf_count <= doubled)
      return false;
    const int last_leaf_count = (row_leaf_count - 1) % doubled + 1;
    return (doubled + last_leaf_count) / 2 >= share_leaves;
  }

  __device__ __forceinline__ int get_middle_leaf(int granule) const {
    return min(granule * leaf_count + (leaf_count - 1) / 2, row_leaf_count - 1);
  }

  // The number of granules whose middle leaf is below `leaf`.
  __device__ __forceinline__ int count_before(int leaf) const {
    const int dividend =
        leaf < row_leaf_count ? max(leaf, 0) + leaf_count / 2 : row_leaf_count + leaf_count - 1;
    return static_cast<int>(static_cast<uint32_t>(dividend) / static_cast<uint32_t>(leaf_count));
  }
};

// A copy in shared memory of what a search has read, so that the search can be validated.
struct Snapshot {
  SequenceStart* starts = nullptr;
  int capacity = 0;  // the snapshot is unused if the batch is larger
};

// Iterates over the rows that overlap one worker's share.
class Schedule {
 public:
  static constexpr int kThreadCount = 128;  // that scan the batch

  struct Scratch {
    int warp_leaf_counts[kThreadCount / kWarpSize];
    int sequence;
    int sequence_start;
  };

  __device__ __forceinline__ Schedule(const Params& p, const XqaPlan& plan, Scratch& scratch,
                                      const Snapshot& snapshot = {})
      : p_(p), plan_(plan), scratch_(scratch), snapshot_(snapshot) {}

  // The whole block, of at least kThreadCount threads, must call it.
  __device__ __forceinline__ void restart(int worker) {
    const int sequences_per_thread = ceil_div(p_.paging.batch, kThreadCount);
    const int first = static_cast<int>(threadIdx.x) * sequences_per_thread;
    const int thread_leaves = count_leaves(first, min(first + sequences_per_thread, p_.paging.batch));
    const int thread_start = scan_leaf_counts(thread_leaves);

    const auto [quotient, remainder] = plan_.worker_count.divide(total_leaf_count_);
    const auto get_share_begin = [&, quotient = quotient, remainder = remainder](int index) {
      return static_cast<int>(index * quotient + plan_.worker_count.divide(index * remainder).quotient);
    };
    share_ = {get_share_begin(worker), get_share_begin(worker + 1)};
    max_share_leaves_ = static_cast<int>(quotient) + (remainder > 0 ? 1 : 0);
    if (Span{thread_start, thread_start + thread_leaves}.contains(share_.begin)) {
      scratch_.sequence = first;
      scratch_.sequence_start = thread_start;
    }
    __syncthreads();
    // With no leaf at all, no thread has stored these.
    row_ = Row::make_start(total_leaf_count_ > 0 ? scratch_.sequence - 1 : 0, {});
    row_leaves_.end = total_leaf_count_ > 0 ? scratch_.sequence_start : 0;
  }

  // If the first kThreadCount threads all get true, restart() would give the same result as it did.
  __device__ __forceinline__ bool is_current() const {
    if (!has_snapshot()) return false;
    bool is_equal = true;
#pragma unroll 1
    for (int sequence = static_cast<int>(threadIdx.x); sequence < p_.paging.batch; sequence += kThreadCount) {
      const SequenceStart start = SequenceStart::load(p_, sequence);
      const SequenceStart& stored = snapshot_.starts[sequence];
      is_equal &=
          start.token == stored.token && start.position == stored.position && start.length == stored.length;
    }
    return is_equal;
  }

  // Returns false if the share has no further row.
  __device__ __forceinline__ bool advance_row() {
#pragma unroll 1
    while (row_leaves_.end < share_.end) {
      if (row_.ends_sequence()) {
        const int sequence = row_.sequence + 1;
        if (static_cast<uint32_t>(sequence) >= static_cast<uint32_t>(p_.paging.batch)) break;
        row_ = Row::make_start(
            sequence, has_snapshot() ? snapshot_.starts[sequence] : SequenceStart::load(p_, sequence));
      }
      row_.advance(p_, plan_.max_row_tokens);
      if (row_.token_count == 0) continue;
      row_leaves_ = {row_leaves_.end, row_leaves_.end + row_.get_union_span(p_).count_leaves()};
      if (row_leaves_.end > share_.begin) return true;
    }
    return false;
  }

  // A *segment* is the worker's chunks of one row. Returns the positions of its leaves, or {0, 0} after the
  // last.
  __device__ __forceinline__ Span find_next_segment() {
#pragma unroll 1
    while (advance_row()) {
      const Span visible = row_.get_union_span(p_);
      Span leaves{0, visible.count_leaves()};
      if (row_leaves_.begin < share_.begin || row_leaves_.end > share_.end) {
        const Granules granules = get_granules();
        const int first = granules.count_before(share_.begin - row_leaves_.begin);
        const int end = granules.count_before(share_.end - row_leaves_.begin);
        leaves = {first * granules.leaf_count, min(end * granules.leaf_count, leaves.end)};
      }
      const int origin = visible.get_first_leaf();
      if (leaves.begin < leaves.end) return {(origin + leaves.begin) * kLeaf, (origin + leaves.end) * kLeaf};
    }
    return {};
  }

  __device__ __forceinline__ const Row& get_row() const { return row_; }

  __device__ __forceinline__ Granules get_granules() const {
    return {row_.get_union_span(p_), max_share_leaves_, plan_.max_granule_leaves};
  }

  // The worker whose share contains a leaf of the current row.
  __device__ __forceinline__ int find_owner(int leaf) const {
    return static_cast<int>((int64_t{row_leaves_.begin + leaf + 1} * plan_.worker_count.get_value() - 1) /
                            total_leaf_count_);
  }

 private:
  __device__ __forceinline__ bool has_snapshot() const { return p_.paging.batch <= snapshot_.capacity; }

  __device__ __forceinline__ int count_leaves(int first_sequence, int end_sequence) const {
    int leaf_count = 0;
#pragma unroll 1
    for (int sequence = first_sequence; sequence < end_sequence; ++sequence) {
      const SequenceStart start = SequenceStart::load(p_, sequence);
      if (has_snapshot()) snapshot_.starts[sequence] = start;
#pragma unroll 1
      for (Row row = Row::make_start(sequence, start); !row.ends_sequence();) {
        row.advance(p_, plan_.max_row_tokens);
        leaf_count += row.get_union_span(p_).count_leaves();
      }
    }
    return leaf_count;
  }

  // Sets total_leaf_count_, and returns the sum over the preceding threads.
  __device__ __forceinline__ int scan_leaf_counts(int thread_leaves) {
    int prefix_sum = thread_leaves;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int previous_sum = device::shuffle(prefix_sum, max(get_lane_id() - distance, 0), kWarpSize);
      if (get_lane_id() >= distance) prefix_sum += previous_sum;
    }
    if (threadIdx.x < kThreadCount && get_lane_id() == kWarpSize - 1)
      scratch_.warp_leaf_counts[get_warp_id()] = prefix_sum;
    __syncthreads();
    total_leaf_count_ = 0;
#pragma unroll
    for (int warp = 0; warp < kThreadCount / kWarpSize; ++warp) {
      if (warp < get_warp_id()) prefix_sum += scratch_.warp_leaf_counts[warp];
      total_leaf_count_ += scratch_.warp_leaf_counts[warp];
    }
    return prefix_sum - thread_leaves;
  }

  const Params& p_;
  const XqaPlan& plan_;
  Scratch& scratch_;
  Snapshot snapshot_;
  int total_leaf_count_ = 0;  // these three count leaves along all rows
  Span share_{};
  Span row_leaves_{};
  int max_share_leaves_ = 0;
  Row row_{};
};

}  // namespace lanecheck::kernels::attention
