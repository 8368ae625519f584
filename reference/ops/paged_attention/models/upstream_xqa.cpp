#include "reference/ops/paged_attention/models/upstream_xqa.h"

#include <fmt/format.h>

#include <array>
#include <cfloat>
#include <cmath>
#include <numbers>
#include <span>

#include "reference/numerics/matrix_unit.h"
#include "reference/numerics/rows.h"
#include "reference/numerics/special_functions.h"
#include "reference/ops/paged_attention/models/channel_order.h"
#include "reference/parallel.h"

namespace lanecheck {
namespace {

constexpr int kHeadDim = 256;
constexpr int kRowCount = 16;  // of the matrix unit, which a KV head's queries share
constexpr int kTileSize = 256;
constexpr int kSubTileSize = 64;
constexpr float kInitialMaximum = -1e5F;
constexpr float kLog2e = std::numbers::log2e_v<float>;

template <class T, int Columns>
using Rows = std::array<T, size_t{kRowCount} * Columns>;
using PerRow = std::array<float, kRowCount>;

// expf under fast-math.
float compute_fast_exp(float x) { return approximate_ex2(x * kLog2e); }

float get_per_tensor_scale(const KvCache& kv_cache) {
  return kv_cache.scales.granularity == Scales::Granularity::tensor
             ? kv_cache.scales.values.get_data<float>()[0]
             : 1;
}

struct PartialResult {
  PerRow maximum;
  PerRow sum{};
  Rows<float, kHeadDim> output{};
};

// One block of the kernel: one split of one KV head of one sequence.
class Split {
 public:
  Split(const Attention& attention, const PrologueResult& prologue, const Sequence& sequence, int64_t kv_head)
      : attention_(attention),
        prologue_(prologue),
        sequence_(sequence),
        kv_head_(kv_head),
        type_(attention.activation),
        row_count_(static_cast<int>(attention.get_group_size())) {
    state_.maximum.fill(kInitialMaximum);
    hints_.fill(state_.maximum);
    load_queries();
  }

  // The output is normalised and rounded to the activation type.
  PartialResult run_split(int64_t split, int64_t split_count) {
    const int64_t first_tile = attention_.get_visible_range(sequence_).begin / kTileSize + split;
    if (first_tile * kTileSize >= sequence_.length) return state_;
    for (int64_t tile = first_tile * kTileSize; tile < sequence_.length; tile += split_count * kTileSize) {
      for (int64_t start = tile; start < std::min(tile + kTileSize, sequence_.length); start += kSubTileSize)
        add_sub_tile(start, hints_[start % kTileSize / kSubTileSize]);
    }
    for (int row = 0; row < row_count_; ++row) {
      if (split_count == 1 && !attention_.sinks.empty())
        state_.sum[row] +=
            compute_fast_exp(attention_.sinks[kv_head_ * row_count_ + row] - state_.maximum[row]);
      const float factor = 1 / state_.sum[row] * get_per_tensor_scale(attention_.values);
      for (int channel = 0; channel < kHeadDim; ++channel) state_.output[row * kHeadDim + channel] *= factor;
    }
    round_row(type_, state_.output.data(), row_count_ * kHeadDim);
    return state_;
  }

 private:
  void load_queries() {
    Rows<float, kHeadDim> queries;
    const int64_t first_head = sequence_.first_token * attention_.q_head_count + kv_head_ * row_count_;
    widen_row(type_, prologue_.query.get_address(first_head * kHeadDim), queries.data(),
              row_count_ * kHeadDim);
    if (attention_.keys.scales.granularity == Scales::Granularity::channel) {
      for (int i = 0; i < row_count_ * kHeadDim; ++i)
        queries[i] *= attention_.keys.scales.get_scale(sequence_, kv_head_, i % kHeadDim);
    }
    narrow_row(type_, queries.data(), queries_.data(), row_count_ * kHeadDim);
    reorder_channels(attention_, std::span(queries_).first(row_count_ * kHeadDim));
  }

