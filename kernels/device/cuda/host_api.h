#pragma once

#include <string>

#include "kernels/device/launch_shape.h"
#include "kernels/plugin.h"

#define GPU(name) cuda##name

namespace lanecheck::device {

using DeviceProperties = cudaDeviceProp;

constexpr const char* kVendor = "NVIDIA";
constexpr cudaDeviceAttr kSharedMemoryLimit = cudaDevAttrMaxSharedMemoryPerBlockOptin;

inline std::string get_target_name(const DeviceProperties& gpu) {
  return "sm" + std::to_string(10 * gpu.major + gpu.minor);
}

inline cudaError_t enqueue_kernel(const void* kernel, const cudaFuncAttributes& attributes,
                                  const LaunchShape& shape, void** arguments) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  // Code compiled for an older GPU has no wait_for_previous_launch(), whichever GPU runs it.
  const bool is_overlap_enabled = shape.overlap_previous && attributes.ptxVersion >= 90;
  const cudaLaunchConfig_t config{.gridDim = shape.grid,
                                  .blockDim = shape.block,
                                  .dynamicSmemBytes = shape.shared_bytes,
                                  .stream = static_cast<cudaStream_t>(shape.stream),
                                  .attrs = &overlap,
                                  .numAttrs = is_overlap_enabled ? 1U : 0U};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

}  // namespace lanecheck::device
