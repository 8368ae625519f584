// Device queries and settings. There is one device.
#include <array>
#include <climits>
#include <cstdio>

#include "harness/interpose/runtime/device_model.h"
#include "harness/interpose/runtime/runtime.h"

namespace lanecheck::interpose {
namespace {

// What is not set is zero, which denies the feature.
DeviceProperties make_properties(Runtime& runtime) {
  constexpr int kRegisterCount = 1 << 16;
  const Target& target = runtime.get_target();
  const DeviceModel model = get_device_model(target);
  const bool is_amd = target.vendor == Vendor::amd;
  DeviceProperties properties{};
  std::snprintf(properties.name, sizeof properties.name, "%s (emulated by lanecheck)", model.product);
  properties.global_bytes = model.memory_bytes;
  properties.block_shared_bytes = get_default_shared_bytes(target);
  properties.block_register_count = properties.multiprocessor_register_count = kRegisterCount;
  properties.warp_size = target.wave_size;
  properties.max_pitch = properties.max_grid[0] = INT_MAX;
  properties.max_block_threads = properties.max_block[0] = properties.max_block[1] = kMaxBlockThreads;
  properties.max_block[2] = is_amd ? kMaxBlockThreads : 64;
  properties.max_grid[1] = properties.max_grid[2] = UINT16_MAX;
  properties.constant_bytes = 64 << 10;
  // gfx1151 is 11.5, and its generation is 0x1151.
  properties.major =
      is_amd ? (target.generation >> 12) * 10 + (target.generation >> 8 & 15) : target.generation / 10;
  properties.minor = is_amd ? target.generation >> 4 & 15 : target.generation % 10;
  properties.texture_alignment = properties.surface_alignment = 512;
  properties.texture_pitch_alignment = 32;
  properties.multiprocessor_count = runtime.get_host().get_multiprocessor_count();
  properties.can_map_host_memory = properties.has_unified_addressing = properties.has_managed_memory = 1;
  properties.has_concurrent_kernels = properties.has_cooperative_launch = 1;
  properties.memory_bus_bits = model.memory_bus_bits;
  properties.l2_cache_bytes = model.l2_cache_bytes;
  properties.max_multiprocessor_threads = model.max_multiprocessor_threads;
  properties.max_multiprocessor_blocks = model.max_multiprocessor_blocks;
  properties.opt_in_shared_bytes = target.shared_memory_bytes;
  properties.reserved_shared_bytes = get_reserved_shared_bytes(target);
  properties.multiprocessor_shared_bytes = target.shared_memory_bytes + get_reserved_shared_bytes(target);
  properties.has_cluster_launch = !is_amd && target.generation >= 90 ? 1 : 0;
  return properties;
}

// The keys are the values of cudaDeviceAttr.
int64_t get_attribute(Runtime& runtime, int attribute) {
  const DeviceProperties device = make_properties(runtime);
  const DeviceModel model = get_device_model(runtime.get_target());
  const std::map<int, int64_t> values{{1, device.max_block_threads},
                                      {2, device.max_block[0]},
                                      {3, device.max_block[1]},
                                      {4, device.max_block[2]},
                                      {5, device.max_grid[0]},
                                      {6, device.max_grid[1]},
                                      {7, device.max_grid[2]},
                                      {8, device.block_shared_bytes},
                                      {9, device.constant_bytes},
                                      {10, device.warp_size},
                                      {11, device.max_pitch},
                                      {12, device.block_register_count},
                                      {13, model.clock_khz},
                                      {14, device.texture_alignment},
                                      {16, device.multiprocessor_count},
                                      {19, device.can_map_host_memory},
                                      {31, device.has_concurrent_kernels},
                                      {36, model.memory_clock_khz},
                                      {37, device.memory_bus_bits},
                                      {38, device.l2_cache_bytes},
                                      {39, device.max_multiprocessor_threads},
                                      {41, device.has_unified_addressing},
                                      {51, device.texture_pitch_alignment},
                                      {75, device.major},
                                      {76, device.minor},
                                      {81, device.multiprocessor_shared_bytes},
                                      {82, device.multiprocessor_register_count},
                                      {83, device.has_managed_memory},
                                      {95, device.has_cooperative_launch},
                                      {97, device.opt_in_shared_bytes},
                                      {106, device.max_multiprocessor_blocks},
                                      {111, device.reserved_shared_bytes},
                                      {120, device.has_cluster_launch}};
  constexpr int kLastAttribute = 147;
  require_api(attribute >= 1 && attribute <= kLastAttribute);
  return values.contains(attribute) ? values.at(attribute) : 0;
}

// By cudaLimit. They are reported as they were set, and have no effect.
size_t& get_limit(int limit) {
  static std::array<size_t, 7> limits{1 << 10, 1 << 20, 8 << 20, 2, 2048, 64, 0};
  require_api(limit >= 0 && limit < std::ssize(limits), Error::UnsupportedLimit);
  return limits[limit];
}

}  // namespace

LANECHECK_CUDA_API Error cudaGetDeviceCount(int* count) { return store_result(count, 1); }
LANECHECK_CUDA_API Error cudaGetDevice(int* device) { return store_result(device, 0); }
LANECHECK_CUDA_API Error cudaGetDeviceFlags(unsigned* flags) { return store_result(flags, 0U); }
LANECHECK_CUDA_API Error cudaDriverGetVersion(int* version) { return store_result(version, kCudaVersion); }
LANECHECK_CUDA_API Error cudaRuntimeGetVersion(int* version) { return store_result(version, kCudaVersion); }
LANECHECK_CUDA_API Error cudaDeviceCanAccessPeer(int* can_access, int /*device*/, int /*peer*/) {
  return store_result(can_access, 0);
}

LANECHECK_CUDA_API Error cudaSetDevice(int device) {
  return run_api_call([&](Runtime& /*runtime*/) { require_api(device == 0, Error::InvalidDevice); });
}

LANECHECK_CUDA_API Error cudaInitDevice(int device, unsigned /*device_flags*/, unsigned /*flags*/) {
  return cudaSetDevice(device);
}

LANECHECK_CUDA_API Error cudaGetDeviceProperties(DeviceProperties* properties, int device) {
  return run_api_call([&](Runtime& runtime) {
    require_api(properties != nullptr);
    require_api(device == 0, Error::InvalidDevice);
    *properties = make_properties(runtime);
  });
}

LANECHECK_CUDA_API Error cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return run_api_call([&](Runtime& runtime) {
    require_api(value != nullptr);
    require_api(device == 0, Error::InvalidDevice);
    *value = static_cast<int>(get_attribute(runtime, attribute));
  });
}

