#pragma once

#include "reference/ops/paged_attention/oracle/formula.h"

namespace lanecheck::attention_oracle {

// The errors of weights that may be subnormal in the kernel. Each member is empty if there are none.
struct Underflow {
  Matrix variance;
  Matrix flushable;  // the weights that may become 0
  Matrix bias;       // of the others' errors, the part that a segment of keys may share
  Matrix worst_case;
};

// The errors in each key's weight, shaped as Softmax::weights unless said otherwise.
struct KeyErrors {
  Matrix rounding_variance;  // per unit of relative variance in one rounding
  Matrix logit_variance;
  Matrix worst_case;  // from unobserved keys that are bounded by their worst case; empty if all are observed

  Eigen::ArrayXd sink_logit_variance;  // one per row
  Eigen::ArrayXd tied_fraction;        // fraction of a row's weight on keys with nearly equal logits

  Underflow underflow{};
  bool rows_share_logit_errors = false;  // since logit_variance includes unobserved keys
};

KeyErrors compute_key_errors(const Block& block, const Matrix& queries, const StoredCache& keys,
                             const Softmax& exact);

}  // namespace lanecheck::attention_oracle
