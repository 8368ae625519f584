// Preloaded by `lanecheck run --capture`. It forwards to the real CUDA runtime, and records each launch with
// the memory that its arguments reach.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <mutex>

#include "harness/interpose/allocations.h"
#include "harness/interpose/code_registry.h"
#include "harness/interpose/run_log.h"
#include "harness/replay/launch_archive.h"
#include "harness/replay/launch_replay.h"
#include "reference/error.h"

namespace lanecheck::interpose {
namespace {

// The result type and the arguments' types must be those of the function.
template <class Result = Error, class... Arguments>
Result call_runtime(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcudart.so.13", RTLD_LAZY | RTLD_NOLOAD);
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr) exit_with_refusal(fmt::format("recording {} requires libcudart.so.13", name));
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

const char* get_error_name(Error error) { return call_runtime<const char*>("cudaGetErrorName", error); }

void require_success(Error error, const char* action) {
  require(error == Error::Success, "cannot {} for the capture: {}", action, get_error_name(error));
}

class Recorder {
 public:
  std::recursive_mutex mutex;
  CodeRegistry code;
  AllocationTable allocations;
  std::map<const void*, const void*> kernel_functions;  // By the handle that cudaGetKernel gives.

  Error record_launch(const void* function, const ExtendedLaunchConfig& config, void** arguments,
                      const std::function<Error()>& launch_kernel) {
    const Target& target = get_target();
    if (kernel_functions.contains(function)) function = kernel_functions.at(function);
    const auto kernel = code.kernels.find(function);
    auto capture_status = CaptureStatus::none;
    if (config.stream != nullptr) call_runtime("cudaStreamIsCapturing", config.stream, &capture_status);
    // Earlier work must have finished, and a graph under capture forbids waiting for it.
    if (kernel == code.kernels.end() || capture_status != CaptureStatus::none ||
        call_runtime("cudaDeviceSynchronize") != Error::Success) {
      log_event(RunEvent::unrecorded_launch);
      return launch_kernel();
    }
    CapturedLaunch launch = read_inputs(kernel->second, config, arguments, target);
    const Error launch_error = launch_kernel();
    const Error error = launch_error != Error::Success ? launch_error : call_runtime("cudaDeviceSynchronize");
    if (error == Error::Success) {
      read_outputs(launch, kernel->second);
    } else {
      launch.gpu_error = get_error_name(error);
    }
    launch.fusion_record = read_fusion_record(kernel->second.binary->get_module(target), launch.kernel);
    drop_unaccessed_pages(launch, target);
    const auto time = std::chrono::steady_clock::now().time_since_epoch().count();
    write_launch_archive(
        get_run_directory() / kLaunchDirectoryName / fmt::format("{:020}-{}", time, getpid()),
        {std::string(target.name), std::move(launch)});
    log_event(RunEvent::launch);
    return launch_error;
  }

 private:
  const Target& get_target() {
    if (target_ != nullptr) return *target_;
    int device = 0;
    DeviceProperties properties{};
    require_success(call_runtime("cudaGetDevice", &device), "query the GPU");
    require_success(call_runtime("cudaGetDeviceProperties", &properties, device), "query the GPU");
    return *(target_ = &find_target(fmt::format("sm{}{}", properties.major, properties.minor)));
  }

  static std::string download_bytes(uint64_t address, size_t byte_count) {
    std::string bytes(byte_count, '\0');
    require_success(call_runtime("cudaMemcpy", bytes.data(), address, byte_count, CopyKind::inferred),
                    "read device memory");
    return bytes;
  }

  std::map<std::string, std::string> download_variables(const RegisteredSymbol& kernel) const {
    std::map<std::string, std::string> variables;
    emulator::engine::Module& module = kernel.binary->get_module(*target_);
    const std::vector<std::string> declared_names = module.list_variables();
    for (const auto& [symbol, variable] : code.variables) {
      if (variable.binary != kernel.binary || !std::ranges::contains(declared_names, variable.name)) continue;
      uint64_t address = 0;
      require_success(call_runtime("cudaGetSymbolAddress", &address, symbol), "find a variable");
      variables[variable.name] = download_bytes(address, module.get_variable(variable.name).size());
    }
    return variables;
  }

