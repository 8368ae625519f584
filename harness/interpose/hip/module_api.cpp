// Code objects that a program loads itself, as Triton, FlyDSL and AITER's assembly kernels do.
#include <algorithm>
#include <fstream>
#include <set>
#include <sstream>

#include "harness/interpose/offload_bundle.h"
#include "harness/interpose/runtime/runtime.h"

namespace lanecheck::interpose {
namespace {

// The address of a kernel's name is the function's handle.
using LoadedModule = std::set<std::string>;

HandleTable<LoadedModule>& get_loaded_modules() {
  // Never destroyed, since the program's destructors may unload modules.
  static auto* const modules = new HandleTable<LoadedModule>;
  return *modules;
}

// `extra` holds pairs of a key and a value, which give the arguments as one buffer.
std::vector<void*> split_argument_buffer(const std::vector<emulator::engine::Parameter>& parameters,
                                         void* const* extra) {
  constexpr uintptr_t kBufferKey = 1;
  constexpr uintptr_t kSizeKey = 2;
  std::byte* buffer = nullptr;
  size_t buffer_bytes = 0;
  for (;; extra += 2) {
    const auto key = reinterpret_cast<uintptr_t>(extra[0]);
    if (key != kBufferKey && key != kSizeKey) break;
    if (key == kBufferKey) buffer = static_cast<std::byte*>(extra[1]);
    if (key == kSizeKey) buffer_bytes = *static_cast<const size_t*>(extra[1]);
  }
  std::vector<void*> arguments;
  for (const auto [offset, bytes] : parameters) {
    require_api(buffer != nullptr && offset + bytes <= buffer_bytes);
    arguments.push_back(buffer + offset);
  }
  return arguments;
}

void* load_module(Runtime& runtime, std::string_view image) {
  const Target& target = runtime.get_target();
  CodeImage code{extract_code_object(image, target)};
  void* module = get_loaded_modules().add_object({});
  runtime.code.binaries.try_emplace(module, std::move(code), target);
  return module;
}

}  // namespace

LANECHECK_CUDA_API Error hipModuleLoadData(void** module, const void* image) {
  return run_api_call([&](Runtime& runtime) {
    require_api(module != nullptr && image != nullptr);
    *module = load_module(runtime, make_unsized_view(image));
  });
}

LANECHECK_CUDA_API Error hipModuleLoad(void** module, const char* path) {
  return run_api_call([&](Runtime& runtime) {
    std::ostringstream image;
    require_api(module != nullptr && path != nullptr &&
                image << std::ifstream(path, std::ios::binary).rdbuf());
    try {
      *module = load_module(runtime, image.view());
    } catch (const InvalidInputError& error) {
      throw_invalid_input("{}: {}", path, error.what());
    }
  });
}

LANECHECK_CUDA_API Error hipModuleUnload(void* module) {
  return run_api_call([&](Runtime& runtime) {
    get_loaded_modules().remove_object(module);
    runtime.code.remove_binary(module);
  });
}

LANECHECK_CUDA_API Error hipModuleGetFunction(const void** function, void* module, const char* name) {
  return run_api_call([&](Runtime& runtime) {
    require_api(function != nullptr && name != nullptr);
    LoadedModule& names = *get_loaded_modules().get_object(module);
    RegisteredBinary* binary = &runtime.code.binaries.at(module);
    require_api(std::ranges::contains(runtime.get_module(binary).list_kernels(), name),
                Error::SymbolNotFound);
    *function = &*names.insert(name).first;
    runtime.code.kernels.try_emplace(*function, binary, name);
  });
}

LANECHECK_CUDA_API Error hipModuleLaunchKernel(const void* function, unsigned grid_x, unsigned grid_y,
                                               unsigned grid_z, unsigned block_x, unsigned block_y,
                                               unsigned block_z, unsigned shared_bytes, StreamHandle stream,
                                               void** arguments, void** extra) {
  return run_api_call([&](Runtime& runtime) {
    std::vector<void*> split_arguments;
    if (arguments == nullptr && extra != nullptr) {
      const RegisteredSymbol& kernel = runtime.get_kernel(function);
      split_arguments =
          split_argument_buffer(runtime.get_module(kernel.binary).list_parameters(kernel.name), extra);
      arguments = split_arguments.data();
    }
    require_success(cudaLaunchKernel(function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z},
                                     arguments, shared_bytes, stream));
  });
}

LANECHECK_CUDA_API Error hipModuleLaunchCooperativeKernel(const void* function, unsigned grid_x,
                                                          unsigned grid_y, unsigned grid_z, unsigned block_x,
                                                          unsigned block_y, unsigned block_z,
                                                          unsigned shared_bytes, StreamHandle stream,
                                                          void** arguments) {
  return hipModuleLaunchKernel(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes,
                               stream, arguments, nullptr);
}

}  // namespace lanecheck::interpose
