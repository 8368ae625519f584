#include "reference/ops/paged_attention/model_output.h"

#include "reference/numerics/rows.h"

namespace lanecheck {

void ModelOutput::store_row(int64_t row, const float* values) {
  const int64_t head_dim = tensor_.get_dim(-1);
  narrow_row(tensor_.get_dtype(), values, tensor_.get_address(row * head_dim), head_dim);
  for (int64_t index = row * head_dim; observed_ != nullptr && index < (row + 1) * head_dim; ++index) {
    if (!is_as_expected(*observed_, tensor_, index)) has_difference_ = true;
  }
}

}  // namespace lanecheck
