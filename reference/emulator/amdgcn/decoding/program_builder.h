// Lowers a kernel: assigns rows to its registers, initialises them and links its branches.
#pragma once

#include <deque>

#include "reference/emulator/amdgcn/decoder.h"
#include "reference/emulator/amdgcn/loading/code_object.h"
#include "reference/emulator/amdgcn/program.h"

namespace lanecheck::emulator::amdgcn {

class ProgramBuilder {
 public:
  // `program.statements` holds the kernel's code.
  ProgramBuilder(Program& program, const CodeObject& code_object, const KernelDeclaration& kernel,
                 const Target& target);

  void build_program();

  Program& get_program() { return program_; }
  const Target& get_target() const { return target_; }
  Address get_load_address() const { return code_object_.get_load_address(); }
  const SourceLocation& get_location(size_t statement_index) const { return locations_[statement_index]; }
  // The value of MODE for which the statement is being lowered.
  uint32_t read_mode();
  // Whether v_writelane_b32 stores scalar registers in the VGPR.
  bool is_spill_register(int vgpr) const { return spill_registers_.contains(vgpr); }
  // Whether the kernel ever waits for its stores, as a release does on RDNA.
  bool waits_for_stores() const { return waits_for_stores_; }

  Register get_register_row(int id, int half = 0);
  Register get_scc_row() const { return scc_row_; }
  Register get_mode_row() const { return mode_row_; }
  Register get_special_row(const SpecialRegister& definition, int half = 0);
  Register allocate_temporary(int bits);

  // For the current statement, with no guard. The reference is valid until the end of the statement.
  Instruction& append_instruction(Handler handler, const std::vector<Register>& destinations,
                                  const std::vector<Register>& sources, DataFlow flow = {});
  // Declares that the current statement may write global memory.
  void declare_global_write() { writes_global_memory_ = true; }
  // Appends a branch whose `immediate` becomes the index of the statement's first instruction.
  Instruction& append_branch(size_t target_statement);

 private:
  struct TemporaryPool {
    std::vector<Register> rows;
    size_t used_count = 0;
  };

  void describe_kernel();
  uint32_t get_initial_mode() const;
  void initialize_registers();
  void lower_statement(const Statement& statement);
  void lower_for_modes(std::span<const Statement> statements, std::span<const uint32_t> modes);
  void preserve_overwritten_sources();
  void flush_instructions();

  Program& program_;
  const CodeObject& code_object_;
  const KernelDeclaration& kernel_;
  const Target& target_;
  std::vector<SourceLocation> locations_;
  std::set<int> spill_registers_;
  bool waits_for_stores_ = false;
  Register scc_row_ = program_.allocate_row(1);
  Register mode_row_ = program_.allocate_row(32);
  std::array<TemporaryPool, 2> temporary_pools_;  // Of 32 and of 64 bits.
  std::set<uint32_t> temporary_offsets_;
  std::vector<uint32_t> branches_;

  // Of the current statement.
  const Opcode* opcode_ = &program_.prologue;
  uint32_t location_index_ = 0;
  uint32_t ordinal_ = 0;
  uint32_t mode_ = 0;
  bool is_mode_read_ = false;
  bool writes_global_memory_ = false;
  std::deque<Instruction> pending_instructions_;
};

}  // namespace lanecheck::emulator::amdgcn
