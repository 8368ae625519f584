// The build includes this before every .hip file.
#pragma once

#include "kernels/device/emu/amd.h"
#include "kernels/device/emu/host_api.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are hipcc's names.
#define __HIPCC__ 1
#define __HIP_PLATFORM_AMD__ 1
#define __HIP_DEVICE_COMPILE__ 1
// NOLINTEND(bugprone-reserved-identifier)

LANECHECK_RUNTIME_API(hip)

// HIP rejects a mask of fewer than 64 bits, except for gfx1250. These overloads match such a call best.
#if !defined(__gfx1250__)
#define LANECHECK_REJECT_NARROW_MASK(function)                                    \
  template <class Mask, class... Arguments>                                       \
    requires(sizeof(Mask) < 8)                                                    \
  auto function(Mask mask, Arguments... arguments) {                              \
    static_assert(sizeof(Mask) == 8, "HIP requires a 64-bit mask in " #function); \
    return function(static_cast<uint64_t>(mask), arguments...);                   \
  }
LANECHECK_REJECT_NARROW_MASK(__shfl_sync)
LANECHECK_REJECT_NARROW_MASK(__shfl_xor_sync)
LANECHECK_REJECT_NARROW_MASK(__shfl_up_sync)
LANECHECK_REJECT_NARROW_MASK(__shfl_down_sync)
LANECHECK_REJECT_NARROW_MASK(__ballot_sync)
LANECHECK_REJECT_NARROW_MASK(__any_sync)
LANECHECK_REJECT_NARROW_MASK(__all_sync)
LANECHECK_REJECT_NARROW_MASK(__reduce_add_sync)
LANECHECK_REJECT_NARROW_MASK(__reduce_max_sync)
LANECHECK_REJECT_NARROW_MASK(__reduce_min_sync)
LANECHECK_REJECT_NARROW_MASK(__syncwarp)
#endif

#define HIP_KERNEL_NAME(...) __VA_ARGS__
#define HIP_DYNAMIC_SHARED(type, name) extern __shared__ type name[];
#define hipLaunchKernelGGL(kernel, grid, block, shared_bytes, stream, ...) \
  kernel<<<grid, block, shared_bytes, stream>>>(__VA_ARGS__)
