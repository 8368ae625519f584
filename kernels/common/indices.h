#pragma once

#include "kernels/common/call.h"
#include "kernels/device/device.h"

namespace lanecheck::kernels {

// A vector of int32 or int64 positions or slots.
struct Indices {
  const void* data = nullptr;
  uint32_t is_int64 = 0;  // 1 for int64

  static Indices from_tensor(const lc_tensor& tensor) {
    require_supported(tensor.strides[0] == 1, std::string(tensor.name) + " must be contiguous");
    return {tensor.data, tensor.dtype == LC_INT64 ? 1U : 0U};
  }

  // Values are below 2^31, so the high word gives only the sign. A branch on the type would make the loads
  // that follow wait for this one.
  __device__ __forceinline__ int32_t operator[](uint32_t i) const {
    const int32_t* words = static_cast<const int32_t*>(data) + (size_t{i} << is_int64);
    return words[0] | words[is_int64] >> 31;
  }
};

}  // namespace lanecheck::kernels
