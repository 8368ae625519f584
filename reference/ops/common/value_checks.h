// Checks of the values in an input, as opposed to its type and shape.
#pragma once

#include "reference/ops/common/validation.h"

namespace lanecheck {

// For the scales of unquantised tensors, which frameworks pass anyway: each is absent or all 1.
// `reason` says why in the error message.
void require_unit_scales(const InputReader& reader, const std::vector<std::string>& names,
                         std::string_view reason);

// Whether `tensor` is f32 and `type` can represent each of its values.
bool is_widened_from(DType type, const Tensor& tensor);

}  // namespace lanecheck
