#pragma once

#include "harness/interpose/runtime/runtime.h"
#include "reference/emulator/core/device.h"

namespace lanecheck::interpose {

// A copy or fill as a launch, so that the device's graph captures it and its accesses are checked.
emulator::Launch make_transfer_launch(emulator::EmulatedDevice& device, const Transfer& transfer,
                                      bool is_checked);

}  // namespace lanecheck::interpose
