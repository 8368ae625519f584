#include "harness/explain/perturbation.h"

#include <cmath>

#include "reference/numerics/convert.h"

namespace lanecheck {

ReportedSlice PerturbationRunner::trace_dataflow(const SliceRequest& request) {
  memory_ = run_.reset_memory();
  return run_.send_run_request({.slice_request = request}).emulator_report.value().slice.value();
}

void PerturbationRunner::run_with_poisoned_input(const std::string& input,
                                                 const std::vector<int64_t>& indices) {
  memory_ = run_.reset_memory();
  const Tensor scalar(validated_call_.get_inputs().at(input).get_dtype(), {1});
  const uint64_t top_bit = uint64_t{1} << (8 * scalar.get_element_size() - 1);
  for (const int64_t index : indices) {
    const Tensor poisoned =
        scalar.view_memory(run_.get_image().get_element_address(memory_, input, /*output=*/false, index));
    poisoned.set_bits(0, is_float(scalar.get_dtype()) ? narrow_bits(scalar.get_dtype(), NAN)
                                                      : poisoned.get_bits(0) ^ top_bit);
  }
  run_.send_run_request({});
}

Tensor PerturbationRunner::read_element() const {
  return Tensor(output_.dtype, {1})
      .view_memory(run_.get_image().get_element_address(memory_, output_.name, /*output=*/true, index_))
      .make_copy();
}

}  // namespace lanecheck
