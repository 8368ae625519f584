// The CUDA keywords and intrinsics that HIP lacks.
#pragma once

#define HIP_ENABLE_WARP_SYNC_BUILTINS
#include <hip/hip_runtime.h>

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
// clang reads a constant parameter in place without this annotation.
#ifndef __grid_constant__
#define __grid_constant__
#endif

#if defined(__HIP__) && HIP_VERSION_MAJOR < 7
// A wave runs in lockstep, so a compiler barrier is sufficient.
__device__ __forceinline__ void __syncwarp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
#endif
// NOLINTEND(bugprone-reserved-identifier)

// No kernel here uses AMD's matrix units, whose bits differ from one target to the next.
#define LANECHECK_HAS_MMA 0
