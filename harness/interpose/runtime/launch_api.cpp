// Registration, kernel attributes and launches.
#include <algorithm>
#include <utility>

#include "harness/interpose/runtime/device_model.h"
#include "harness/interpose/runtime/runtime.h"

namespace lanecheck::interpose {
namespace {

// `<<<>>>` pushes one before its arguments are evaluated, and those may launch too.
thread_local std::vector<ExtendedLaunchConfig> pending_configs;

FunctionAttributes get_function_attributes(Runtime& runtime, const void* function) {
  const RegisteredSymbol& kernel = runtime.get_kernel(function);
  const emulator::engine::KernelInfo& info = runtime.get_module(kernel.binary).load_kernel(kernel.name);
  FunctionAttributes attributes{};
  attributes.static_shared_bytes = info.static_shared_bytes;
  attributes.max_block_threads = static_cast<int32_t>(info.max_block_threads);
  // PTX has none, since ptxas decides it. 32 limits no launch.
  attributes.register_count = info.register_count != 0 ? static_cast<int32_t>(info.register_count) : 32;
  attributes.ptx_architecture = kernel.binary->get_image(runtime.get_target()).architecture;
  attributes.binary_architecture = runtime.get_target().generation;
  attributes.max_dynamic_shared_bytes = kernel.dynamic_shared_limit.value_or(
      get_default_shared_bytes(runtime.get_target()) - static_cast<int>(info.static_shared_bytes));
  attributes.preferred_carveout = -1;
  return attributes;
}

int count_resident_blocks(Runtime& runtime, const void* function, int block_threads, size_t dynamic_bytes) {
  constexpr size_t kSharedGranuleBytes = 128;
  require_api(block_threads > 0);
  const FunctionAttributes attributes = get_function_attributes(runtime, function);
  if (block_threads > attributes.max_block_threads ||
      std::cmp_greater(dynamic_bytes, attributes.max_dynamic_shared_bytes))
    return 0;
  const Target& target = runtime.get_target();
  const DeviceModel model = get_device_model(target);
  const int reserved_bytes = get_reserved_shared_bytes(target);
  const size_t granule_count =
      (std::max<size_t>(attributes.static_shared_bytes + dynamic_bytes + reserved_bytes, 1) - 1) /
          kSharedGranuleBytes +
      1;
  const size_t available_bytes = target.shared_memory_bytes + reserved_bytes;
  return std::min(
      {model.max_multiprocessor_blocks,
       model.max_multiprocessor_threads / target.wave_size / ((block_threads - 1) / target.wave_size + 1),
       static_cast<int>(available_bytes / kSharedGranuleBytes / granule_count)});
}

void register_variable(void* handle, const void* symbol, const char* name, void** managed_pointer) {
  run_api_call([&](Runtime& runtime) {
    runtime.code.variables[symbol] = {&runtime.code.binaries.at(handle), name, managed_pointer};
  });
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): nvcc's generated code calls these.
LANECHECK_CUDA_API void* __cudaRegisterFatBinary(void* wrapper) {
  run_api_call([&](Runtime& runtime) { runtime.code.binaries.try_emplace(wrapper, wrapper); });
  return wrapper;
}

LANECHECK_CUDA_API void __cudaRegisterFatBinaryEnd(void* /*handle*/) {}

LANECHECK_CUDA_API void __cudaUnregisterFatBinary(void* handle) {
  run_api_call([&](Runtime& runtime) { runtime.code.remove_binary(handle); });
}

LANECHECK_CUDA_API void __cudaRegisterFunction(void* handle, const void* function, const char* /*address*/,
                                               const char* name) {
  run_api_call([&](Runtime& runtime) {
    runtime.code.kernels.try_emplace(function, &runtime.code.binaries.at(handle), name);
  });
}

LANECHECK_CUDA_API void __cudaRegisterVar(void* handle, const void* symbol, const char* /*address*/,
                                          const char* name) {
  register_variable(handle, symbol, name, nullptr);
}

LANECHECK_CUDA_API void __cudaRegisterManagedVar(void* handle, void** pointer, const char* /*address*/,
                                                 const char* name) {
  register_variable(handle, static_cast<const void*>(pointer), name, pointer);
}

// Precedes the host's first use of a __managed__ variable.
LANECHECK_CUDA_API char __cudaInitModule(void* handle) {
  const Error error = run_api_call([&](Runtime& runtime) {
    for (const auto& [symbol, variable] : runtime.code.variables) {
      if (variable.managed_pointer != nullptr && variable.binary == &runtime.code.binaries.at(handle))
        *variable.managed_pointer = runtime.get_module(variable.binary).get_variable(variable.name).data();
    }
  });
  return error == Error::Success ? 1 : 0;
}

LANECHECK_CUDA_API unsigned __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared_bytes,
                                                        StreamHandle stream) {
  pending_configs.push_back({grid, block, shared_bytes, stream, nullptr, 0});
  return 0;
}

LANECHECK_CUDA_API Error __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared_bytes,
                                                    StreamHandle* stream) {
  return run_api_call([&](Runtime& /*runtime*/) {
    require_api(!pending_configs.empty(), Error::MissingConfiguration);
    const ExtendedLaunchConfig& config = pending_configs.back();
    *grid = config.grid;
    *block = config.block;
    *shared_bytes = config.dynamic_shared_bytes;
    *stream = config.stream;
    pending_configs.pop_back();
  });
}

