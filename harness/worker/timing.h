#pragma once

#include "harness/worker/device.h"

namespace lanecheck {

// Times request.call on `device`, and request.baseline on `baseline_device` unless that is null. `host_copy`
// has the buffers of request.call. See docs/performance.md for the method.
KernelTiming measure_launch_times(const TimeRequest& request, const Device& device,
                                  const Device* baseline_device, const std::byte* host_copy);

}  // namespace lanecheck
