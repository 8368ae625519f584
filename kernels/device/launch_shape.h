#pragma once

#include "kernels/device/cuda_compat.h"

namespace lanecheck::device {

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  void* stream = nullptr;
  // Lets the kernel start before the previous one on the stream ends (sm90 and later). It must call
  // wait_for_previous_launch() before it touches memory that the previous kernel uses.
  bool overlap_previous = false;
#if defined(LANECHECK_EMULATOR)
  emulator::CallSite site = emulator::CallSite::current();  // Identifies the kernel in findings.
#endif
};

}  // namespace lanecheck::device
