// NVIDIA cubins, through cuobjdump.
#include <map>

#include "harness/inspect/machine_code.h"
#include "harness/inspect/text_search.h"
#include "harness/inspect/tool.h"

namespace lanecheck {
namespace {

// "REG:32 STACK:200 SHARED:1280 LOCAL:0 ..."
void add_resources(CompiledKernel& kernel, const std::string& line) {
  const auto read_number = [&](const char* key) { return std::stoll(extract_between(line, key)); };
  const bool is_stack_bounded = extract_between(line, "STACK:") != "UNKNOWN";
  kernel.registers = read_number("REG:");
  kernel.shared_bytes = read_number("SHARED:");
  kernel.scratch_bytes = read_number("LOCAL:") + (is_stack_bounded ? read_number("STACK:") : 0);
  if (!is_stack_bounded) kernel.hazards.insert(kUnboundedStack);
}

}  // namespace

std::vector<CompiledKernel> read_nvidia_code(const std::filesystem::path& file) {
  const TemporaryDirectory directory;
  std::ifstream dump =
      run_tool(directory, {"cuobjdump", "-elf", "-res-usage", file}, "it comes with the CUDA Toolkit");
  // The ELF dump has the encodings, an instruction per line, and is much faster than disassembling with
  // -sass. Each section, and each line of resource usage, names its kernel again.
  int cubin = 0;
  std::string target;
  std::pair<int, std::string> current;
  std::map<std::pair<int, std::string>, CompiledKernel> kernels_by_key;
  bool is_in_code = false;
  for (std::string line; std::getline(dump, line);) {
    if (line.starts_with('.')) is_in_code = line.starts_with(".text.");
    if (line.find("-bit ELF: ") != std::string::npos) {
      ++cubin;
      target = "sm" + extract_between(line, "sm=", ",");
    } else if (line.starts_with(".nv.info.")) {
      current = {cubin, extract_between(line, ".nv.info.")};
    } else if (line.starts_with(" Function ")) {
      current = {cubin, extract_between(line, " Function ", ":")};
    } else if (line.starts_with(".text.")) {
      current = {cubin, extract_between(line, ".text.")};
      kernels_by_key[current].target = target;
    } else if (line.find("SpillRefill") != std::string::npos) {
      ++kernels_by_key[current].spills;
    } else if (line.starts_with("  REG:")) {
      add_resources(kernels_by_key[current], line);
    } else if (is_in_code && line.starts_with("0x")) {
      kernels_by_key[current].code += line;
      ++kernels_by_key[current].instructions;
    }
  }
  std::vector<CompiledKernel> kernels;
  for (auto& [key, kernel] : kernels_by_key) {
    kernel.name = key.second;
    kernels.push_back(std::move(kernel));
  }
  return kernels;
}

}  // namespace lanecheck
