#pragma once

#include "kernels/device/cuda_compat.h"

namespace lanecheck::device {

constexpr int kLineBytes = 128;

__device__ __forceinline__ void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// A store that L2 evicts last. A sector that leaves L2 half written costs a read and a write of DRAM, so this
// is for bytes whose neighbours come later. T has 1, 2 or 4 bytes.
template <class T>
__device__ __forceinline__ void store_retained(T* global, T value) {
#if __CUDA_ARCH__ >= 800
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  const uint32_t bits = value;
  if constexpr (sizeof(T) == 1) {
    asm volatile("st.global.L2::cache_hint.b8 [%0], %1, %2;" ::"l"(global), "r"(bits), "l"(policy)
                 : "memory");
  } else if constexpr (sizeof(T) == 2) {
    asm volatile("st.global.L2::cache_hint.b16 [%0], %1, %2;" ::"l"(global), "r"(bits), "l"(policy)
                 : "memory");
  } else {
    asm volatile("st.global.L2::cache_hint.b32 [%0], %1, %2;" ::"l"(global), "r"(bits), "l"(policy)
                 : "memory");
  }
#else
  *global = value;
#endif
}

}  // namespace lanecheck::device
