// The one header that kernel sources include. It provides CUDA's syntax and intrinsics on every backend, and
// in lanecheck::device what differs between backends. docs/emulator.md lists both.
#pragma once

#if defined(LANECHECK_EMULATOR)
#include "kernels/device/emu/arithmetic.h"
#include "kernels/device/emu/launch.h"
#include "kernels/device/emu/matrix.h"
#include "kernels/device/emu/votes.h"
#include "kernels/device/no_cache_hints.h"
#elif defined(__HIP__)
#include "kernels/device/gpu_launch.h"
#include "kernels/device/hip/arithmetic.h"
#include "kernels/device/hip/wave.h"
#include "kernels/device/no_cache_hints.h"
#elif defined(__CUDACC__)
#include "kernels/device/cuda/arithmetic.h"
#include "kernels/device/cuda/matrix.h"
#include "kernels/device/cuda/mbarrier.h"
#include "kernels/device/cuda/memory.h"
#include "kernels/device/cuda/wave.h"
#include "kernels/device/gpu_launch.h"
#else
#error "Compile kernel sources as CUDA or HIP, or for the emulator through lanecheck_add_emu_plugin()."
#endif

#include "kernels/device/fp8.h"
#include "kernels/device/opaque.h"
