#pragma once

#include "reference/ops/paged_attention/oracle/projection.h"

namespace lanecheck::attention_oracle {

struct TestResults {
  TestSummary summary;
  std::vector<bool> is_row_rejected;
};

// Tests each direction in the whole tensor, and in each sequence, head, token and row. `rows` is indexed by
// token · q_heads + head.
TestResults test_projections(const Attention& attention, const std::vector<RowProjections>& rows);

}  // namespace lanecheck::attention_oracle