  // Unmapped blocks load as zeros and are not masked. Positions below the window are loaded too.
  const uint16_t* load_sub_tile(const CacheRows& cache, int64_t start) {
    for (int64_t position = start; position < start + kSubTileSize; ++position) {
      cache.read_row(position < sequence_.length ? attention_.get_slot(sequence_, position) : -1, kv_head_,
                     &tile_[(position - start) * kHeadDim]);
    }
    return tile_.data();
  }

  // Turns the scores into unrounded probabilities. The maximum starts from a hint that may be a tile old.
  PerRow compute_probabilities(Rows<float, kSubTileSize>& scores, int64_t start, const PerRow& hint) const {
    const Range visible = attention_.get_visible_range(sequence_);
    const float factor = attention_.scale * get_per_tensor_scale(attention_.keys);
    PerRow maximum = hint;
    for (int row = 0; row < row_count_; ++row) {
      float* row_scores = &scores[row * kSubTileSize];
      for (int j = 0; j < kSubTileSize; ++j) {
        row_scores[j] =
            start + j >= visible.begin && start + j < visible.end ? row_scores[j] * factor : -FLT_MAX;
        if (row_scores[j] > maximum[row]) maximum[row] = row_scores[j];
      }
      const float bias = maximum[row] * kLog2e;
      for (int j = 0; j < kSubTileSize; ++j)
        row_scores[j] = approximate_ex2(std::fma(row_scores[j], kLog2e, -bias));
    }
    return maximum;
  }

  PerRow sum_rows(const Rows<uint16_t, kSubTileSize>& probabilities) const {
    std::array<uint16_t, kSubTileSize> ones;
    ones.fill(type_ == DType::f16 ? narrow<F16>(1).bits : narrow<BF16>(1).bits);
    PerRow sums{};
    accumulate_mma_transposed(attention_.matrix_unit, type_, 1, row_count_, kSubTileSize, ones.data(),
                              kSubTileSize, probabilities.data(), kSubTileSize, sums.data(), kRowCount);
    return sums;
  }

  void add_sub_tile(int64_t start, PerRow& hint) {
    const int count = row_count_ * kSubTileSize;
    Rows<float, kSubTileSize> probabilities{};
    Rows<uint16_t, kSubTileSize> probability_bits;
    load_sub_tile(prologue_.keys, start);
    reorder_channels(attention_, tile_);
    accumulate_mma_transposed(attention_.matrix_unit, type_, row_count_, kSubTileSize, kHeadDim,
                              queries_.data(), kHeadDim, tile_.data(), kHeadDim, probabilities.data(),
                              kSubTileSize);
    const PerRow maximum = compute_probabilities(probabilities, start, hint);
    narrow_row(type_, probabilities.data(), probability_bits.data(), count);
    widen_row(type_, probability_bits.data(), probabilities.data(), count);
    const PerRow sums = sum_rows(probability_bits);

    const bool are_maxima_equal = maximum == state_.maximum;
    for (int row = 0; row < row_count_; ++row) {
      const float joint_maximum = std::max(state_.maximum[row], maximum[row]);
      const float alpha = compute_fast_exp(state_.maximum[row] - joint_maximum);
      float beta = compute_fast_exp(maximum[row] - joint_maximum);
      state_.maximum[row] = joint_maximum;
      state_.sum[row] = state_.sum[row] * alpha + sums[row] * beta;
      for (int channel = 0; channel < kHeadDim; ++channel) state_.output[row * kHeadDim + channel] *= alpha;
      round_row(type_, &beta, 1);
      for (int j = 0; j < kSubTileSize; ++j) probabilities[row * kSubTileSize + j] *= beta;
    }
    if (!are_maxima_equal) hint = state_.maximum;

    narrow_row(type_, probabilities.data(), probability_bits.data(), count);
    accumulate_mma(attention_.matrix_unit, type_, row_count_, kHeadDim, kSubTileSize, probability_bits.data(),
                   kSubTileSize, load_sub_tile(prologue_.values, start), kHeadDim, state_.output.data(),
                   kHeadDim);
  }