  CapturedLaunch read_inputs(const RegisteredSymbol& kernel, const ExtendedLaunchConfig& config,
                             void** arguments, const Target& target) const {
    const CodeImage& image = kernel.binary->get_image(target);
    const auto parameters = kernel.binary->get_module(target).list_parameters(kernel.name);
    CapturedLaunch launch{.code = image.code,
                          .kernel = kernel.name,
                          .allows_fusion = image.allows_fusion,
                          .config = config.get_launch_config(),
                          .arguments = pack_arguments(parameters, arguments)};
    launch.config.shared_opt_in = kernel.permits_dynamic_shared(config.dynamic_shared_bytes);
    std::vector<NamedAllocation> reachable =
        allocations.list_argument_allocations(parameters, launch.arguments);
    for (auto& [name, bytes] : download_variables(kernel)) {
      allocations.append_referenced(bytes, reachable);
      launch.variables[name].before = std::move(bytes);
    }
    // The list grows as pointers are found in the memory.
    for (size_t index = 0; index < reachable.size(); ++index) {  // NOLINT(modernize-loop-convert)
      const NamedAllocation allocation = reachable[index];
      launch.tensors.push_back({allocation.name,
                                allocation.get_address(),
                                "uint8",
                                1,
                                {static_cast<int64_t>(allocation.bytes)},
                                {1}});
      std::string& bytes = launch.memory[allocation.get_address()].before;
      bytes = download_bytes(allocation.get_address(), allocation.bytes);
      allocations.append_referenced(bytes, reachable);
    }
    return launch;
  }

  void read_outputs(CapturedLaunch& launch, const RegisteredSymbol& kernel) const {
    for (auto& [address, bytes] : launch.memory) bytes.after = download_bytes(address, bytes.before.size());
    for (auto& [name, bytes] : download_variables(kernel)) launch.variables[name].after = std::move(bytes);
  }

