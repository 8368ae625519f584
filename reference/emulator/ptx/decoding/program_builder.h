// Decodes a kernel: assigns rows and addresses to its symbols, inlines its calls and links its branches.
#pragma once

#include <functional>

#include "reference/emulator/ptx/decoder.h"
#include "reference/emulator/ptx/decoding/variables.h"
#include "reference/emulator/ptx/program.h"

namespace lanecheck::emulator::ptx {

// The offsets of a kernel's parameters.
std::vector<Parameter> lay_out_parameters(const Function& kernel);

// Where a symbol lives.
struct Binding {
  StateSpace space = StateSpace::generic;  // Generic until it is bound.
  Register row{};
  uint64_t address = 0;
  bool is_dynamic_shared = false;  // Its address is known only once all static arrays are.
};

class ProgramBuilder {
 public:
  // `program.functions` holds the kernel, and every function that it calls, with parsed bodies.
  ProgramBuilder(Program& program, const ModuleSyntax& module, VariableStore& variables,
                 const Target& target);

  void build_program();

  Program& get_program() { return program_; }
  const Target& get_target() const { return target_; }
  SourceLocation locate_statement(const Statement& statement) const;

  // Null for a name that is no register or variable.
  const Binding* find_binding(const Operand& name);
  // Follows a register that one unguarded mov defines to the operand that it copies.
  const Operand& find_copied_operand(const Operand& operand) const;
  // Whether any statement of the function reads a register of `operand`.
  bool is_read(const Operand& operand) const;
  // The row of a register, a special register or a variable's address.
  Register resolve_name(Decoder& decoder, const Operand& name, int bits);

  Register allocate_row(int bits) { return program_.allocate_row(bits); }
  Register get_carry_flag() const { return carry_flag_; }
  // Consecutive rows that all matrix instructions share. `count` must be the same in each call.
  std::span<const Register> get_tile_rows(size_t count);
  Register make_constant(ConstantRow::Kind kind, uint64_t value, Type type) {
    return program_.make_constant(kind, value, type.bits, type.is_signed());
  }
  Instruction& append_instruction(Handler handler, std::span<const Register> destinations,
                                  std::span<const Register> sources, uint64_t immediate);
  InstructionInfo& get_last_info() { return program_.instruction_infos.back(); }

  // These append a branch whose `immediate` becomes the index of its target.
  void emit_branch(Decoder& decoder, const Operand& label, Register condition = {});
  void emit_return();
  const std::vector<Operand>& get_branch_targets(Decoder& decoder, const Operand& list) const;
  bool is_in_kernel() const { return frames_.size() == 1; }
  // Returns false if the module does not define the function.
  bool inline_call(Decoder& decoder, const std::string& name, std::span<const Operand> results,
                   std::span<const Operand> arguments);

 private:
  struct Branch {
    uint32_t instruction;
    size_t target_statement;
  };

  // One inlined copy of a function.
  struct Frame {
    const Function* function;
    std::vector<Binding> bindings;
    std::vector<const Statement*> definitions;  // See find_sole_definitions.
    std::vector<int> use_counts;
    std::vector<Branch> branches{};
    size_t statement_index = 0;
  };

  // What the instructions of the current statement share.
  struct StatementState {
    const Statement* statement = nullptr;
    Register guard{};
    WarpMask guard_inversion = 0;
    uint32_t location_index = 0;
  };

  Frame make_frame(const Function& function) const;
  void decode_frame(Frame frame);
  void decode_statement(const Statement& statement);
  void append_branch(size_t target_statement);
  Binding bind_symbol(const Symbol& symbol, const std::string& qualified_name);
  uint64_t allocate_local(const Symbol& symbol);
  Binding bind_shared_array(const Symbol& symbol);
  void lay_out_dynamic_shared();

  Program& program_;
  const ModuleSyntax& module_;
  VariableStore& variables_;
  const Target& target_;
  std::deque<Frame> frames_;
  StatementState current_;
  size_t decoded_statement_count_ = 0;

  std::map<std::string, Binding> static_bindings_;
  std::vector<size_t> dynamic_shared_constants_;
  uint64_t dynamic_shared_alignment_ = 16;
  Address shared_end_;
  Register carry_flag_ = allocate_row(32);
  std::vector<Register> tile_rows_;
};

}  // namespace lanecheck::emulator::ptx
