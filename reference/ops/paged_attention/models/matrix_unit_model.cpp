// The recipes of the kernels `xqa` and `flash`. They sum a chunk of leaves in the same way, and differ in the
// chunk length.
#include <algorithm>
#include <utility>

#include "reference/numerics/convert.h"
#include "reference/numerics/matrix_unit.h"
#include "reference/numerics/rows.h"
#include "reference/numerics/special_function_rows.h"
#include "reference/numerics/special_functions.h"
#include "reference/ops/paged_attention/models/channel_order.h"
#include "reference/ops/paged_attention/models/models.h"
#include "reference/ops/paged_attention/models/reduction_plan.h"

namespace lanecheck {
namespace {

// The Q operand of the matrix unit, and the remaining factor of K's scales, which applies to the logits.
struct ScaledQueries {
  std::vector<uint16_t> bits;  // (rows, depth)
  float key_scale = 0;
};

ScaledQueries scale_queries(const QueryGroup& group, int64_t depth) {
  const Attention& attention = group.attention;
  const auto get_key_scale = [&](int64_t channel) {
    return attention.keys.scales.get_scale(group.sequence, group.kv_head, channel);
  };
  ScaledQueries scaled{std::vector<uint16_t>(group.count_rows() * depth), get_key_scale(0)};
  std::vector<float> values = group.read_queries();
  if (attention.keys.scales.granularity == Scales::Granularity::channel) {
    for (int64_t channel = 0; channel < attention.head_dim; ++channel)
      scaled.key_scale = std::max(scaled.key_scale, get_key_scale(channel));
    for (int64_t i = 0; i < std::ssize(values); ++i)
      values[i] *= scaled.key_scale == 0 ? 0 : get_key_scale(i % attention.head_dim) / scaled.key_scale;
  }
  for (int64_t row = 0; row < group.count_rows(); ++row)
    narrow_row(attention.activation, &values[row * attention.head_dim], &scaled.bits[row * depth],
               attention.head_dim);
  reorder_channels(attention, scaled.bits);
  return scaled;
}

int64_t round_up(int64_t value, int64_t multiple) { return (value + multiple - 1) / multiple * multiple; }

// The running sums of one chunk, to which its leaves are added in order.
class ChunkSum {
 public:
  explicit ChunkSum(const QueryGroup& group)
      : group_(group),
        attention_(group.attention),
        row_count_(group.count_rows()),
        depth_(round_up(attention_.head_dim, kMmaDepth)),
        queries_(scale_queries(group, depth_)),
        state_(row_count_, attention_.head_dim),
        cache_rows_(kLeafPositions * depth_),
        logits_(row_count_ * kLeafPositions),
        // accumulate_mma_transposed is faster on whole vectors of columns.
        denominators_(round_up(row_count_, 8)),
        weights_(denominators_.size() * kLeafPositions) {}

  SoftmaxState sum_leaves(Range leaves) && {
    LeafSlots next_slots = group_.get_leaf_slots(leaves.begin);
    for (int64_t leaf = leaves.begin; leaf < leaves.end; ++leaf) {
      const LeafSlots slots = std::exchange(next_slots, group_.get_leaf_slots(leaf + 1));
      compute_weights(leaf, slots);
      add_weights();
      add_values(leaf, slots, next_slots);
    }
    return std::move(state_);
  }

 private:
  void read_cache_rows(const CacheRows& cache, const LeafSlots& slots) {
    for (int64_t i = 0; i < kLeafPositions; ++i)
      cache.read_row(slots[i], group_.kv_head, &cache_rows_[i * depth_]);
  }

  // Calls multiply(first index) for each step of the matrix unit, and prefetches a part of the next rows
  // before each.
  template <class Multiply>
  void multiply_in_steps(int64_t depth, const CacheRows& next_cache, std::span<const int64_t> next_slots,
                         Multiply multiply) const {
    for (int64_t first = 0; first < depth; first += kMmaDepth) {
      const int64_t begin = kLeafPositions * first / depth;
      const int64_t end = kLeafPositions * (first + kMmaDepth) / depth;
      next_cache.prefetch_rows(next_slots.subspan(begin, end - begin), group_.kv_head);
      multiply(first);
    }
  }

