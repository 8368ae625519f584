#include "reference/emulator/ptx/fusion/machine_code.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <ranges>
#include <sstream>

#include "reference/error.h"
#include "reference/process/child_process.h"
#include "reference/process/memory_file.h"

namespace lanecheck::emulator::ptx {
namespace {

constexpr std::string_view kStatementFile = "lanecheck-statements";
constexpr std::string_view kLinePrefix = "lanecheck-statements\", line ";

bool run_tool(std::vector<std::string> arguments, const FileDescriptor& input, const FileDescriptor& output) {
  return ChildProcess(std::move(arguments), {input.get(), output.get(), -1}).wait_for_exit() == 0;
}

// "R4" for "-|R4|.reuse".
std::string strip_operand(std::string_view operand) {
  operand.remove_prefix(std::min(operand.find_first_not_of(" -|"), operand.size()));
  return std::string(operand.substr(0, operand.find_first_of(operand.starts_with('R') ? " |." : " ")));
}

}  // namespace

std::string number_statements(const ModuleSyntax& module, const std::deque<Function>& functions) {
  struct Edit {
    size_t removed_bytes;
    std::string insertion;
  };
  std::map<size_t, Edit> edits;
  for (const Function& function : module.functions | std::views::values) {
    if (function.is_kernel && function.body_begin != 0 && function.name != functions.front().name)
      edits[function.text_begin] = {function.text_end - function.text_begin, ""};
  }
  const int64_t file_number = module.files.empty() ? 1 : int64_t{module.files.rbegin()->first} + 1;
  size_t line = 0;
  for (const Function& function : functions) {
    for (const Statement& statement : function.statements)
      edits[statement.text_offset] = {0, fmt::format("\n.loc {} {} 0\n", file_number, ++line)};
  }
  std::string text;
  size_t offset = 0;
  for (const auto& [edit_offset, edit] : edits) {
    text.append(module.text, offset, edit_offset - offset).append(edit.insertion);
    offset = edit_offset + edit.removed_bytes;
  }
  text.append(module.text, offset);
  std::erase(text, '\0');
  return text + fmt::format("\n.file {} \"{}\"\n", file_number, kStatementFile);
}

std::optional<std::string> disassemble_ptx(const std::string& text, const std::string& architecture,
                                           const ModuleOptions& options) {
  const FileDescriptor source = create_memory_file();
  const FileDescriptor binary = create_memory_file();
  const FileDescriptor listing = create_memory_file();
  std::ofstream(source.get_proc_path()) << text;
  std::vector<std::string> arguments{options.ptxas, "-lineinfo",       "--gpu-name",     architecture,
                                     "-o",          "/proc/self/fd/1", "/proc/self/fd/0"};
  arguments.append_range(options.ptxas_options);
  if (!run_tool(arguments, source, binary) ||
      !run_tool({options.nvdisasm, "-c", "-g", "-ndf", "/proc/self/fd/0"}, binary, listing))
    return std::nullopt;
  return read_file_or_empty(listing.get_proc_path());
}

// "//## File "lanecheck-statements", line 7" precedes "/*0040*/ @P0 FFMA R0, R1, R2, -R3 ;".
MachineCode::MachineCode(std::string_view disassembly) {
  size_t line = 0;
  for (const auto characters : std::views::split(disassembly, '\n')) {
    const std::string_view text(characters);
    if (text.contains("//## File")) {
      line = 0;
      if (const size_t offset = text.find(kLinePrefix); offset != std::string_view::npos)
        std::from_chars(text.begin() + offset + kLinePrefix.size(), text.end(), line);
    } else if (text.contains("*/") && text.contains(';')) {
      std::istringstream fields{std::string(text.substr(text.find("*/") + 2))};
      MachineInstruction instruction{line, {}, {}};
      fields >> instruction.opcode;
      if (instruction.opcode.starts_with('@')) fields >> instruction.opcode;
      for (std::string operand; std::getline(fields, operand, ',');)
        instruction.operands.push_back(strip_operand(operand));
      indices_by_line_.emplace(line, instructions_.size());
      instructions_.push_back(std::move(instruction));
    }
  }
}

// HFMA2 also serves as an add (times 1), a multiply (plus -0) and a load of a constant (0 times 0).
MachineCode::Role MachineCode::classify_instruction(const MachineInstruction& instruction, Type type) {
  const auto& [line, opcode, operands] = instruction;
  const char prefix = type == "f32" ? 'F' : type == "f64" ? 'D' : 'H';
  if (opcode.size() < 4 || opcode[0] != prefix || opcode.contains(".F32") || operands.size() < 3)
    return Role::none;
  const std::string_view operation = std::string_view(opcode).substr(1, 3);
  if (operation == "ADD") return Role::add;
  if (operation == "MUL") return Role::multiply;
  if (operation != "FMA" || operands[1] == "RZ") return Role::none;
  if (prefix == 'H' && operands.size() > 4 && operands[2] == "1" && operands[3] == "1") return Role::add;
  return prefix == 'H' && operands.back() == "RZ" ? Role::multiply : Role::fused;
}

std::optional<size_t> MachineCode::find_addend_line(size_t instruction_index) const {
  std::string_view addend = instructions_[instruction_index].operands.back();
  for (const MachineInstruction& earlier :
       std::span(instructions_).first(instruction_index) | std::views::reverse) {
    if (earlier.operands.empty() || earlier.operands[0] != addend) continue;
    if (earlier.opcode != "MOV" && !earlier.opcode.starts_with("IMAD.MOV")) return earlier.line;
    addend = earlier.operands.back();
  }
  return std::nullopt;
}

bool MachineCode::has_multiply(size_t line, Type type) const {
  const auto [begin, end] = indices_by_line_.equal_range(line);
  return std::any_of(begin, end, [&](const auto& entry) {
    return classify_instruction(instructions_[entry.second], type) == Role::multiply;
  });
}

// The product that is not fused is the addend.
std::optional<FusedOperand> MachineCode::identify_product(size_t instruction_index, const Addition& addition,
                                                          size_t first_line) const {
  const auto& [first, second] = addition.products;
  if (!first && !second) return std::nullopt;
  const std::optional<size_t> addend_line = find_addend_line(instruction_index);
  if (!first || !second) {
    // The other operand may be a product that was not followed, for example through a call.
    if (addend_line == first_line + (first ? first : second)->statement) return std::nullopt;
    return first ? FusedOperand::first : FusedOperand::second;
  }
  if (addend_line == first_line + second->statement) return FusedOperand::first;
  if (addend_line == first_line + first->statement) return FusedOperand::second;
  const bool is_first_rounded = has_multiply(first_line + first->statement, addition.type);
  if (is_first_rounded == has_multiply(first_line + second->statement, addition.type)) return std::nullopt;
  return is_first_rounded ? FusedOperand::second : FusedOperand::first;
}

// Unrolling and inlining make copies of an addition, which must agree.
std::optional<FusedOperand> MachineCode::find_fused_operand(const Addition& addition,
                                                            size_t first_line) const {
  std::optional<FusedOperand> result;
  const auto [begin, end] = indices_by_line_.equal_range(first_line + addition.statement);
  for (const auto& [line, index] : std::ranges::subrange(begin, end)) {
    const Role role = classify_instruction(instructions_[index], addition.type);
    // ptxas pairs 16-bit instructions, and a pair takes the line of the instruction before it.
    if (role == Role::add && !addition.products[0] && !addition.products[1] &&
        addition.type.name.contains("f16"))
      return FusedOperand::none;
    if (role == Role::none || role == Role::multiply) continue;
    const std::optional<FusedOperand> choice =
        role == Role::add ? FusedOperand::none : identify_product(index, addition, first_line);
    if (!choice || (result && result != choice)) return std::nullopt;
    result = choice;
  }
  if (result) return result;
  // Without an instruction, the addition is dead, folded, or merged with another.
  const auto is_rounded = [&](const std::optional<ProductUse>& product) {
    return !product || (addition.prediction == FusedOperand::none &&
                        has_multiply(first_line + product->statement, addition.type));
  };
  return !addition.is_live || std::ranges::all_of(addition.products, is_rounded)
             ? std::optional(FusedOperand::none)
             : std::nullopt;
}

}  // namespace lanecheck::emulator::ptx
