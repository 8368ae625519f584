#include "golden/ops/paged_attention/batch.h"

#include <algorithm>
#include <numeric>

#include "golden/inputs/random.h"

namespace lanecheck::attention_cases {
namespace {

constexpr int64_t kShortLength = 1024;

// 0, 1, and the lengths around a page, a leaf, the window and the shortest split.
std::vector<int64_t> make_edge_lengths(const AttentionConfig& config) {
  std::vector<int64_t> lengths{0, 1};
  for (const int64_t edge : {config.block_size, int64_t{64}, config.window, int64_t{256}}) {
    if (edge > 0) lengths.insert(lengths.end(), {edge + 1, edge, edge - 1});
  }
  return lengths;
}

}  // namespace

Batch::Batch(const AttentionConfig& config) {
  const int64_t context = config.context;
  const int64_t token_count = config.tokens;
  const std::string& lengths = config.lengths;
  const std::vector<int64_t> edges = make_edge_lengths(config);
  Random random(config.seed * context + config.batch_size, "lengths");

  sequences.push_back({context, token_count});
  for (int64_t i = 1; i < config.batch_size; ++i) {
    SequenceSize sequence{context, token_count};
    if (lengths == "ragged") sequence.length = 1 + random.draw_below(context);
    if (lengths == "edges") sequence.length = std::min(edges[(i - 1) % edges.size()], context);
    if (lengths == "one_long") sequence.length = std::min(kShortLength, context);
    if (config.steps == "ragged") sequence.new_token_count = i == 1 ? 0 : 1 + random.draw_below(token_count);
    // Only seq_lens can give a sequence more queries than keys.
    if (config.form != "seq_lens") sequence.length = std::max(sequence.length, sequence.new_token_count);
    sequences.push_back(sequence);
  }
}

Batch Batch::make_priming_batch() const {
  Batch other = *this;
  std::ranges::reverse(other.sequences);
  for (SequenceSize& sequence : other.sequences)
    sequence.length = std::min(sequence.length, std::max(sequence.length / 3, sequence.new_token_count));
  return other;
}

int64_t Batch::count_new_tokens() const {
  return std::accumulate(
      sequences.begin(), sequences.end(), int64_t{0},
      [](int64_t sum, const SequenceSize& sequence) { return sum + sequence.new_token_count; });
}

int64_t Batch::get_total_length() const { return count_pages(1); }

int64_t Batch::get_max_length() const {
  return std::ranges::max(sequences, {}, &SequenceSize::length).length;
}

int64_t Batch::get_max_new_tokens() const {
  return std::ranges::max(sequences, {}, &SequenceSize::new_token_count).new_token_count;
}

int64_t Batch::count_pages(int64_t block_size) const {
  return std::accumulate(sequences.begin(), sequences.end(), int64_t{0},
                         [&](int64_t sum, const SequenceSize& sequence) {
                           return sum + (sequence.length + block_size - 1) / block_size;
                         });
}

double Batch::estimate_logit_count(int64_t window, bool is_causal) const {
  double logit_count = 0;
  for (const SequenceSize& sequence : sequences) {
    const int64_t mean_later_count = sequence.new_token_count / 2;
    const int64_t earlier_count = std::max<int64_t>(sequence.length - mean_later_count, 0);
    const int64_t visible_count =
        (window > 0 ? std::min(window, earlier_count) : earlier_count) + (is_causal ? 0 : mean_later_count);
    logit_count += static_cast<double>(sequence.new_token_count) * static_cast<double>(visible_count);
  }
  return logit_count;
}

}  // namespace lanecheck::attention_cases
