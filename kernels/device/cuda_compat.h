// CUDA's keywords, built-in variables and intrinsics, for the headers that all backends share.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(LANECHECK_EMULATOR)
#include "kernels/device/emu/atomics.h"
#include "kernels/device/emu/intrinsics.h"
#include "kernels/device/emu/language.h"
#include "kernels/device/emu/vector_types.h"
#elif defined(__HIP_PLATFORM_AMD__)
#include "kernels/device/hip/language.h"
#else
#include <cuda_runtime.h>
#endif
