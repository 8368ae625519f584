#pragma once

#include "kernels/device/cuda_compat.h"

namespace lanecheck::device {

constexpr unsigned kWholeWarp = 0xffffffff;  // The hardware does not wait for lanes that have exited.

template <class T>
__device__ __forceinline__ T shuffle(T value, int source_lane, int width) {
  static_assert(sizeof(T) == 4);
  return __shfl_sync(kWholeWarp, value, source_lane, width);
}

template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int distance, int width) {
  static_assert(sizeof(T) == 4);
  return __shfl_xor_sync(kWholeWarp, value, distance, width);
}

}  // namespace lanecheck::device
