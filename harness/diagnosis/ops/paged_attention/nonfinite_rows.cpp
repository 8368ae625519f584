#include <fmt/format.h>

#include <cfloat>

#include "harness/diagnosis/hypotheses/hypotheses.h"
#include "harness/diagnosis/ops/paged_attention/rows.h"
#include "reference/numerics/convert.h"

namespace lanecheck::diagnosis::attention {
namespace {

// For each token, the mapped keys that it sees.
using KeyCounts = std::vector<int64_t>;

KeyCounts count_keys(const Attention& attention) {
  KeyCounts counts(attention.token_count);
  for (int64_t token = 0; token < attention.token_count; ++token) {
    const Sequence& sequence = find_sequence(attention, token);
    const Range visible = attention.get_visible_range(sequence, token);
    for (int64_t j = visible.begin; j < visible.end; ++j)
      counts[token] += attention.get_slot(sequence, j) >= 0 ? 1 : 0;
  }
  return counts;
}

void test_empty_rows(HypothesisTester& tester, const FailingSlice& first, const KeyCounts& key_counts) {
  const auto is_empty_row = [&](const FailingSlice& slice, int64_t i) {
    return slice.is_wrong[i] && key_counts[slice.get_row(i)] == 0;
  };
  const std::string kind = "empty-sequence-output";
  const auto predict_nan = [&](const FailingSlice& slice, int64_t i, const CallPrediction&) {
    return is_empty_row(slice, i) ? make_exact_bound(NAN) : slice.get_bound(i);
  };
  if (!tester.test_hypothesis({.kind = kind,
                               .text = "a row with no keys is NaN, as from 0 / 0, and should be zero",
                               .predictor = predict_nan}) &&
      !tester.test_hypothesis(
          {.kind = kind,
           .text = fmt::format("{} is never written for a row with no keys, or gets a wrong constant",
                               first.output),
           .predictor = make_unwritten_predictor(tester.context, is_empty_row)}))
    tester.set_likely_cause(kind, fmt::format("{} is wrong only in rows with no keys", first.output));
}

// For each channel of each KV head, whether V is NaN or infinite at a slot that a kernel working in tiles may
// load for a sequence, though some token of it does not see the slot.
std::vector<bool> find_poisoned_channels(const Attention& attention, const Sequence& sequence,
                                         int64_t width) {
  constexpr int64_t kMaxTileSize = 256;
  const Range common_range{
      attention.get_visible_range(sequence, sequence.first_token + sequence.new_token_count - 1).begin,
      attention.get_visible_range(sequence, sequence.first_token).end};
  std::vector<int64_t> slots = make_indices(attention.block_size);  // page 0, which padded tables name
  for (int64_t j = attention.get_visible_range(sequence).begin / kMaxTileSize * kMaxTileSize;
       j < sequence.length || j % attention.block_size != 0; ++j) {
    if (j < common_range.begin || j >= common_range.end) slots.push_back(attention.get_slot(sequence, j));
  }
  const CacheRows values(attention, attention.values, {});
  std::vector<bool> poisoned(attention.kv_head_count * width);
  std::vector<float> row(attention.values.layout.head_dim);
  for (const int64_t slot : slots) {
    for (int64_t head = 0; head < attention.kv_head_count; ++head) {
      values.read_row(slot, head, row.data());
      for (int64_t c = 0; c < width; ++c)
        poisoned[head * width + c] = poisoned[head * width + c] || !std::isfinite(row[c]);
    }
  }
  return poisoned;
}

void test_leak(RowTester& tester) {
  const Attention& attention = tester.attention;
  std::map<int64_t, std::vector<bool>> poisoned;  // by sequence
  tester.tester.test_hypothesis(
      {.kind = "masked-value-leak",
       .text = "the output is NaN in just those channels where an unseen slot of V is NaN or infinite\n"
               "such a slot gets the weight 0, but 0 times NaN is NaN: it must be skipped or zeroed",
       .predictor = [&](const FailingSlice& slice, int64_t i, const CallPrediction&) {
         // A head with some NaN need not have loaded every such slot.
         if (&slice != &tester.slice || !slice.is_wrong[i]) return slice.get_bound(i);
         const Sequence& sequence = find_sequence(attention, slice.get_row(i));
         if (!poisoned.contains(sequence.index))
           poisoned[sequence.index] = find_poisoned_channels(attention, sequence, slice.channel_count);
         const int64_t channel =
             slice.get_segment(i) / attention.get_group_size() * slice.channel_count + slice.get_channel(i);
         return poisoned.at(sequence.index)[channel] ? make_exact_bound(NAN) : slice.get_bound(i);
       }});
}

void test_empty_splits(RowTester& tester, const KeyCounts& key_counts,
                       std::optional<bool> passes_with_one_split) {
  int64_t longest = 0;
  for (const int64_t row : tester.slice.wrong_segments)
    longest = std::max(longest, key_counts[row / tester.attention.q_head_count]);
  const bool longer_is_right = std::ranges::max(key_counts) > longest;
  // Without one or the other, this is merely an output full of NaN.
  if (!longer_is_right && passes_with_one_split != true) return;
  tester.tester.test_hypothesis(
      {.kind = "empty-split-merged",
       .text = fmt::format("every head that sees at most {} keys is NaN{}{}\nthe merge takes the partial "
                           "result of a split that saw no keys",
                           longest, longer_is_right ? ", and the others are right" : "",
                           passes_with_one_split == true ? "; the same case passes with splits=1" : ""),
       .predictor =
           [&](const FailingSlice& slice, int64_t i, const CallPrediction&) {
             const int64_t keys = key_counts[slice.get_row(i)];
             if (keys > longest) return slice.get_bound(i);
             return keys > 0 && &slice == &tester.slice ? make_exact_bound(NAN) : make_unbounded();
           },
       .is_symptom = passes_with_one_split != true});
}

std::vector<Intermediate> list_intermediates(const Row& row, bool is_zero) {
  const double f16_max = get_max_finite(DType::f16);
  const double exp_max = std::log(FLT_MAX);
  const ArrayXd logits = row.compute_logits();
  const auto get_largest = [&](const ArrayXd& values) {
    return values.size() > 0 ? (logits > -INFINITY).select(values, 0).maxCoeff() : 0;
  };
  const double maximum = logits.isFinite().any() ? logits.maxCoeff() : 0;
  const double sum = std::exp(row.compute_log_sum() - maximum);
  const Intermediate underflow{
      "every exp(logit - maximum) underflows: the maximum starts at a finite value above the row's largest "
      "logit, or is not subtracted",
      maximum, -exp_max, true};
  return {is_zero ? underflow
                  : Intermediate{"q.k overflows f16 before the softmax", get_largest(row.dots), f16_max},
          {"exp(sink - maximum) overflows f32: the maximum does not include the sink", row.sink - maximum,
           exp_max},
          {"the scaled logit overflows f16", maximum, f16_max},
          {"exp(logit) overflows f32: the maximum is not subtracted", maximum, exp_max},
          {"exp(logit) overflows f16: the maximum is not subtracted", maximum, std::log(f16_max)},
          underflow,
          {"the sum of exp(logit - maximum) overflows f16", sum, f16_max},
          {"the accumulator overflows f16 before the division", sum * row.compute_output().abs().maxCoeff(),
           f16_max},
          {"the query or a key overflows f16",
           std::max<double>(row.query.cwiseAbs().maxCoeff(),
                            get_largest(row.block->keys.cwiseAbs().rowwise().maxCoeff().cast<double>())),
           f16_max},
          {"the keys before the window fill a tile, whose maximum is -inf, and exp(-inf - -inf) is NaN",
           static_cast<double>(row.visible.begin), 15}};
}

}  // namespace

void test_nonfinite_rows(RowTester& tester) {
  const FailingSlice& slice = tester.slice;
  const int64_t head_count = tester.attention.q_head_count;
  const KeyCounts key_counts = count_keys(tester.attention);
  if (std::ranges::all_of(slice.wrong_segments,
                          [&](int64_t row) { return key_counts[row / head_count] == 0; }))
    return test_empty_rows(tester.tester, slice, key_counts);
  const MismatchContext& context = tester.tester.context;
  const bool is_nan = slice.output == "output" && std::ranges::all_of(slice.wrong_indices, [&](int64_t i) {
                        return std::isnan(slice.actual.get_value(i));
                      });
  if (is_nan) {
    const std::optional<bool> passes_without_poison = context.passes_with("poison", int64_t{0});
    if (passes_without_poison != false) test_leak(tester);
    if (passes_without_poison == true) return;
    const std::optional<bool> passes_with_one_split = context.passes_with("splits", int64_t{1});
    if (passes_with_one_split == true) return test_empty_splits(tester, key_counts, passes_with_one_split);
  }
  std::vector<int64_t> rows = tester.sample_all_rows(tester.max_row_count);
  rows.push_back(slice.wrong_segments.front());
  test_intermediates(tester.tester, slice, rows, [&](int64_t row) {
    return list_intermediates(tester.loader.load_row(row / head_count, row % head_count),
                              slice.actual.get_value(slice.wrong_indices.front()) == 0);
  });
  if (is_nan && !context.passes_with("splits", int64_t{1}).has_value())
    test_empty_splits(tester, key_counts, std::nullopt);
}

}  // namespace lanecheck::diagnosis::attention