// A kernel's handle is the address of its host function.
LANECHECK_CUDA_API Error cudaGetKernel(const void** handle, const void* function) {
  return run_api_call([&](Runtime& runtime) {
    require_api(handle != nullptr);
    runtime.get_kernel(function);
    *handle = function;
  });
}

LANECHECK_CUDA_API Error cudaLaunchKernelExC(const ExtendedLaunchConfig* config, const void* function,
                                             void** arguments) {
  return run_api_call([&](Runtime& runtime) {
    require_api(config != nullptr);
    const RegisteredSymbol& kernel = runtime.get_kernel(function);
    const auto parameters = runtime.get_module(kernel.binary).list_parameters(kernel.name);
    require_api(arguments != nullptr || parameters.empty());
    KernelCall call{kernel.binary, kernel.name, config->get_launch_config(),
                    pack_arguments(parameters, arguments)};
    call.config.shared_opt_in = kernel.permits_dynamic_shared(config->dynamic_shared_bytes);
    runtime.get_host().launch_kernel(call, config->stream);
  });
}

LANECHECK_CUDA_API Error cudaLaunchKernel(const void* function, Dim3 grid, Dim3 block, void** arguments,
                                          size_t shared_bytes, StreamHandle stream) {
  const ExtendedLaunchConfig config{grid, block, shared_bytes, stream, nullptr, 0};
  return cudaLaunchKernelExC(&config, function, arguments);
}

LANECHECK_CUDA_API [[gnu::alias("cudaGetKernel")]] decltype(cudaGetKernel) __cudaGetKernel;
LANECHECK_CUDA_API [[gnu::alias("cudaLaunchKernel")]] decltype(cudaLaunchKernel) __cudaLaunchKernel;
LANECHECK_CUDA_API [[gnu::alias("cudaLaunchKernel")]] decltype(cudaLaunchKernel) __cudaLaunchKernel_ptsz;
// NOLINTEND(bugprone-reserved-identifier)

// The emulator makes blocks resident together if they wait for each other.
LANECHECK_CUDA_API [[gnu::alias("cudaLaunchKernel")]] decltype(cudaLaunchKernel) cudaLaunchCooperativeKernel;
LANECHECK_CUDA_API
[[gnu::alias("cudaLaunchKernel")]] decltype(cudaLaunchKernel) cudaLaunchCooperativeKernel_ptsz;
LANECHECK_CUDA_ALIAS(cudaLaunchKernel, _ptsz);
LANECHECK_CUDA_ALIAS(cudaLaunchKernelExC, _ptsz);

LANECHECK_CUDA_API Error cudaFuncGetAttributes(FunctionAttributes* attributes, const void* function) {
  return run_api_call([&](Runtime& runtime) {
    require_api(attributes != nullptr);
    *attributes = get_function_attributes(runtime, function);
  });
}

// The other attributes only tune performance, or permit large clusters.
LANECHECK_CUDA_API Error cudaFuncSetAttribute(const void* function, int attribute, int value) {
  return run_api_call([&](Runtime& runtime) {
    RegisteredSymbol& kernel = runtime.get_kernel(function);
    if (attribute != kMaxDynamicSharedAttribute) return;
    require_api(value >= 0 && value <= runtime.get_target().shared_memory_bytes);
    kernel.dynamic_shared_limit = value;
  });
}

LANECHECK_CUDA_API Error cudaFuncSetCacheConfig() { return Error::Success; }
LANECHECK_CUDA_API Error cudaFuncSetSharedMemConfig() { return Error::Success; }

LANECHECK_CUDA_API Error cudaFuncGetName(const char** name, const void* function) {
  return run_api_call([&](Runtime& runtime) {
    require_api(name != nullptr);
    *name = runtime.get_kernel(function).name.c_str();
  });
}

LANECHECK_CUDA_API Error cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* block_count, const void* function,
                                                                       int block_threads,
                                                                       size_t shared_bytes) {
  return run_api_call([&](Runtime& runtime) {
    require_api(block_count != nullptr);
    *block_count = count_resident_blocks(runtime, function, block_threads, shared_bytes);
  });
}
LANECHECK_CUDA_ALIAS(cudaOccupancyMaxActiveBlocksPerMultiprocessor, WithFlags);

}  // namespace lanecheck::interpose
