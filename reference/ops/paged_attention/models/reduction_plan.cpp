#include "reference/ops/paged_attention/models/reduction_plan.h"

#include <omp.h>

#include <algorithm>
#include <cmath>

#include "reference/numerics/rows.h"
#include "reference/parallel.h"

namespace lanecheck {
namespace {

int64_t divide_rounding_up(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }

Range get_visible_leaves(const Attention& attention, const Sequence& sequence, int64_t token) {
  const Range visible = attention.get_visible_range(sequence, token);
  return {visible.begin / kLeafPositions, divide_rounding_up(visible.end, kLeafPositions)};
}

// From each sequence's last token to its first. Long rows come first, since they show soonest that a recipe
// does not match.
std::vector<QueryGroup> make_query_groups(const Attention& attention, const PrologueResult& prologue) {
  constexpr int64_t kMaxRowCount = 64;
  const int64_t max_token_count = kMaxRowCount / attention.get_group_size();
  std::vector<QueryGroup> groups;
  for (const Sequence& sequence : attention.sequences) {
    for (int64_t end = sequence.first_token + sequence.new_token_count; end > sequence.first_token;) {
      Range tokens{end - 1, end};
      const Range leaves = get_visible_leaves(attention, sequence, tokens.begin);
      while (tokens.begin > sequence.first_token && tokens.size() < max_token_count &&
             get_visible_leaves(attention, sequence, tokens.begin - 1) == leaves)
        --tokens.begin;
      for (int64_t kv_head = 0; kv_head < attention.kv_head_count; ++kv_head)
        groups.push_back({attention, prologue, sequence, tokens, kv_head});
      end = tokens.begin;
    }
  }
  return groups;
}

SoftmaxState sum_visible_leaves(const ReductionPlan& plan, const QueryGroup& group, bool use_threads) {
  const Range leaves = get_visible_leaves(group.attention, group.sequence, group.tokens.begin);
  if (leaves.size() == 0) return plan.sum_chunk(group, leaves);
  const int64_t leaves_per_chunk =
      std::max(divide_rounding_up(leaves.size(), plan.max_chunk_count), plan.min_chunk_leaves);
  const int64_t count = divide_rounding_up(leaves.size(), leaves_per_chunk);

  std::vector<SoftmaxState> chunks(count, {0, 0});
  const auto sum_chunk = [&](int64_t i) {
    const int64_t first = leaves.begin + i * leaves_per_chunk;
    chunks[i] = plan.sum_chunk(group, {first, std::min(first + leaves_per_chunk, leaves.end)});
  };
  run_in_parallel(count, sum_chunk, use_threads);

  if (plan.uses_tree_reduction) {
    for (int64_t distance = 1; distance < count; distance *= 2) {
      for (int64_t i = 0; i + distance < count; i += 2 * distance)
        chunks[i].merge_state(std::move(chunks[i + distance]));
    }
    return chunks.front();
  }
  SoftmaxState total = plan.sum_chunk(group, {0, 0});
  for (SoftmaxState& chunk : chunks) total.merge_state(std::move(chunk));
  return total;
}

}  // namespace

std::vector<float> QueryGroup::read_queries() const {
  const int64_t count = attention.get_group_size() * attention.head_dim;
  std::vector<float> values(tokens.size() * count);
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    widen_row(attention.activation,
              prologue.query.get_address((token * attention.kv_head_count + kv_head) * count),
              &values[(token - tokens.begin) * count], count);
  }
  return values;
}

LeafSlots QueryGroup::get_leaf_slots(int64_t leaf) const {
  LeafSlots slots;
  slots.fill(-1);
  const int64_t end = get_visible_indices(leaf, count_rows() - 1).end;
  for (int64_t i = get_visible_indices(leaf, 0).begin; i < end; ++i)
    slots[i] = attention.get_slot(sequence, leaf * kLeafPositions + i);
  return slots;
}

Range QueryGroup::get_visible_indices(int64_t leaf, int64_t row) const {
  const Range visible =
      attention.get_visible_range(sequence, tokens.begin + row / attention.get_group_size());
  const auto get_index = [&](int64_t position) {
    return std::clamp<int64_t>(position - leaf * kLeafPositions, 0, kLeafPositions);
  };
  return {get_index(visible.begin), get_index(visible.end)};
}

void QueryGroup::mask_and_shift_logits(int64_t leaf, const LeafSlots& slots, std::span<float> logits,
                                       SoftmaxState& state) const {
  const bool has_masked_slots = std::ranges::contains(slots, -1);
  for (int64_t row = 0; row < count_rows(); ++row) {
    const auto row_logits = logits.subspan(row * kLeafPositions).first<kLeafPositions>();
    const Range visible = get_visible_indices(leaf, row);
    for (int64_t i = 0; (has_masked_slots || visible.size() < kLeafPositions) && i < kLeafPositions; ++i) {
      if (slots[i] < 0 || i < visible.begin || i >= visible.end) row_logits[i] = -INFINITY;
    }
    state.subtract_running_max(row, row_logits);
  }
}

void ReductionPlan::compute_attention(const Attention& attention, const PrologueResult& prologue,
                                      ModelOutput& output) const {
  const std::vector<QueryGroup> groups = make_query_groups(attention, prologue);
  const bool is_parallel_by_group = max_chunk_count == 1 || std::ssize(groups) >= 2 * omp_get_max_threads();
  const auto attend_group = [&](int64_t index) {
    if (output.has_difference()) return;
    const QueryGroup& group = groups[index];
    sum_visible_leaves(*this, group, !is_parallel_by_group)
        .store_output(attention, group.sequence, group.tokens, group.kv_head, output);
  };
  run_in_parallel(std::ssize(groups), attend_group, is_parallel_by_group);
}

}  // namespace lanecheck
