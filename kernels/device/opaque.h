// Optimisation barriers that prevent scratch use, spills and inexact folds on AMD. No-ops elsewhere.
#pragma once

#include "kernels/device/cuda_compat.h"

namespace lanecheck::device {

// Hides the origin of a 32-bit value from the optimiser. It costs no instruction.
template <class T>
__device__ __forceinline__ T opaque(T value) {
#if defined(__HIP__)
  asm("" : "+v"(value));
#endif
  return value;
}

// Forces a reload of `parameter`, which must be the kernel's first parameter. The compiler would
// otherwise load every field at the start and spill them across a long loop.
template <class T>
__device__ __forceinline__ const T& reread_first_parameter([[maybe_unused]] const T& parameter) {
#if defined(__HIP__)
  auto* parameters = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(parameters));
  return *(const T*)parameters;  // Only this form of cast changes the address space.
#else
  return parameter;  // NOLINT(bugprone-return-const-ref-from-parameter): it outlives the kernel
#endif
}

}  // namespace lanecheck::device
