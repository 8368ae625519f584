// As nvcc does, the build includes this before every .cu file.
#pragma once

#include "kernels/device/emu/host_api.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are nvcc's names.
#define __CUDACC__ 1
#ifndef __CUDA_ARCH__
#define __CUDA_ARCH__ 900
#endif
// NOLINTEND(bugprone-reserved-identifier)

LANECHECK_RUNTIME_API(cuda)
