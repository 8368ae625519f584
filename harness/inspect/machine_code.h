// Reads compiled kernels with the vendors' binary utilities. See docs/inspect.md.
#pragma once

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

namespace lanecheck {

struct CompiledKernel {
  std::string name;
  std::string target;
  int64_t registers = -1;        // per lane
  int64_t scalar_registers = 0;  // AMD only
  int64_t shared_bytes = 0;      // static
  int64_t scratch_bytes = 0;     // per lane
  int64_t spills = 0;            // AMD: registers. NVIDIA: instructions.
  int64_t instructions = 0;
  std::string code;               // the encodings and, on AMD, the modes that the kernel starts in
  std::set<std::string> hazards;  // instructions and modes that change results, or an unbounded stack

  bool operator==(const CompiledKernel&) const = default;
};

// Every kernel in a library, program or bare code object, with readable names, sorted by target and name.
// Throws InvalidInputError if there is none.
std::vector<CompiledKernel> read_kernels(const std::filesystem::path& file);

// These leave the names mangled. An AMD file is either a bundle or one code object.
std::vector<CompiledKernel> read_amd_bundles(const std::filesystem::path& file);
std::vector<CompiledKernel> read_amd_code_object(const std::filesystem::path& file);
std::vector<CompiledKernel> read_nvidia_code(const std::filesystem::path& file);

constexpr const char* kUnboundedStack = "a stack of unknown size";

}  // namespace lanecheck
