#include "harness/interpose/code_registry.h"

#include <dlfcn.h>

#include <cstdlib>
#include <ranges>

#include "harness/interpose/offload_bundle.h"
#include "reference/emulator/module_factory.h"
#include "reference/error.h"

namespace lanecheck::interpose {
namespace {

// Returns an empty path if the program is in neither PATH nor the CUDA Toolkit's usual directories.
std::filesystem::path find_toolkit_program(const char* name) {
  const auto get_variable = [](const char* variable) -> std::string {
    const char* value = std::getenv(variable);
    return value != nullptr ? value : "/nonexistent";
  };
  const std::string directories =
      fmt::format("{}:{}/bin:/usr/local/cuda/bin", get_variable("PATH"), get_variable("CUDA_HOME"));
  for (const auto directory : std::views::split(directories, ':')) {
    const std::filesystem::path path = std::filesystem::path(std::string_view(directory)) / name;
    std::error_code error;
    if (path.is_absolute() && std::filesystem::is_regular_file(path, error)) return path;
  }
  return {};
}

std::filesystem::path get_module_cache_directory(const Target& target) {
  for (const auto& [variable, suffix] : {std::pair{"XDG_CACHE_HOME", ""}, {"HOME", ".cache"}}) {
    const char* directory = std::getenv(variable);
    if (directory != nullptr && *directory != '\0')
      return std::filesystem::path(directory) / suffix / "lanecheck" /
             (target.vendor == Vendor::amd ? "disassembly" : "fusion");
  }
  return {};
}

}  // namespace

const CodeImage& RegisteredBinary::get_image(const Target& target) {
  if (images_.contains(&target)) return images_.at(&target);
  require(wrapper_ != nullptr, "a module that was loaded for another target cannot run on {}", target.name);
  try {
    return images_[&target] = target.vendor == Vendor::amd
                                  ? CodeImage{extract_registered_code_object(wrapper_, target)}
                                  : extract_ptx(wrapper_, target);
  } catch (const InvalidInputError& error) {
    throw_invalid_input("{}: {}", find_binary_path(wrapper_), error.what());
  }
}

emulator::engine::Module& RegisteredBinary::get_module(const Target& target) {
  std::unique_ptr<emulator::engine::Module>& module = modules_[&target];
  if (module != nullptr) return *module;
  const CodeImage& image = get_image(target);
  module = emulator::create_module(
      image.code, target,
      emulator::engine::ModuleOptions{.allows_fusion = image.allows_fusion,
                                      .ptxas = find_toolkit_program("ptxas"),
                                      .nvdisasm = find_toolkit_program("nvdisasm"),
                                      .ptxas_options = image.ptxas_options,
                                      .cache_directory = get_module_cache_directory(target)});
  return *module;
}

void CodeRegistry::remove_binary(const void* handle) {
  const auto binary = binaries.find(handle);
  if (binary == binaries.end()) return;
  const auto is_in_binary = [&](const auto& entry) { return entry.second.binary == &binary->second; };
  std::erase_if(kernels, is_in_binary);
  std::erase_if(variables, is_in_binary);
  binaries.erase(binary);
}

std::string pack_arguments(const std::vector<emulator::engine::Parameter>& parameters,
                           void* const* arguments) {
  std::string packed;
  for (const emulator::engine::Parameter& parameter : parameters) {
    packed.resize(parameter.offset);
    packed.append(static_cast<const char*>(*arguments++), parameter.bytes);
  }
  return packed;
}

std::string find_binary_path(const void* address) {
  Dl_info symbol{};
  return dladdr(address, &symbol) != 0 && symbol.dli_fname != nullptr ? symbol.dli_fname : "the program";
}

}  // namespace lanecheck::interpose
