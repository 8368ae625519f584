#pragma once

#include "kernels/device/device.h"

namespace lanecheck::kernels {

// (tokens, heads, D), 16-bit.
struct Heads {
  uint16_t* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  __device__ __forceinline__ uint16_t* get_row(uint32_t token, uint32_t head) const {
    return data + token * token_stride + head * head_stride;
  }
};

}  // namespace lanecheck::kernels
