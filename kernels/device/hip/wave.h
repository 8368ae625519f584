#pragma once

#include "kernels/device/cuda_compat.h"

namespace lanecheck::device {

template <class T>
__device__ __forceinline__ T shuffle(T value, int source_lane, int width) {
  static_assert(sizeof(T) == 4);
  return __shfl(value, source_lane, width);
}

template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int distance, int width) {
  static_assert(sizeof(T) == 4);
  return __shfl_xor(value, distance, width);
}

}  // namespace lanecheck::device
