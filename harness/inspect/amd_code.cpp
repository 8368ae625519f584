// AMD code objects, through llvm-objdump and llvm-readelf.
#include <algorithm>
#include <array>
#include <map>

#include "harness/inspect/machine_code.h"
#include "harness/inspect/text_search.h"
#include "harness/inspect/tool.h"
#include "reference/error.h"
#include "reference/process/llvm_tools.h"

namespace lanecheck {
namespace {

// A compiler may select these although they round differently from the source. dot2 rounds two chained FMAs
// differently, the mixed FMAs turn a product of -0 into +0, and the others truncate. Some have scalar and
// dual-issue forms.
constexpr std::array kBitChangingMnemonics{"_dot2",    "_fma_mixlo", "_fma_mixhi",
                                           "_mad_mix", "_cvt_pkrtz", "_cvt_pk_rtz"};

std::ifstream run_llvm_tool(const TemporaryDirectory& directory, std::vector<std::string> command) {
  command[0] = get_llvm_command(command[0]);
  return run_tool(directory, command, kLlvmInstallHint);
}

// The notes are YAML, with a kernel's keys at one depth.
std::vector<CompiledKernel> read_notes(std::ifstream notes) {
  std::vector<std::map<std::string, std::string>> entries;
  std::string target;
  for (std::string line; std::getline(notes, line);) {
    if (line.starts_with("amdhsa.target:")) target = "gfx" + extract_between(line, "--gfx", ":");
    if (line.starts_with("  - .")) entries.emplace_back();
    if (!entries.empty() && (line.starts_with("  - .") || line.starts_with("    .")))
      entries.back()[extract_between(line, ".", ":")] = line.substr(line.rfind(' ') + 1);
  }
  std::erase(target, '\'');

  std::vector<CompiledKernel> kernels;
  for (auto& entry : entries) {
    const auto read_number = [&](const char* key) { return std::stoll(entry.at(key)); };
    CompiledKernel& kernel = kernels.emplace_back();
    kernel.name = entry.at("name");
    kernel.target = target;
    kernel.registers = read_number("vgpr_count");
    kernel.scalar_registers = read_number("sgpr_count");
    kernel.shared_bytes = read_number("group_segment_fixed_size");
    kernel.scratch_bytes = read_number("private_segment_fixed_size");
    kernel.spills = read_number("vgpr_spill_count") + read_number("sgpr_spill_count");
    if (entry["uses_dynamic_stack"] == "true") kernel.hazards.insert(kUnboundedStack);
  }
  return kernels;
}

struct Instruction {
  std::string mnemonic;
  std::string second_mnemonic;  // of a dual issue
  std::string encoding;
};

struct Disassembly {
  std::map<std::string, std::vector<Instruction>> functions;
  std::map<std::string, std::string> descriptors;
};

Disassembly read_disassembly(std::ifstream text) {
  Disassembly result;
  bool is_in_code = false;
  std::string symbol;
  for (std::string line; std::getline(text, line);) {
    if (line.starts_with("Disassembly of section")) {
      is_in_code = line.ends_with(".text:");
    } else if (line.ends_with(">:")) {
      symbol = extract_between(line, "<", ">");
    } else if (line.starts_with("\t.amdhsa_")) {
      result.descriptors[symbol] += line;
    } else if (is_in_code && line.find("// ") != std::string::npos) {
      result.functions[symbol].push_back({extract_between(line, "\t"), extract_between(line, " :: "),
                                          extract_between(extract_between(line, "// ", " <"), ": ", "\n")});
    }
  }
  // Trailing padding depends on the next function's alignment.
  for (auto& [name, code] : result.functions) {
    while (!code.empty() && (code.back().mnemonic == "s_nop" || code.back().mnemonic == "s_code_end"))
      code.pop_back();
  }
  return result;
}

void add_code(CompiledKernel& kernel, const std::vector<Instruction>& code) {
  for (const Instruction& instruction : code) {
    ++kernel.instructions;
    kernel.code += instruction.encoding;
    if (instruction.mnemonic == ".long" || instruction.mnemonic == "<unknown>")
      throw EnvironmentError(fmt::format("llvm-objdump cannot decode all instructions of {}", kernel.target));
    for (const std::string* mnemonic : {&instruction.mnemonic, &instruction.second_mnemonic}) {
      const auto is_in_mnemonic = [&](const char* part) { return mnemonic->find(part) != std::string::npos; };
      if (std::ranges::any_of(kBitChangingMnemonics, is_in_mnemonic)) kernel.hazards.insert(*mnemonic);
    }
  }
}

void add_disassembly(CompiledKernel& kernel, const Disassembly& disassembly) {
  const auto code = disassembly.functions.find(kernel.name);
  const auto descriptor = disassembly.descriptors.find(kernel.name + ".kd");
  if (code == disassembly.functions.end() || descriptor == disassembly.descriptors.end())
    throw EnvironmentError(fmt::format("llvm-objdump cannot decode {} for {}", kernel.name, kernel.target));
  kernel.code = descriptor->second;
  for (const char* mode : {"denorm_mode_32 ", "denorm_mode_16_64 "}) {
    if (extract_between(descriptor->second, mode, "\t") != "3") kernel.hazards.insert("flushed subnormals");
  }
  add_code(kernel, code->second);

  // A call goes through a register, so any function that was not inlined may be its target.
  const auto is_call = [](const Instruction& instruction) {
    return instruction.mnemonic.starts_with("s_swappc");
  };
  if (std::ranges::none_of(code->second, is_call)) return;
  for (const auto& [name, callee] : disassembly.functions) {
    if (!disassembly.descriptors.contains(name + ".kd")) add_code(kernel, callee);
  }
}

}  // namespace

std::vector<CompiledKernel> read_amd_code_object(const std::filesystem::path& file) {
  const TemporaryDirectory directory;
  std::vector<CompiledKernel> kernels =
      read_notes(run_llvm_tool(directory, {"llvm-readelf", "--notes", file}));
  if (kernels.empty()) return kernels;
  const Disassembly disassembly = read_disassembly(
      run_llvm_tool(directory, {"llvm-objdump", "-D", "-j", ".text", "-j", ".rodata", file}));
  for (CompiledKernel& kernel : kernels) add_disassembly(kernel, disassembly);
  return kernels;
}

std::vector<CompiledKernel> read_amd_bundles(const std::filesystem::path& file) {
  // The code objects are extracted into the directory of the input file.
  const TemporaryDirectory directory;
  std::filesystem::create_symlink(file, directory.get_path() / "file");
  run_llvm_tool(directory, {"llvm-objdump", "--offloading", directory.get_path() / "file"});
  std::set<std::filesystem::path> objects;
  for (const std::filesystem::path& path : std::filesystem::directory_iterator(directory.get_path())) {
    if (path.filename().string().find("amdgcn") != std::string::npos) objects.insert(path);
  }
  std::vector<CompiledKernel> kernels;
  for (const std::filesystem::path& object : objects)
    std::ranges::move(read_amd_code_object(object), std::back_inserter(kernels));
  return kernels;
}

}  // namespace lanecheck
