#pragma once

#include <array>

#include "reference/ops/paged_attention/models/softmax_state.h"
#include "reference/ops/paged_attention/prologue_model.h"

namespace lanecheck {

// Of each position of a leaf; -1 where it is masked.
using LeafSlots = std::array<int64_t, kLeafPositions>;

// The query heads of one KV head, for consecutive tokens that see the same leaves. It has a row for each
// token and head, and the rows share each read of the cache.
struct QueryGroup {
  const Attention& attention;
  const PrologueResult& prologue;
  const Sequence& sequence;
  Range tokens;
  int64_t kv_head;

  int64_t count_rows() const { return tokens.size() * attention.get_group_size(); }
  // (rows, D)
  std::vector<float> read_queries() const;

  // A position is masked here if it is masked for every token.
  LeafSlots get_leaf_slots(int64_t leaf) const;
  // The indices within a leaf of the positions that are visible to a row, including unmapped ones.
  Range get_visible_indices(int64_t leaf, int64_t row) const;

  // Sets the logits of a leaf's masked positions to −∞, and subtracts each row's running maximum. `logits` is
  // (rows, kLeafPositions).
  void mask_and_shift_logits(int64_t leaf, const LeafSlots& slots, std::span<float> logits,
                             SoftmaxState& state) const;
};

// How a recipe partitions a token's visible leaves into chunks, sums each chunk, and merges the sums.
struct ReductionPlan {
  int64_t max_chunk_count;
  int64_t min_chunk_leaves;  // in leaves
  SoftmaxState (*sum_chunk)(const QueryGroup& group, Range leaves);
  bool uses_tree_reduction;  // otherwise the chunks are merged sequentially

  // Parallel over tokens and heads, or over chunks if there are few of those. Stops once `output` has a
  // difference.
  void compute_attention(const Attention& attention, const PrologueResult& prologue,
                         ModelOutput& output) const;
};

}  // namespace lanecheck
