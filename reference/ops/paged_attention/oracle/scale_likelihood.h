#pragma once

#include "reference/ops/paged_attention/oracle/projection.h"

// In peaked rows, the roundings of a normalised or rotated query move the logits as far as a small error in
// the scale does. But a kernel rounds at one of a few combinations of points, and once that is identified the
// query is known. See docs/attention_bound.md.
namespace lanecheck::attention_oracle {

// Log-likelihoods of the observed rows, summed over the rows. Empty if no row took part.
struct ScaleLikelihood {
  Matrix by_variant;      // a row per combination of rounding points, and a column per scale factor
  Matrix by_noise_level;  // with the right scale, and query errors that are random

  void accumulate_terms(const ScaleLikelihood& other);
};

// Empty unless the call has a norm or a rotation, and a few keys hold nearly all of the row's weight.
ScaleLikelihood compute_scale_likelihood(const BlockAnalysis& analysis, const Matrix& actual, int64_t row);

TestSummary test_scale_likelihood(const Attention& attention, const ScaleLikelihood& likelihood);

}  // namespace lanecheck::attention_oracle
