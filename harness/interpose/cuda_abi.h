// The binary interface of the CUDA 13 runtime, declared here so that no CUDA Toolkit is needed to build.
// tests/interpose/abi_test.cpp compares it with the toolkit's headers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "reference/emulator/core/types.h"

// NAME, VALUE, DESCRIPTION: the errors that the substitute returns, without the prefix cudaError.
#define LANECHECK_CUDA_ERRORS(X)                                                          \
  X(InvalidValue, 1, "invalid argument")                                                  \
  X(MemoryAllocation, 2, "out of memory")                                                 \
  X(InvalidConfiguration, 9, "invalid configuration argument")                            \
  X(InvalidPitchValue, 12, "invalid pitch argument")                                      \
  X(InvalidSymbol, 13, "invalid device symbol")                                           \
  X(InvalidMemcpyDirection, 21, "invalid copy direction for memcpy")                      \
  X(MissingConfiguration, 52, "the launch has no configuration")                          \
  X(InvalidDeviceFunction, 98, "invalid device function")                                 \
  X(InvalidDevice, 101, "invalid device ordinal")                                         \
  X(UnsupportedLimit, 215, "unsupported limit")                                           \
  X(InvalidResourceHandle, 400, "invalid resource handle")                                \
  X(IllegalState, 401, "the operation is invalid in this state")                          \
  X(SymbolNotFound, 500, "named symbol not found")                                        \
  X(LaunchTimeout, 702, "the launch timed out")                                           \
  X(Assert, 710, "device-side assert triggered")                                          \
  X(HostMemoryAlreadyRegistered, 712, "the host memory is already registered")            \
  X(HostMemoryNotRegistered, 713, "the host memory is not registered")                    \
  X(NotSupported, 801, "operation not supported")                                         \
  X(StreamCaptureUnsupported, 900, "the operation is invalid during stream capture")      \
  X(StreamCaptureInvalidated, 901, "an earlier error has invalidated the stream capture") \
  X(StreamCaptureUnmatched, 903, "the capture did not begin in this stream")

// Opens the definition of an exported function.
#define LANECHECK_CUDA_API extern "C" [[gnu::visibility("default")]]

namespace lanecheck::interpose {

constexpr int kCudaVersion = 13000;
constexpr int kMaxDynamicSharedAttribute = 8;  // cudaFuncAttributeMaxDynamicSharedMemorySize

enum class Error : int32_t {
  Success = 0,
#define LANECHECK_DEFINE_ENUMERATOR(name, value, description) name = (value),
  LANECHECK_CUDA_ERRORS(LANECHECK_DEFINE_ENUMERATOR)
#undef LANECHECK_DEFINE_ENUMERATOR
};

using Dim3 = emulator::Index3;
using StreamHandle = void*;

enum class MemoryType : int32_t { unregistered, host, device, managed };
enum class CopyKind : int32_t { host_to_host, host_to_device, device_to_host, device_to_device, inferred };
enum class CaptureStatus : int32_t { none, active, invalidated };

struct PointerAttributes {
  MemoryType type;
  int32_t device;
  void* device_pointer;
  void* host_pointer;
  int64_t reserved[8];
};

struct FunctionAttributes {
  size_t static_shared_bytes;
  size_t constant_bytes;
  size_t local_bytes;
  int32_t max_block_threads;
  int32_t register_count;
  int32_t ptx_architecture;
  int32_t binary_architecture;
  int32_t cache_mode;
  int32_t max_dynamic_shared_bytes;
  int32_t preferred_carveout;
  int32_t unused[22];
};

struct LaunchAttribute {
  static constexpr int32_t kClusterDimension = 4;

  int32_t id;
  alignas(8) Dim3 cluster;  // The member of a union that kClusterDimension selects.
  char other_members[52];
};

struct ExtendedLaunchConfig {
  Dim3 grid;
  Dim3 block;
  size_t dynamic_shared_bytes;
  StreamHandle stream;
  const LaunchAttribute* attributes;
  uint32_t attribute_count;

  emulator::LaunchConfig get_launch_config() const {
    emulator::LaunchConfig config{grid, block, dynamic_shared_bytes};
    for (uint32_t index = 0; index < attribute_count; ++index) {
      if (attributes[index].id == LaunchAttribute::kClusterDimension)
        config.cluster = attributes[index].cluster;
    }
    return config;
  }
};

struct DeviceProperties {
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
  size_t constant_bytes;
  int32_t major;
  int32_t minor;
  size_t texture_alignment;
  size_t texture_pitch_alignment;
  int32_t multiprocessor_count;
  int32_t is_integrated;
  int32_t can_map_host_memory;
  int32_t texture_and_surface_limits[39];
  size_t surface_alignment;
  int32_t has_concurrent_kernels;
  int32_t bus_information[6];
  int32_t has_unified_addressing;
  int32_t memory_bus_bits;
  int32_t l2_cache_bytes;
  int32_t max_persisting_l2_bytes;
  int32_t max_multiprocessor_threads;
  int32_t cache_and_priority_flags[3];
  size_t multiprocessor_shared_bytes;
  int32_t multiprocessor_register_count;
  int32_t has_managed_memory;
  int32_t host_memory_flags[7];
  int32_t has_cooperative_launch;
  size_t opt_in_shared_bytes;
  int32_t page_table_flags[2];
  int32_t max_multiprocessor_blocks;
  int32_t max_access_policy_bytes;
  size_t reserved_shared_bytes;
  int32_t interoperability_flags[11];
  int32_t has_cluster_launch;
  int32_t unused[64];
};

}  // namespace lanecheck::interpose
