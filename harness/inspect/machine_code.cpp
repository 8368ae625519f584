#include "harness/inspect/machine_code.h"

#include <elf.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <boost/core/demangle.hpp>
#include <cstring>
#include <fstream>
#include <map>
#include <sstream>

#include "kernels/plugin.h"
#include "reference/error.h"
#include "reference/numerics/dtype.h"

namespace lanecheck {
namespace {

std::string strip_parameters(const std::string& signature) {
  if (!signature.ends_with(')')) return signature;
  size_t end = signature.size();
  int depth = 0;
  do {
    --end;
    depth += signature[end] == ')' ? 1 : signature[end] == '(' ? -1 : 0;
  } while (depth > 0 && end > 0);
  return signature.substr(0, end);
}

// Such as "rope::wave_per_head<bf16, 4, false>". Unlike nvcc's symbol, it is the same in every checkout.
std::string demangle_kernel_name(const std::string& symbol) {
  // GCC 12's demangler recognises _Float16 only by its legacy mangling.
  const std::string legacy_symbol = boost::replace_all_copy(symbol, "DF16_", "Dh");
  std::string name = strip_parameters(boost::core::demangle(legacy_symbol.c_str()));
  if (name.starts_with("void ")) name.erase(0, name.find(' ') + 1);
  for (const char* prefix : {"(anonymous namespace)::", "lanecheck::kernels::", "lanecheck::"})
    boost::replace_all(name, prefix, "");
  for (int dtype = LC_INT64; dtype >= 0; --dtype)
    boost::replace_all(name, fmt::format("(lc_dtype){}", dtype), get_name(static_cast<DType>(dtype)));
  return name;
}

std::vector<CompiledKernel> read_by_vendor(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  require(stream && std::filesystem::is_regular_file(file), "cannot read {}", file.string());
  const std::string bytes = (std::ostringstream() << stream.rdbuf()).str();
  Elf64_Ehdr header{};
  require(bytes.size() >= sizeof header && bytes.starts_with(ELFMAG), "{} is not an ELF file", file.string());
  std::memcpy(&header, bytes.data(), sizeof header);

  const auto has_section_name = [&](const char* name) { return bytes.find(name) != std::string::npos; };
  if (header.e_machine == EM_AMDGPU) return read_amd_code_object(file);
  if (has_section_name(".hip_fatbin")) return read_amd_bundles(file);
  if (header.e_machine == EM_CUDA || has_section_name(".nv_fatbin")) return read_nvidia_code(file);
  return {};
}

}  // namespace

std::vector<CompiledKernel> read_kernels(const std::filesystem::path& file) {
  std::vector<CompiledKernel> kernels = read_by_vendor(std::filesystem::absolute(file));
  require(!kernels.empty(), "{} contains no machine code for a GPU", file.string());
  std::map<std::pair<std::string, std::string>, int> count_by_name;
  for (CompiledKernel& kernel : kernels) {
    kernel.name = demangle_kernel_name(kernel.name);
    if (kernel.instructions == 0 || kernel.registers < 0 || kernel.target.empty())
      throw EnvironmentError(fmt::format("cannot parse the disassembly of {}", kernel.name));
    const int count = ++count_by_name[{kernel.target, kernel.name}];
    if (count > 1) kernel.name += fmt::format(" #{}", count);
  }
  std::ranges::sort(kernels, {},
                    [](const CompiledKernel& kernel) { return std::tie(kernel.target, kernel.name); });
  return kernels;
}

}  // namespace lanecheck
