#pragma once

#include "golden/ops/paged_attention/config.h"
#include "reference/tensor/tensor.h"

namespace lanecheck::attention_cases {

struct SequenceSize {
  int64_t length;  // after the call
  int64_t new_token_count;
};

// The sizes of a case's sequences. They follow from the configuration alone.
struct Batch {
  std::vector<SequenceSize> sequences;

  explicit Batch(const AttentionConfig& config);

  // A batch with the same token count and no more pages, but with shorter sequences in another order.
  Batch make_priming_batch() const;

  int64_t count_new_tokens() const;
  int64_t get_total_length() const;
  int64_t get_max_length() const;
  int64_t get_max_new_tokens() const;
  int64_t count_pages(int64_t block_size) const;
  // Approximately the number of unmasked (query token, key) pairs. `window` is 0 for no window.
  double estimate_logit_count(int64_t window, bool is_causal) const;
};

}  // namespace lanecheck::attention_cases