  void compute_weights(int64_t leaf, const LeafSlots& slots) {
    // Reordering a leaf moves channels into the rows' padding, which must be zero for the next leaf.
    if (depth_ > attention_.head_dim && needs_channel_reordering(attention_))
      std::ranges::fill(cache_rows_, 0);
    read_cache_rows(group_.prologue.keys, slots);
    reorder_channels(attention_, cache_rows_);
    std::ranges::fill(logits_, 0.0F);
    multiply_in_steps(depth_, group_.prologue.values, slots, [&](int64_t channel) {
      accumulate_mma_transposed(attention_.matrix_unit, attention_.activation, row_count_, kLeafPositions,
                                kMmaDepth, &queries_.bits[channel], depth_, &cache_rows_[channel], depth_,
                                logits_.data(), kLeafPositions);
    });
    scale_and_cap_logits(attention_, queries_.key_scale, {approximate_ex2, approximate_rcp}, logits_);
    group_.mask_and_shift_logits(leaf, slots, logits_, state_);
    apply_approximate_ex2(logits_);
    narrow_row(attention_.activation, logits_.data(), weights_.data(), std::ssize(logits_));
  }

  // The factors of a product commute, so one row of ones serves every row of weights.
  void add_weights() {
    std::array<uint16_t, kLeafPositions> ones;
    ones.fill(narrow_bits(attention_.activation, 1));
    std::copy_n(state_.get_denominators(), row_count_, denominators_.begin());
    accumulate_mma_transposed(attention_.matrix_unit, attention_.activation, 1, std::ssize(denominators_),
                              kLeafPositions, ones.data(), kLeafPositions, weights_.data(), kLeafPositions,
                              denominators_.data(), std::ssize(denominators_));
    std::copy_n(denominators_.begin(), row_count_, state_.get_denominators());
  }

  bool has_nonfinite_values() const {
    const FloatFormat format = attention_.activation == DType::f16 ? F16::kFormat : BF16::kFormat;
    uint16_t max_magnitude = 0;
    for (const uint16_t code : cache_rows_)
      max_magnitude = std::max<uint16_t>(max_magnitude, code & format.get_magnitude_mask());
    return max_magnitude > format.get_max_code();
  }

  void multiply_values(Range rows, const LeafSlots& next_slots) {
    multiply_in_steps(kLeafPositions, group_.prologue.keys, next_slots, [&](int64_t position) {
      accumulate_mma(attention_.matrix_unit, attention_.activation, rows.size(), attention_.head_dim,
                     kMmaDepth, &weights_[rows.begin * kLeafPositions + position], kLeafPositions,
                     &cache_rows_[position * depth_], depth_, state_.get_numerators(rows.begin),
                     attention_.head_dim);
    });
  }

  // A masked value is zero. Its weight is zero too, so any finite value gives the same bits.
  void add_values(int64_t leaf, const LeafSlots& slots, const LeafSlots& next_slots) {
    read_cache_rows(group_.prologue.values, slots);
    const bool shares_mask =
        group_.get_visible_indices(leaf, 0) == group_.get_visible_indices(leaf, row_count_ - 1);
    if (shares_mask || !has_nonfinite_values()) return multiply_values({0, row_count_}, next_slots);

    QueryGroup token_group = group_;
    for (int64_t row = 0; row < row_count_; row += attention_.get_group_size()) {
      token_group.tokens.end = token_group.tokens.begin + 1;
      read_cache_rows(group_.prologue.values, token_group.get_leaf_slots(leaf));
      multiply_values({row, row + attention_.get_group_size()}, next_slots);
      ++token_group.tokens.begin;
    }
  }

  const QueryGroup& group_;
  const Attention& attention_;
  int64_t row_count_;
  int64_t depth_;  // D, padded with zeros
  ScaledQueries queries_;
  SoftmaxState state_;
  std::vector<uint16_t> cache_rows_;  // (kLeafPositions, depth), of K and then of V
  std::vector<float> logits_;
  std::vector<float> denominators_;
  std::vector<uint16_t> weights_;
};

SoftmaxState sum_chunk_on_matrix_unit(const QueryGroup& group, Range leaves) {
  return ChunkSum(group).sum_leaves(leaves);
}

template <int64_t MaxChunkCount>
AttentionRecipe make_matrix_unit_recipe(std::string name, std::string summary) {
  return {{std::move(name), std::move(summary), /*uses_special_functions=*/true, /*uses_matrix_unit=*/true},
          /*check_support=*/nullptr,
          [](const Attention& attention, const PrologueResult& prologue, ModelOutput& output) {
            ReductionPlan{MaxChunkCount, 1, sum_chunk_on_matrix_unit, /*uses_tree_reduction=*/true}
                .compute_attention(attention, prologue, output);
          }};
}

}  // namespace

AttentionRecipe make_mma_tree_recipe() {
  return make_matrix_unit_recipe<64>(
      "mma_tree", "the built-in kernel xqa: up to 64 chunks on the matrix unit, added in a tree");
}

AttentionRecipe make_mma_online_recipe() {
  return make_matrix_unit_recipe<1>("mma_online",
                                    "the built-in kernel flash: one running sum on the matrix unit");
}

}  // namespace lanecheck
