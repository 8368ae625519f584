// The kernels and variables that a compiler's generated code registers when a program or library is loaded.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "harness/interpose/fatbinary.h"
#include "reference/emulator/engine/module.h"

namespace lanecheck::interpose {

// The device code of one translation unit.
class RegisteredBinary {
 public:
  explicit RegisteredBinary(const void* wrapper) : wrapper_(wrapper) {}
  // Code that the program has loaded itself.
  RegisteredBinary(CodeImage image, const Target& target) { images_.emplace(&target, std::move(image)); }

  // These two decode on first use, and throw InvalidInputError.
  const CodeImage& get_image(const Target& target);
  emulator::engine::Module& get_module(const Target& target);

 private:
  const void* wrapper_ = nullptr;
  std::map<const Target*, CodeImage> images_;
  std::map<const Target*, std::unique_ptr<emulator::engine::Module>> modules_;
};

struct RegisteredSymbol {
  RegisteredBinary* binary;
  std::string name;                  // As in the device code.
  void** managed_pointer = nullptr;  // For a __managed__ variable, where the host keeps its address.
  std::optional<int32_t> dynamic_shared_limit{};  // For a kernel, what cudaFuncSetAttribute has set.

  bool permits_dynamic_shared(size_t bytes) const {
    return std::cmp_less_equal(bytes, dynamic_shared_limit.value_or(-1));
  }
};

// Symbols are keyed by the host addresses that stand for them.
struct CodeRegistry {
  std::map<const void*, RegisteredBinary> binaries;  // By handle.
  std::map<const void*, RegisteredSymbol> kernels;
  std::map<const void*, RegisteredSymbol> variables;

  void remove_binary(const void* handle);
};

// Copies the values that `arguments` points to into the kernel's parameter layout.
std::string pack_arguments(const std::vector<emulator::engine::Parameter>& parameters,
                           void* const* arguments);

// The path of the program or library that contains `address`.
std::string find_binary_path(const void* address);

}  // namespace lanecheck::interpose
