// The recipe of `portable`: correctly rounded f32 operations only.
#include <array>

#include "reference/ops/paged_attention/models/models.h"
#include "reference/ops/paged_attention/models/polynomial_exp2.h"
#include "reference/ops/paged_attention/models/reduction_plan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "reference/ops/paged_attention/models/portable_model.cpp"
#include <hwy/foreach_target.h>

#include "reference/numerics/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lanecheck::HWY_NAMESPACE {
namespace {

constexpr int64_t kAccumulatorCount = 8;
constexpr hn::CappedTag<float, kAccumulatorCount> kTag;
constexpr int64_t kLaneCount = hn::MaxLanes(hn::CappedTag<float, kAccumulatorCount>());

// The dot products of a query with KeyCount consecutive keys. Each accumulator sums every eighth channel, and
// a tree reduction adds the accumulators.
template <int KeyCount>
HWY_INLINE void compute_dot_products(const float* query, const float* keys, int64_t channel_count,
                                     float* dots) {
  float accumulators[KeyCount][kAccumulatorCount];
  for (int64_t first = 0; first < kAccumulatorCount; first += kLaneCount) {
    hn::Vec<decltype(kTag)> sums[KeyCount];
#pragma GCC unroll 8
    for (auto& sum : sums) sum = hn::Zero(kTag);
    for (int64_t i = first; i < channel_count; i += kAccumulatorCount) {
      const auto factor = hn::LoadU(kTag, query + i);
#pragma GCC unroll 8
      for (int key = 0; key < KeyCount; ++key)
        sums[key] = fused_mul_add(factor, hn::LoadU(kTag, keys + key * channel_count + i), sums[key]);
    }
#pragma GCC unroll 8
    for (int key = 0; key < KeyCount; ++key) hn::StoreU(sums[key], kTag, accumulators[key] + first);
  }
  for (int key = 0; key < KeyCount; ++key) {
    const float* sums = accumulators[key];
    dots[key] = ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
  }
}

// Adds weight × value to VectorCount vectors of channels, in the order of `indices`.
template <int VectorCount>
HWY_INLINE void add_weighted_values(std::span<const int64_t> indices, const float* weights,
                                    const float* values, int64_t channel_count, float* numerators) {
  hn::Vec<decltype(kTag)> sums[VectorCount];
#pragma GCC unroll 8
  for (int v = 0; v < VectorCount; ++v) sums[v] = hn::LoadU(kTag, numerators + v * kLaneCount);
  for (const int64_t i : indices) {
    const auto weight = hn::Set(kTag, weights[i]);
#pragma GCC unroll 8
    for (int v = 0; v < VectorCount; ++v)
      sums[v] = fused_mul_add(weight, hn::LoadU(kTag, values + i * channel_count + v * kLaneCount), sums[v]);
  }
#pragma GCC unroll 8
  for (int v = 0; v < VectorCount; ++v) hn::StoreU(sums[v], kTag, numerators + v * kLaneCount);
}

// `weights` is (rows, kLeafPositions), and `values` is (kLeafPositions, D).
void add_leaf(const QueryGroup& group, int64_t leaf, const LeafSlots& slots, const float* weights,
              const float* values, SoftmaxState& state) {
  constexpr int kVectorCount = 8;
  const int64_t channel_count = group.attention.head_dim;
  for (int64_t row = 0; row < group.count_rows(); ++row, weights += kLeafPositions) {
    std::array<int64_t, kLeafPositions> index_storage;
    size_t index_count = 0;
    float denominator = state.get_denominators()[row];
    const Range visible = group.get_visible_indices(leaf, row);
    for (int64_t i = visible.begin; i < visible.end; ++i) {
      if (slots[i] < 0) continue;
      index_storage[index_count++] = i;
      denominator += weights[i];
    }
    state.get_denominators()[row] = denominator;

    const std::span indices(index_storage.data(), index_count);
    float* numerators = state.get_numerators(row);
    int64_t channel = 0;
    for (; channel + kVectorCount * kLaneCount <= channel_count; channel += kVectorCount * kLaneCount)
      add_weighted_values<kVectorCount>(indices, weights, values + channel, channel_count,
                                        numerators + channel);
    for (; channel < channel_count; channel += kLaneCount)
      add_weighted_values<1>(indices, weights, values + channel, channel_count, numerators + channel);
  }
}

SoftmaxState sum_chunk_with_fma(const QueryGroup& group, Range leaves) {
  constexpr int kKeyCount = 8;
  const Attention& attention = group.attention;
  const int64_t row_count = group.count_rows();
  const int64_t channel_count = attention.head_dim;
  std::vector<float> queries = group.read_queries();
  const bool is_per_channel = attention.keys.scales.granularity == Scales::Granularity::channel;
  for (int64_t i = 0; is_per_channel && i < std::ssize(queries); ++i)
    queries[i] *= attention.keys.scales.get_scale(group.sequence, group.kv_head, i % channel_count);
  const float key_scale =
      is_per_channel ? 1 : attention.keys.scales.get_scale(group.sequence, group.kv_head, 0);

  SoftmaxState state(row_count, channel_count);
  std::vector<float> cache_rows(kLeafPositions * channel_count);
  std::vector<float> logits(row_count * kLeafPositions);
  for (int64_t leaf = leaves.begin; leaf < leaves.end; ++leaf) {
    const LeafSlots slots = group.get_leaf_slots(leaf);
    const auto read_cache_rows = [&](const CacheRows& cache) {
      for (int64_t i = 0; i < kLeafPositions; ++i) {
        if (slots[i] >= 0) cache.read_row(slots[i], group.kv_head, &cache_rows[i * channel_count]);
      }
    };
    read_cache_rows(group.prologue.keys);
    for (int64_t i = 0; i < kLeafPositions; i += kKeyCount) {
      group.prologue.values.prefetch_rows(std::span(slots).subspan(i, kKeyCount), group.kv_head);
      for (int64_t row = 0; row < row_count; ++row)
        compute_dot_products<kKeyCount>(&queries[row * channel_count], &cache_rows[i * channel_count],
                                        channel_count, &logits[row * kLeafPositions + i]);
    }
    scale_and_cap_logits(attention, key_scale, {compute_polynomial_exp2, [](float x) { return 1 / x; }},
                         logits);
    group.mask_and_shift_logits(leaf, slots, logits, state);
    apply_polynomial_exp2(logits);
    read_cache_rows(group.prologue.values);
    add_leaf(group, leaf, slots, logits.data(), cache_rows.data(), state);
  }
  return state;
}

}  // namespace
}  // namespace lanecheck::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lanecheck {

HWY_EXPORT(sum_chunk_with_fma);

AttentionRecipe make_portable_recipe() {
  return {{"portable", "the built-in kernel portable: f32 FMA in a fixed order, the same on every target"},
          /*check_support=*/nullptr,
          [](const Attention& attention, const PrologueResult& prologue, ModelOutput& output) {
            const auto sum_chunk = [](const QueryGroup& group, Range leaves) {
              return HWY_DYNAMIC_DISPATCH(sum_chunk_with_fma)(group, leaves);
            };
            ReductionPlan{.max_chunk_count = 32,
                          .min_chunk_leaves = 4,
                          .sum_chunk = sum_chunk,
                          .uses_tree_reduction = false}
                .compute_attention(attention, prologue, output);
          }};
}

}  // namespace lanecheck
#endif
