#pragma once

#include <string>

#include "kernels/device/launch_shape.h"
#include "kernels/plugin.h"

#define GPU(name) hip##name

namespace lanecheck::device {

using DeviceProperties = hipDeviceProp_t;

constexpr const char* kVendor = "AMD";
// A block may use all of it, without opting in.
constexpr hipDeviceAttribute_t kSharedMemoryLimit = hipDeviceAttributeMaxSharedMemoryPerBlock;

// The name comes with features, as in "gfx942:sramecc+:xnack-".
inline std::string get_target_name(const DeviceProperties& gpu) {
  const std::string name = gpu.gcnArchName;
  return name.substr(0, name.find(':'));
}

inline hipError_t enqueue_kernel(const void* kernel, const hipFuncAttributes& /*attributes*/,
                                 const LaunchShape& shape, void** arguments) {
  return hipLaunchKernel(kernel, shape.grid, shape.block, arguments, shape.shared_bytes,
                         static_cast<hipStream_t>(shape.stream));
}

}  // namespace lanecheck::device