LANECHECK_CUDA_API Error cudaDeviceGetLimit(size_t* value, int limit) {
  return run_api_call([&](Runtime& /*runtime*/) {
    require_api(value != nullptr);
    *value = get_limit(limit);
  });
}

LANECHECK_CUDA_API Error cudaDeviceSetLimit(int limit, size_t value) {
  return run_api_call([&](Runtime& /*runtime*/) { get_limit(limit) = value; });
}

LANECHECK_CUDA_API Error cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  if (lowest != nullptr) *lowest = 0;
  if (highest != nullptr) *highest = 0;
  return Error::Success;
}

LANECHECK_CUDA_API Error cudaDeviceSynchronize() {
  return run_api_call([](Runtime& runtime) { runtime.synchronize_stream("cudaDeviceSynchronize", nullptr); });
}

// These only tune performance.
LANECHECK_CUDA_API Error cudaSetDeviceFlags() { return Error::Success; }
LANECHECK_CUDA_API Error cudaDeviceSetCacheConfig() { return Error::Success; }
LANECHECK_CUDA_API Error cudaDeviceSetSharedMemConfig() { return Error::Success; }
LANECHECK_CUDA_API Error cudaCtxResetPersistingL2Cache() { return Error::Success; }
LANECHECK_CUDA_API Error cudaProfilerStart() { return Error::Success; }
LANECHECK_CUDA_API Error cudaProfilerStop() { return Error::Success; }

}  // namespace lanecheck::interpose
