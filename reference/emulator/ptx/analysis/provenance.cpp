// Finds the argument from which each address derives. A register has one provenance in the whole kernel.
#include <algorithm>
#include <cstring>
#include <ranges>

#include "reference/emulator/engine/provenance.h"
#include "reference/emulator/ptx/instructions/instructions.h"
#include "reference/emulator/ptx/program.h"

namespace lanecheck::emulator::ptx {
namespace {

class ProvenanceAnalysis {
 public:
  explicit ProvenanceAnalysis(const Program& program)
      : rows_(program.register_bytes / sizeof(Row<uint32_t>)) {}

  Provenance& get_provenance(Register row) { return rows_[row.offset / sizeof(Row<uint32_t>)]; }

  // Returns whether it changed a destination.
  bool propagate_through(const Instruction& instruction) {
    bool has_changed = false;
    for (const Register destination : instruction.destinations) {
      if (destination.bits != 64) continue;
      const Provenance joined = join_provenances(get_provenance(destination), compute_result(instruction));
      has_changed = std::exchange(get_provenance(destination), joined) != joined || has_changed;
    }
    return has_changed;
  }

 private:
  Provenance compute_result(const Instruction& instruction) {
    using enum Provenance::Kind;
    const std::string_view mnemonic = instruction.statement->mnemonic;
    const bool is_copy = instruction.execute == execute_copy || mnemonic == "mov" || mnemonic == "selp";
    if (!is_copy && (mnemonic == "ld" || mnemonic == "atom")) return {unrelated};
    Provenance result{is_copy ? undefined : unrelated};
    for (const auto& [index, row] : std::views::enumerate(instruction.sources)) {
      if (row.bits == 1) continue;
      const Provenance source = row.bits == 64 ? get_provenance(row) : Provenance{unrelated};
      if (is_copy) {
        result = join_provenances(result, source);
      } else if (source.kind == undefined) {
        return source;
      } else if (source.kind >= pointer) {
        const bool keeps_pointer = mnemonic == "add" || mnemonic == "cvta" || mnemonic == "or" ||
                                   (mnemonic == "sub" && index == 0) || (mnemonic == "mad" && index == 2);
        result = keeps_pointer && result.kind == unrelated ? source : Provenance{mixed};
      }
    }
    return result;
  }

  std::vector<Provenance> rows_;
};

}  // namespace

std::vector<const MappedTensor*> Program::find_origins(std::span<const std::byte> arguments,
                                                       const TensorMap& tensors) const {
  using enum Provenance::Kind;
  ProvenanceAnalysis analysis(*this);
  for (const SpecialRow& special : special_rows) analysis.get_provenance(special.row) = {unrelated};
  for (const ConstantRow& constant : constants) {
    Provenance& provenance = analysis.get_provenance(constant.row);
    provenance = {constant.kind == ConstantRow::Kind::literal && constant.value == 0 ? null : unrelated};
    if (constant.kind != ConstantRow::Kind::parameter || constant.row.bits != 64) continue;
    Address value = 0;
    std::memcpy(&value, &arguments[constant.value], sizeof value);
    provenance = classify_argument(value, tensors);
  }
  for (bool has_changed = true; has_changed;) {
    has_changed = false;
    for (const Instruction& instruction : instructions)
      has_changed = analysis.propagate_through(instruction) || has_changed;
  }
  std::vector<const MappedTensor*> origins;
  origins.reserve(instructions.size());
  for (const InstructionInfo& access : instruction_infos)
    origins.push_back(access.global_base ? analysis.get_provenance(*access.global_base).tensor : nullptr);
  return origins;
}

}  // namespace lanecheck::emulator::ptx