  const Target* target_ = nullptr;
};

void update_recorder(const std::function<void(Recorder&)>& update) noexcept {
  // Never destroyed, since the program's destructors may call the runtime.
  static auto* const recorder = new Recorder;  // NOLINT(bugprone-unhandled-exception-at-new)
  const std::scoped_lock lock(recorder->mutex);
  try {
    update(*recorder);
  } catch (const std::exception& error) {
    exit_with_refusal(error.what());
  }
}

Error record_allocation(Error error, void* const* pointer, size_t bytes) {
  if (error == Error::Success && bytes > 0)
    update_recorder([&](Recorder& recorder) { recorder.allocations.add_allocation(*pointer, bytes, {}); });
  return error;
}

template <class... Arguments>
Error record_release(const char* name, void* pointer, Arguments... arguments) {
  update_recorder([&](Recorder& recorder) { recorder.allocations.remove_allocation(pointer); });
  return call_runtime(name, pointer, arguments...);
}

Error record_launch(const void* function, const ExtendedLaunchConfig& config, void** arguments,
                    const std::function<Error()>& launch_kernel) {
  // One entry point of the runtime may call another.
  thread_local bool is_recording = false;
  if (is_recording) return launch_kernel();
  is_recording = true;
  Error error = Error::Success;
  update_recorder([&](Recorder& recorder) {
    error = recorder.record_launch(function, config, arguments, launch_kernel);
  });
  is_recording = false;
  return error;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): nvcc's generated code calls these.
LANECHECK_CUDA_API void* __cudaRegisterFatBinary(void* wrapper) {
  auto* handle = call_runtime<void*>(__func__, wrapper);
  update_recorder([&](Recorder& recorder) { recorder.code.binaries.try_emplace(handle, wrapper); });
  return handle;
}

LANECHECK_CUDA_API void __cudaUnregisterFatBinary(void* handle) {
  update_recorder([&](Recorder& recorder) { recorder.code.remove_binary(handle); });
  call_runtime<void>(__func__, handle);
}

LANECHECK_CUDA_API void __cudaRegisterFunction(void* handle, const void* function, char* address,
                                               const char* name, int thread_limit, void* thread, void* block,
                                               void* block_size, void* grid_size, int* warp_size) {
  update_recorder([&](Recorder& recorder) {
    recorder.code.kernels.try_emplace(function, &recorder.code.binaries.at(handle), name);
  });
  call_runtime<void>(__func__, handle, function, address, name, thread_limit, thread, block, block_size,
                     grid_size, warp_size);
}

LANECHECK_CUDA_API void __cudaRegisterVar(void* handle, void* symbol, char* address, const char* name,
                                          int is_external, size_t bytes, int is_constant, int is_global) {
  update_recorder([&](Recorder& recorder) {
    recorder.code.variables.try_emplace(symbol, &recorder.code.binaries.at(handle), name);
  });
  call_runtime<void>(__func__, handle, symbol, address, name, is_external, bytes, is_constant, is_global);
}

#define LANECHECK_RECORD_HANDLE(name)                                                              \
  LANECHECK_CUDA_API Error name(const void** handle, const void* function) {                       \
    const Error error = call_runtime(#name, handle, function);                                     \
    if (error == Error::Success)                                                                   \
      update_recorder([&](Recorder& recorder) { recorder.kernel_functions[*handle] = function; }); \
    return error;                                                                                  \
  }
LANECHECK_RECORD_HANDLE(__cudaGetKernel)
LANECHECK_RECORD_HANDLE(cudaGetKernel)

#define LANECHECK_RECORD_LAUNCH(name)                                                                \
  LANECHECK_CUDA_API Error name(const void* function, Dim3 grid, Dim3 block, void** arguments,       \
                                size_t shared_bytes, StreamHandle stream) {                          \
    return record_launch(function, {grid, block, shared_bytes, stream, nullptr, 0}, arguments, [&] { \
      return call_runtime(#name, function, grid, block, arguments, shared_bytes, stream);            \
    });                                                                                              \
  }
LANECHECK_RECORD_LAUNCH(__cudaLaunchKernel)
LANECHECK_RECORD_LAUNCH(__cudaLaunchKernel_ptsz)
// NOLINTEND(bugprone-reserved-identifier)
LANECHECK_RECORD_LAUNCH(cudaLaunchKernel)
LANECHECK_RECORD_LAUNCH(cudaLaunchKernel_ptsz)
LANECHECK_RECORD_LAUNCH(cudaLaunchCooperativeKernel)
LANECHECK_RECORD_LAUNCH(cudaLaunchCooperativeKernel_ptsz)

#define LANECHECK_RECORD_EXTENDED_LAUNCH(name)                                              \
  LANECHECK_CUDA_API Error name(const ExtendedLaunchConfig* config, const void* function,   \
                                void** arguments) {                                         \
    return record_launch(function, *config, arguments,                                      \
                         [&] { return call_runtime(#name, config, function, arguments); }); \
  }
LANECHECK_RECORD_EXTENDED_LAUNCH(cudaLaunchKernelExC)
LANECHECK_RECORD_EXTENDED_LAUNCH(cudaLaunchKernelExC_ptsz)

LANECHECK_CUDA_API Error cudaFuncSetAttribute(const void* function, int attribute, int value) {
  const Error error = call_runtime(__func__, function, attribute, value);
  update_recorder([&](Recorder& recorder) {
    const auto kernel = recorder.code.kernels.find(function);
    if (error == Error::Success && attribute == kMaxDynamicSharedAttribute &&
        kernel != recorder.code.kernels.end())
      kernel->second.dynamic_shared_limit = value;
  });
  return error;
}

LANECHECK_CUDA_API Error cudaMalloc(void** pointer, size_t bytes) {
  return record_allocation(call_runtime(__func__, pointer, bytes), pointer, bytes);
}
LANECHECK_CUDA_API Error cudaMallocHost(void** pointer, size_t bytes) {
  return record_allocation(call_runtime(__func__, pointer, bytes), pointer, bytes);
}
LANECHECK_CUDA_API Error cudaMallocManaged(void** pointer, size_t bytes, unsigned flags) {
  return record_allocation(call_runtime(__func__, pointer, bytes, flags), pointer, bytes);
}
LANECHECK_CUDA_API Error cudaHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  return record_allocation(call_runtime(__func__, pointer, bytes, flags), pointer, bytes);
}
LANECHECK_CUDA_API Error cudaHostRegister(void* pointer, size_t bytes, unsigned flags) {
  return record_allocation(call_runtime(__func__, pointer, bytes, flags), &pointer, bytes);
}
LANECHECK_CUDA_API Error cudaMallocAsync(void** pointer, size_t bytes, StreamHandle stream) {
  return record_allocation(call_runtime(__func__, pointer, bytes, stream), pointer, bytes);
}
LANECHECK_CUDA_API Error cudaMallocAsync_ptsz(void** pointer, size_t bytes, StreamHandle stream) {
  return record_allocation(call_runtime(__func__, pointer, bytes, stream), pointer, bytes);
}
LANECHECK_CUDA_API Error cudaMallocPitch(void** pointer, size_t* pitch, size_t row_bytes, size_t row_count) {
  const Error error = call_runtime(__func__, pointer, pitch, row_bytes, row_count);
  return error == Error::Success ? record_allocation(error, pointer, *pitch * row_count) : error;
}

LANECHECK_CUDA_API Error cudaFree(void* pointer) { return record_release(__func__, pointer); }
LANECHECK_CUDA_API Error cudaFreeHost(void* pointer) { return record_release(__func__, pointer); }
LANECHECK_CUDA_API Error cudaHostUnregister(void* pointer) { return record_release(__func__, pointer); }
LANECHECK_CUDA_API Error cudaFreeAsync(void* pointer, StreamHandle stream) {
  return record_release(__func__, pointer, stream);
}
LANECHECK_CUDA_API Error cudaFreeAsync_ptsz(void* pointer, StreamHandle stream) {
  return record_release(__func__, pointer, stream);
}

LANECHECK_CUDA_API Error cudaDeviceReset() {
  update_recorder([](Recorder& recorder) { recorder.allocations = {}; });
  return call_runtime(__func__);
}

}  // namespace lanecheck::interpose
