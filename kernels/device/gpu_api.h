// The vendors' host APIs under one macro: GPU(Malloc) is cudaMalloc or hipMalloc. The few calls that HIP
// does not mirror are in each vendor's host_api.h.
#pragma once

#if defined(__HIP_PLATFORM_AMD__)
#include "kernels/device/hip/host_api.h"
#else
#include "kernels/device/cuda/host_api.h"
#endif

namespace lanecheck::device {

// The first launch that failed since the runtime last reported one. The vendor's last error is not
// sufficient: before ROCm 7, any call that succeeds erases it.
inline thread_local GPU(Error_t) launch_failure = GPU(Success);

inline bool record_launch_status(GPU(Error_t) status) {
  if (launch_failure == GPU(Success)) launch_failure = status;
  return status == GPU(Success);
}

}  // namespace lanecheck::device
