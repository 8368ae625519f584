// The part of the driver API that accompanies the runtime API: tensor maps, and a few queries. The library
// libcuda.so.1 is empty and depends on this one. These functions' error codes equal the runtime's.
#include <algorithm>
#include <cstring>
#include <string_view>

#include "harness/interpose/run_log.h"
#include "harness/interpose/runtime/runtime.h"
#include "reference/emulator/ptx/matrix/tensor_map.h"
#include "reference/error.h"

namespace lanecheck::interpose {

const RuntimeNames kRuntimeNames{
    "cuda", "libcudart.so.13",
    "link it with CUDA 13's shared runtime (nvcc -cudart shared), as lanecheck_add_plugin does"};

namespace {

Error store_tensor_map(void* map, const emulator::ptx::TensorMapDescription& description) {
  if (const auto error = description.find_error()) {
    print_message("invalid or unsupported tensor map: " + *error);
    log_event(RunEvent::finding);
    return Error::InvalidValue;
  }
  const emulator::ptx::EncodedTensorMap encoded = encode_tensor_map(description);
  std::memcpy(map, encoded.data(), encoded.size());
  return Error::Success;
}

}  // namespace

LANECHECK_CUDA_API Error cuTensorMapEncodeTiled(void* map, emulator::ptx::TensorElementType element_type,
                                                uint32_t rank, void* address, const uint64_t* sizes,
                                                const uint64_t* strides, const uint32_t* box_sizes,
                                                const uint32_t* element_strides, uint32_t interleave,
                                                uint32_t swizzle, uint32_t l2_promotion, uint32_t fill) {
  emulator::ptx::TensorMapDescription description{.element_type = element_type,
                                                  .rank = rank,
                                                  .address = reinterpret_cast<uintptr_t>(address),
                                                  .interleave = interleave,
                                                  .swizzle = swizzle,
                                                  .l2_promotion = l2_promotion,
                                                  .out_of_bounds_fill = fill};
  if (rank >= 1 && rank <= emulator::ptx::kMaxTensorRank) {
    std::copy_n(sizes, rank, description.sizes.begin());
    std::copy_n(strides, rank - 1, description.strides.begin());
    std::copy_n(box_sizes, rank, description.box_sizes.begin());
    std::copy_n(element_strides, rank, description.element_strides.begin());
  }
  return store_tensor_map(map, description);
}

LANECHECK_CUDA_API Error cuTensorMapReplaceAddress(emulator::ptx::EncodedTensorMap* map, void* address) {
  emulator::ptx::TensorMapDescription description = emulator::ptx::decode_tensor_map(*map);
  description.address = reinterpret_cast<uintptr_t>(address);
  return store_tensor_map(map, description);
}

LANECHECK_CUDA_API Error cuInit(unsigned /*flags*/) { return Error::Success; }

LANECHECK_CUDA_API Error cuDriverGetVersion(int* version) {
  *version = kCudaVersion;
  return Error::Success;
}

LANECHECK_CUDA_API Error cuDeviceGet(int* device, int ordinal) {
  *device = 0;
  return ordinal == 0 ? Error::Success : Error::InvalidDevice;
}

LANECHECK_CUDA_API Error cuDeviceGetAttribute(int* value, int attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}

LANECHECK_CUDA_API Error cuGetErrorName(Error error, const char** name) {
  *name = cudaGetErrorName(error);
  return Error::Success;
}

LANECHECK_CUDA_API Error cuGetErrorString(Error error, const char** description) {
  *description = cudaGetErrorString(error);
  return Error::Success;
}

LANECHECK_CUDA_API Error cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags,
                                             int* status);

namespace {

// Returns false if the function is not emulated.
bool find_driver_function(std::string_view name, void** function, int* status) {
#define LANECHECK_FUNCTION_ENTRY(symbol)     \
  {                                          \
    #symbol, reinterpret_cast<void*>(symbol) \
  }
  const std::map<std::string_view, void*> functions{
      LANECHECK_FUNCTION_ENTRY(cuTensorMapEncodeTiled),
      LANECHECK_FUNCTION_ENTRY(cuTensorMapReplaceAddress),
      LANECHECK_FUNCTION_ENTRY(cuInit),
      LANECHECK_FUNCTION_ENTRY(cuDriverGetVersion),
      LANECHECK_FUNCTION_ENTRY(cuDeviceGet),
      LANECHECK_FUNCTION_ENTRY(cuDeviceGetAttribute),
      LANECHECK_FUNCTION_ENTRY(cuGetErrorName),
      LANECHECK_FUNCTION_ENTRY(cuGetErrorString),
      {"cuGetProcAddress", reinterpret_cast<void*>(cuGetProcAddress_v2)}};
  if (!functions.contains(name)) return false;
  *function = functions.at(name);
  if (status != nullptr) *status = 0;
  return true;
}

}  // namespace

// A copy of NVIDIA's runtime starts by asking for hundreds of functions, which is how it is detected.
LANECHECK_CUDA_API Error cuGetProcAddress_v2(const char* name, void** function, int /*version*/,
                                             uint64_t /*flags*/, int* status) {
  if (find_driver_function(name, function, status)) return Error::Success;
  exit_with_refusal(fmt::format(
      "{} contains a CUDA runtime of its own, or calls the driver directly; build it with CUDA 13 and "
      "nvcc -cudart shared, or set CMAKE_CUDA_RUNTIME_LIBRARY to Shared",
      find_binary_path(__builtin_return_address(0))));
}

LANECHECK_CUDA_API Error cudaGetDriverEntryPoint(const char* name, void** function, uint64_t /*flags*/,
                                                 int* status) {
  return run_api_call([&](Runtime& /*runtime*/) {
    require(find_driver_function(name, function, status), "the driver function {} is not emulated", name);
  });
}

LANECHECK_CUDA_API Error cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                                          unsigned /*version*/, uint64_t flags, int* status) {
  return cudaGetDriverEntryPoint(name, function, flags, status);
}

LANECHECK_CUDA_ALIAS(cudaGetDriverEntryPoint, _ptsz);
LANECHECK_CUDA_ALIAS(cudaGetDriverEntryPointByVersion, _ptsz);

}  // namespace lanecheck::interpose
