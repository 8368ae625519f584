#pragma once

#include "reference/numerics/microscaling.h"
#include "reference/tensor/tensor.h"

namespace lanecheck {

// Files, plugins and Python have E2M1 and E8M0 tensors as uint8.
inline Tensor view_with_public_dtype(const Tensor& tensor) {
  return is_microscaling(tensor.get_dtype()) ? tensor.view_with_dtype(DType::uint8) : tensor;
}

}  // namespace lanecheck