  const Attention& attention_;
  const PrologueResult& prologue_;
  const Sequence& sequence_;
  int64_t kv_head_;
  DType type_;
  int row_count_;
  PartialResult state_;
  std::array<PerRow, kTileSize / kSubTileSize> hints_;
  Rows<uint16_t, kHeadDim> queries_;
  std::array<uint16_t, size_t{kSubTileSize} * kHeadDim> tile_;
};

using Head = std::array<float, kHeadDim>;

Head merge_partial_results(std::span<const PartialResult> partials, int64_t row, const float* sink) {
  Head head{};
  if (partials.size() == 1) {
    std::copy_n(&partials[0].output[row * kHeadDim], kHeadDim, head.begin());
    return head;
  }
  float maximum = kInitialMaximum;
  for (const PartialResult& partial : partials) maximum = std::max(maximum, partial.maximum[row]);
  float sum = 0;
  for (const PartialResult& partial : partials) {
    const float weight = partial.sum[row] * compute_fast_exp(partial.maximum[row] - maximum);
    sum += weight;
    for (int channel = 0; channel < kHeadDim; ++channel)
      head[channel] = std::fma(partial.output[row * kHeadDim + channel], weight, head[channel]);
  }
  if (sink != nullptr) sum += compute_fast_exp(*sink - maximum);
  for (float& value : head) value *= 1 / sum;
  return head;
}

void compute_attention(const Attention& attention, const PrologueResult& prologue, ModelOutput& output) {
  const int64_t groups = attention.token_count * attention.kv_head_count;
  if (groups == 0) return;
  const int64_t split_count = std::min(std::max<int64_t>(attention.sm_count / groups, 1),
                                       (attention.capacity + kTileSize - 1) / kTileSize);

  std::vector<PartialResult> partials(groups * split_count);
  run_in_parallel(groups * split_count, [&](int64_t block) {
    const int64_t group = block / split_count;
    partials[block] = Split(attention, prologue, attention.sequences[group / attention.kv_head_count],
                            group % attention.kv_head_count)
                          .run_split(block % split_count, split_count);
  });

  for (int64_t row = 0; row < attention.token_count * attention.q_head_count; ++row) {
    const int64_t group = row / attention.get_group_size();
    Head head = merge_partial_results(
        std::span(partials).subspan(group * split_count, split_count), row % attention.get_group_size(),
        attention.sinks.empty() ? nullptr : &attention.sinks[row % attention.q_head_count]);
    if (attention.values.scales.granularity == Scales::Granularity::channel) {
      round_row(attention.activation, head.data(), kHeadDim);
      for (int channel = 0; channel < kHeadDim; ++channel)
        head[channel] *= attention.values.scales.get_scale(
            attention.sequences[group / attention.kv_head_count], group % attention.kv_head_count, channel);
    }
    output.store_row(row, head.data());
  }
}

RecipeSupport check_xqa_support(const Attention& attention) {
  if (attention.head_dim != kHeadDim)
    return std::unexpected(fmt::format("it is defined for a head size of 256, not {}", attention.head_dim));
  if (attention.get_group_size() > kRowCount)
    return std::unexpected(
        fmt::format("it takes at most 16 query heads per KV head, not {}", attention.get_group_size()));
  if (attention.softcap > 0) return std::unexpected("it has no soft cap");
  const DType cache = attention.keys.cache.get_dtype();
  if (attention.is_quantized() && cache != DType::int8 && cache != DType::e4m3fn)
    return std::unexpected(fmt::format("it does not support {} caches", get_name(cache)));
  if (attention.keys.scales.granularity == Scales::Granularity::head ||
      attention.values.scales.granularity == Scales::Granularity::head)
    return std::unexpected("it does not support per-head scales");
  for (const Sequence& sequence : attention.sequences) {
    if (sequence.new_token_count != 1 || sequence.length == 0)
      return std::unexpected("it takes exactly one new token in every sequence");
  }
  return {};
}

}  // namespace

AttentionRecipe make_upstream_xqa_recipe() {
  return {{"xqa", "NVIDIA's XQA decode kernel at head size 256, built with fast-math as FlashInfer does",
           /*uses_special_functions=*/true, /*uses_matrix_unit=*/true,
           "an unmapped block inside the window, NaN or infinity in V just below the window, or logits far "
           "below -100,000"},
          check_xqa_support,
          compute_attention};
}

}  // namespace lanecheck
