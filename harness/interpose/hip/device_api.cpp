// The HIP functions whose types or values differ from those of the CUDA function that each one calls.
// aliases.ld has those that do not differ.
#include <algorithm>
#include <cstring>

#include "harness/interpose/hip_abi.h"
#include "harness/interpose/runtime/device_model.h"
#include "harness/interpose/runtime/runtime.h"

namespace lanecheck::interpose {

const RuntimeNames kRuntimeNames{"hip", "libamdhip64", "compile it as HIP, as lanecheck_add_plugin does"};

LANECHECK_CUDA_API Error hipInit(unsigned /*flags*/) { return Error::Success; }
LANECHECK_CUDA_API Error hipRuntimeGetVersion(int* version) { return store_result(version, kHipVersion); }

LANECHECK_CUDA_API const char* hipGetErrorName(Error error) {
  if (error == Error::Success) return "hipSuccess";
  if (error == Error::MemoryAllocation) return "hipErrorOutOfMemory";
  if (error == Error::InvalidResourceHandle) return "hipErrorInvalidHandle";
  if (error == Error::SymbolNotFound) return "hipErrorNotFound";
  if (error == Error::LaunchTimeout) return "hipErrorLaunchTimeOut";
#define LANECHECK_RETURN_HIP_NAME(name, value, description) \
  if (error == Error::name) return "hipError" #name;
  LANECHECK_CUDA_ERRORS(LANECHECK_RETURN_HIP_NAME)
  return "hipErrorUnknown";
}

LANECHECK_CUDA_API Error hipDeviceGetAttribute(int* value, int attribute, int device) {
#define LANECHECK_FORWARD_ATTRIBUTE(name, hip_value, cuda_value) \
  if (attribute == (hip_value)) return cudaDeviceGetAttribute(value, cuda_value, device);
  LANECHECK_HIP_ATTRIBUTES(LANECHECK_FORWARD_ATTRIBUTE)
  return store_result(value, 0);
}

LANECHECK_CUDA_API Error hipGetDevicePropertiesR0600(HipDeviceProperties* properties, int ordinal) {
  return run_api_call([&](Runtime& runtime) {
    require_api(properties != nullptr);
    DeviceProperties device{};
    require_success(cudaGetDeviceProperties(&device, ordinal));
    const DeviceModel model = get_device_model(runtime.get_target());
    *properties = {};
    std::ranges::copy(device.name, properties->name);
    std::ranges::copy(runtime.get_target().name, properties->architecture_name);
    std::ranges::copy(device.max_block, properties->max_block);
    std::ranges::copy(device.max_grid, properties->max_grid);
    properties->clock_khz = model.clock_khz;
    properties->memory_clock_khz = model.memory_clock_khz;
    properties->max_multiprocessor_shared_bytes = device.multiprocessor_shared_bytes;
#define X(member) properties->member = device.member;
    // clang-format off
    X(global_bytes) X(block_shared_bytes) X(block_register_count) X(warp_size) X(max_pitch)
    X(max_block_threads) X(constant_bytes) X(major) X(minor) X(texture_alignment) X(texture_pitch_alignment)
    X(multiprocessor_count) X(can_map_host_memory) X(surface_alignment) X(has_concurrent_kernels)
    X(has_unified_addressing) X(memory_bus_bits) X(l2_cache_bytes) X(max_multiprocessor_threads)
    X(multiprocessor_shared_bytes) X(multiprocessor_register_count) X(has_managed_memory)
    X(has_cooperative_launch) X(opt_in_shared_bytes) X(max_multiprocessor_blocks)
    // clang-format on
#undef X
  });
}

LANECHECK_CUDA_API Error hipFuncGetAttributes(HipFunctionAttributes* attributes, const void* function) {
  return run_api_call([&](Runtime& /*runtime*/) {
    require_api(attributes != nullptr);
    FunctionAttributes source{};
    require_success(cudaFuncGetAttributes(&source, function));
    *attributes = {};
    attributes->max_dynamic_shared_bytes = source.max_dynamic_shared_bytes;
    attributes->max_block_threads = source.max_block_threads;
    attributes->register_count = source.register_count;
    attributes->static_shared_bytes = source.static_shared_bytes;
  });
}

LANECHECK_CUDA_API Error hipPointerGetAttributes(HipPointerAttributes* attributes, void* pointer) {
  PointerAttributes source{};
  if (const Error error = cudaPointerGetAttributes(&source, pointer); error != Error::Success) return error;
  return store_result(attributes, {source.type, source.device, source.device_pointer, source.host_pointer,
                                   source.type == MemoryType::managed ? 1 : 0, 0});
}

LANECHECK_CUDA_API Error hipMemcpyHtoDAsync(void* destination, const void* source, size_t bytes,
                                            StreamHandle stream) {
  return cudaMemcpyAsync(destination, source, bytes, CopyKind::host_to_device, stream);
}
LANECHECK_CUDA_API Error hipMemcpyDtoHAsync(void* destination, const void* source, size_t bytes,
                                            StreamHandle stream) {
  return cudaMemcpyAsync(destination, source, bytes, CopyKind::device_to_host, stream);
}
LANECHECK_CUDA_API Error hipMemcpyDtoDAsync(void* destination, const void* source, size_t bytes,
                                            StreamHandle stream) {
  return cudaMemcpyAsync(destination, source, bytes, CopyKind::device_to_device, stream);
}
LANECHECK_CUDA_API Error hipMemcpyHtoD(void* destination, const void* source, size_t bytes) {
  return hipMemcpyHtoDAsync(destination, source, bytes, nullptr);
}
LANECHECK_CUDA_API Error hipMemcpyDtoH(void* destination, const void* source, size_t bytes) {
  return hipMemcpyDtoHAsync(destination, source, bytes, nullptr);
}
LANECHECK_CUDA_API Error hipMemcpyDtoD(void* destination, const void* source, size_t bytes) {
  return hipMemcpyDtoDAsync(destination, source, bytes, nullptr);
}

}  // namespace lanecheck::interpose
