// For the backends that take no cache hints.
#pragma once

#include "kernels/device/cuda_compat.h"

namespace lanecheck::device {

constexpr int kLineBytes = 128;

__device__ __forceinline__ void prefetch_to_l2(const void* /*global*/) {}

template <class T>
__device__ __forceinline__ void store_retained(T* global, T value) {
  *global = value;
}

}  // namespace lanecheck::device
