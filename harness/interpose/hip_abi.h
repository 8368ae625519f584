// Where the binary interface of HIP 6 and 7 differs from CUDA's, declared here so that no ROCm is needed to
// build. tests/interpose/hip_abi_test.cpp compares it with HIP's headers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "harness/interpose/cuda_abi.h"

// NAME, VALUE, the value of the same cudaDeviceAttr: the attributes that are not zero, without the prefix
// hipDeviceAttribute.
// clang-format off
#define LANECHECK_HIP_ATTRIBUTES(X) \
  X(CanMapHostMemory, 3, 19) X(ClockRate, 5, 13) \
  X(ConcurrentKernels, 8, 31) X(CooperativeLaunch, 10, 95) \
  X(L2CacheSize, 19, 38) X(ComputeCapabilityMajor, 23, 75) \
  X(ManagedMemory, 24, 83) X(MaxBlocksPerMultiProcessor, 25, 106) \
  X(MaxBlockDimX, 26, 2) X(MaxBlockDimY, 27, 3) \
  X(MaxBlockDimZ, 28, 4) X(MaxGridDimX, 29, 5) \
  X(MaxGridDimY, 30, 6) X(MaxGridDimZ, 31, 7) \
  X(MaxThreadsPerBlock, 56, 1) X(MaxThreadsPerMultiProcessor, 57, 39) \
  X(MaxPitch, 58, 11) X(MemoryBusWidth, 59, 37) \
  X(MemoryClockRate, 60, 36) X(ComputeCapabilityMinor, 61, 76) \
  X(MultiprocessorCount, 63, 16) X(MaxRegistersPerBlock, 71, 12) \
  X(MaxRegistersPerMultiprocessor, 72, 82) X(MaxSharedMemoryPerBlock, 74, 8) \
  X(SharedMemPerBlockOptin, 75, 97) X(SharedMemPerMultiprocessor, 76, 81) \
  X(TextureAlignment, 81, 14) X(TexturePitchAlignment, 82, 51) \
  X(TotalConstantMemory, 83, 9) X(UnifiedAddressing, 85, 41) \
  X(WarpSize, 87, 10) X(MaxSharedMemoryPerMultiprocessor, 10002, 81) \
  X(PhysicalMultiProcessorCount, 10015, 16)
// clang-format on

namespace lanecheck::interpose {

constexpr int kHipVersion = 70'000'000;

struct HipPointerAttributes {
  MemoryType type;
  int32_t device;
  void* device_pointer;
  void* host_pointer;
  int32_t is_managed;
  uint32_t allocation_flags;
};

struct HipFunctionAttributes {
  int32_t binary_architecture;
  int32_t cache_mode;
  size_t constant_bytes;
  size_t local_bytes;
  int32_t max_dynamic_shared_bytes;
  int32_t max_block_threads;
  int32_t register_count;
  int32_t preferred_carveout;
  int32_t ptx_architecture;
  size_t static_shared_bytes;
};

struct HipDeviceProperties {
  char name[256];
  char identifiers[28];
  size_t global_bytes;
  size_t block_shared_bytes;
  int32_t block_register_count;
  int32_t warp_size;
  size_t max_pitch;
  int32_t max_block_threads;
  int32_t max_block[3];
  int32_t max_grid[3];
  int32_t clock_khz;
  size_t constant_bytes;
  int32_t major;
  int32_t minor;
  size_t texture_alignment;
  size_t texture_pitch_alignment;
  int32_t has_overlap;
  int32_t multiprocessor_count;
  int32_t has_timeout;
  int32_t is_integrated;
  int32_t can_map_host_memory;
  int32_t compute_mode;
  int32_t texture_and_surface_limits[40];
  size_t surface_alignment;
  int32_t has_concurrent_kernels;
  int32_t bus_information[6];
  int32_t has_unified_addressing;
  int32_t memory_clock_khz;
  int32_t memory_bus_bits;
  int32_t l2_cache_bytes;
  int32_t max_persisting_l2_bytes;
  int32_t max_multiprocessor_threads;
  int32_t cache_and_priority_flags[3];
  size_t multiprocessor_shared_bytes;
  int32_t multiprocessor_register_count;
  int32_t has_managed_memory;
  int32_t host_memory_flags[8];
  int32_t has_cooperative_launch;
  int32_t has_multi_device_launch;
  size_t opt_in_shared_bytes;
  int32_t page_table_flags[2];
  int32_t max_multiprocessor_blocks;
  int32_t max_access_policy_bytes;
  size_t reserved_shared_bytes;
  int32_t unused[108];
  char architecture_name[256];
  size_t max_multiprocessor_shared_bytes;
  int32_t instruction_clock_khz;
  uint32_t feature_flags;
  void* flush_registers[2];
  int32_t multi_device_flags[6];
};

}  // namespace lanecheck::interpose
