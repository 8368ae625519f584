// The public interface of the front ends for compiled kernels.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "reference/emulator/core/device.h"

namespace lanecheck::emulator::engine {

// ptxas fuses multiplies and adds, which changes bits. These are the ways to learn where, most certain first.
enum class FusionSource {
  none_possible,  // The kernel has no candidate, or fusion is disabled.
  ptxas,          // Read from the machine code.
  predicted,      // By rules that ptxas usually follows.
};

std::string_view get_name(FusionSource source);

// Only `cache_directory` applies to AMD code objects.
struct ModuleOptions {
  bool allows_fusion = true;  // False for ptxas --fmad=false.
  // The programs that reveal fusion. If either is empty, fusion is predicted.
  std::filesystem::path ptxas{};
  std::filesystem::path nvdisasm{};
  std::vector<std::string> ptxas_options{};  // Other than the architecture and line information.
  // For ptxas's decisions and for disassembly. Empty disables the cache.
  std::filesystem::path cache_directory{};
  // KernelInfo::fusion_record of an earlier load, by kernel name. Replaces running ptxas.
  std::map<std::string, std::string, std::less<>> fusion_records{};
};

struct Parameter {
  uint64_t offset;  // In the packed arguments.
  uint64_t bytes;
};

struct KernelInfo {
  std::vector<Parameter> parameters;
  uint64_t parameter_bytes = 0;
  uint64_t static_shared_bytes = 0;
  uint64_t max_block_threads = 1024;
  uint64_t register_count = 0;  // Per thread. 0 for PTX, whose registers are virtual.
  FusionSource fusion = FusionSource::none_possible;
  std::string fusion_record{};
  Evidence evidence = Evidence::measured;         // The weakest of any instruction's arithmetic.
  std::vector<std::string> unmeasured_opcodes{};  // Those that lowered it.
  // It adds floats atomically, or uses an atomic's result or a clock, so a GPU's bits may vary between runs.
  bool depends_on_schedule = false;

  // Records that the arithmetic of `opcode` is known no better than `opcode_evidence`.
  void lower_evidence(Evidence opcode_evidence, std::string opcode);
  // Whether a GPU of the target gives the same bits.
  bool is_exact() const {
    return evidence == Evidence::measured && fusion != FusionSource::predicted && !depends_on_schedule;
  }
};

class Shadow;

struct LaunchOptions {
  // If false, only bounds and alignment are checked, which protect the host process.
  bool is_checked = true;
  double timeout_seconds = 600;
  std::function<void(std::string_view)> print_text{};  // Receives printf's output; stdout by default.
  // The number of warp instructions times their active lanes is added to it.
  std::atomic<uint64_t>* lane_instruction_count = nullptr;
  // An UnroundedRun or a ValueTrace, which must outlive the launch. It implies that `is_checked` is false.
  Shadow* shadow = nullptr;
  // Its evidence is lowered if an instruction meets operands for which the GPU's result is unspecified.
  KernelInfo* launch_info = nullptr;
};

// Thread-safe. Every method throws InvalidInputError for code that is malformed or unsupported.
class Module {
 public:
  // Throws EnvironmentError if the host's processor cannot run the handlers.
  Module();
  virtual ~Module() = default;

  virtual std::vector<std::string> list_kernels() const = 0;
  // Needs only the kernel's declaration, so it also works for a kernel with unsupported instructions. It
  // omits the hidden arguments of an AMD kernel, which make_launch supplies.
  virtual std::vector<Parameter> list_parameters(std::string_view kernel) const = 0;
  // Decodes the kernel on first use, and so refuses unsupported instructions by name.
  virtual const KernelInfo& load_kernel(std::string_view kernel) = 0;

  // __device__ and __constant__ variables. Their host addresses are their device addresses.
  virtual std::vector<std::string> list_variables() const = 0;
  virtual std::span<std::byte> get_variable(std::string_view name) = 0;

  // For device.submit_launch(). Copies `arguments`, and keeps the module's state alive.
  virtual Launch make_launch(EmulatedDevice& device, std::string_view kernel, LaunchConfig config,
                             std::span<const std::byte> arguments, LaunchOptions options = {}) = 0;
};

}  // namespace lanecheck::emulator::engine
