// Launching on a real GPU of either vendor. The runtime's synchronize() reports a call that fails here.
#pragma once

#include <utility>

#include "kernels/device/gpu_api.h"

namespace lanecheck::device {

template <class... P>
bool fits(void (*kernel)(P...), int threads, size_t shared_bytes) {
  GPU(FuncAttributes) attributes{};
  int ordinal = 0;
  int limit = 0;
  return record_launch_status(GPU(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(kernel))) &&
         record_launch_status(GPU(GetDevice)(&ordinal)) &&
         record_launch_status(GPU(DeviceGetAttribute)(&limit, kSharedMemoryLimit, ordinal)) && threads > 0 &&
         threads <= attributes.maxThreadsPerBlock &&
         attributes.sharedSizeBytes + shared_bytes <= static_cast<size_t>(limit);
}

inline void launch_untyped(const void* kernel, const LaunchShape& shape, void** arguments) {
  GPU(FuncAttributes) attributes{};
  if (!record_launch_status(GPU(FuncGetAttributes)(&attributes, kernel))) return;
  // Never lowered, since a captured launch may need the larger size.
  if (shape.shared_bytes > static_cast<size_t>(attributes.maxDynamicSharedSizeBytes) &&
      !record_launch_status(GPU(FuncSetAttribute)(kernel, GPU(FuncAttributeMaxDynamicSharedMemorySize),
                                                  static_cast<int>(shape.shared_bytes)))) {
    return;
  }
  record_launch_status(enqueue_kernel(kernel, attributes, shape, arguments));
}

template <class... P, class... A>
void launch(void (*kernel)(P...), const LaunchShape& shape, A&&... arguments) {
  const auto launch_with_parameter_types = [&](P... converted) {
    void* addresses[]{static_cast<void*>(&converted)..., nullptr};  // An array cannot be empty.
    launch_untyped(reinterpret_cast<const void*>(kernel), shape, addresses);
  };
  launch_with_parameter_types(std::forward<A>(arguments)...);
}

__device__ __forceinline__ unsigned char* dynamic_shared() {
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory is never initialised.
  extern __shared__ __align__(128) unsigned char lanecheck_dynamic_shared[];
  return lanecheck_dynamic_shared;
}

__device__ __forceinline__ void wait_for_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void allow_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace lanecheck::device
