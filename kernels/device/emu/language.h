// CUDA's keywords and built-in variables for a host compiler.
#pragma once

#include "reference/emulator/source/kernel_api.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
// A host thread runs one block at a time, so __shared__ variables are thread-local.
#if defined(LANECHECK_TRACED)
// GCC does not instrument structures that are passed or returned in memory, so every call is inlined.
#define __global__ __attribute__((flatten, noinline))
#define __shared__ thread_local __align__(lanecheck::emulator::kSharedArraySpacing)
// The builtins would be expanded after the accesses have been instrumented.
#define __builtin_memcpy memcpy
#define __builtin_memmove memmove
#define __builtin_memset memset
#else
#define __global__
#define __shared__ thread_local
#endif
// Other lanes store through the same pointer during a barrier, which a host compiler would assume impossible.
#define __restrict__
// NOLINTEND(bugprone-reserved-identifier)

// The last parameter of a function whose findings have the caller's line.
#define LANECHECK_CALL_SITE lanecheck::emulator::CallSite site = lanecheck::emulator::CallSite::current()

// The emulator sets these before it switches to a lane, so they are constant within a kernel.
#define LANECHECK_BUILTIN_VARIABLE(Type, name, symbol) \
  [[gnu::visibility("default"), gnu::tls_model("initial-exec")]] extern __thread Type const name asm(#symbol)

LANECHECK_BUILTIN_VARIABLE(lanecheck::emulator::Index3, threadIdx, lanecheck_thread_index);
LANECHECK_BUILTIN_VARIABLE(lanecheck::emulator::Index3, blockIdx, lanecheck_block_index);
LANECHECK_BUILTIN_VARIABLE(lanecheck::emulator::Index3, blockDim, lanecheck_block_size);
LANECHECK_BUILTIN_VARIABLE(lanecheck::emulator::Index3, gridDim, lanecheck_grid_size);
LANECHECK_BUILTIN_VARIABLE(int, warpSize, lanecheck_wave_size);

namespace lanecheck::device {
LANECHECK_BUILTIN_VARIABLE(unsigned char*, dynamic_shared_begin, lanecheck_dynamic_shared);
}  // namespace lanecheck::device
