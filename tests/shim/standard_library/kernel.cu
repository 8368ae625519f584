// The build includes the shim first, so these headers see all of its macros.
#include <cuda_fp8.h>
#include <lanecheck/plugin_helpers.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <stdexcept>
#if __has_include(<format>)
#include <format>
#endif

__device__ __noinline__ void fill_tile(int* tile, int count) {
  std::generate_n(tile, count, [] { return 1; });  // overrun
}

__global__ void overrun_tile(int count, int* output) {
  __shared__ int tile[4];
  fill_tile(tile, count);
  *output = tile[count % 4];
}

static lc_status plan_call(const lc_call* /*call*/, lc_answer* answer) {
  answer->workspace_bytes = sizeof(int);
  return LC_OK;
}

static lc_status launch_kernels(const lc_call* call, lc_answer* /*answer*/) {
  // The plugin's C++ runtime is not the emulator's, so exercise its exceptions and streams around a launch.
  try {
    overrun_tile<<<1, 1, 0, static_cast<cudaStream_t>(call->stream)>>>(5, static_cast<int*>(call->workspace));
    throw std::runtime_error(std::to_string(std::chrono::milliseconds(3).count()));
  } catch (const std::runtime_error& error) {
    std::cerr << "caught " << error.what() << " ms\n";
  }
  return LC_OK;
}

LC_DEFINE_PLUGIN(plan_call, launch_kernels)
