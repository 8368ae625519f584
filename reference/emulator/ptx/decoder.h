// What an instruction family uses to turn one statement into instructions.
#pragma once

#include <initializer_list>
#include <map>
#include <vector>

#include "reference/emulator/engine/instruction.h"
#include "reference/emulator/ptx/syntax/syntax.h"
#include "reference/targets/target.h"

namespace lanecheck::emulator::ptx {

class ProgramBuilder;

// A modifier that the family does not take makes the statement unsupported, so none is ever ignored.
class Decoder {
 public:
  Decoder(ProgramBuilder& builder, const Statement& statement);

  const Statement& get_statement() const { return statement_; }
  const Target& get_target() const;

  bool take_modifier(std::string_view modifier);
  // Takes the statement's first remaining modifier that is among `choices`; returns its index in them.
  std::optional<size_t> take_choice(std::initializer_list<std::string_view> choices);
  // The same, but rejects the statement if there is none.
  size_t take_required_choice(std::initializer_list<std::string_view> choices);
  // Takes the first remaining modifier that starts with `prefix`, and returns all of it.
  std::optional<std::string_view> take_prefixed(std::string_view prefix);
  // Takes the first remaining type.
  Type take_type();
  // Takes "global", "shared", "shared::cta", "shared::cluster" and the like; generic if there is none.
  StateSpace take_state_space();

  size_t count_operands() const { return statement_.operands.size(); }
  const Operand& get_operand(size_t index);

  // A register, literal, special register or variable's address, as a row of `type`'s width. A vector of
  // one element is its element. `!p`, and a 64-bit register for a narrower type, emit a conversion.
  Register decode_source(const Operand& operand, Type type);
  Register decode_source(size_t index, Type type) { return decode_source(get_operand(index), type); }
  // `_` gives a scratch row. A 64-bit register for a narrower type is extended after the statement, from a
  // row that the handler has extended to 32 bits by the type's signedness.
  Register decode_destination(const Operand& operand, Type type);
  Register decode_destination(size_t index, Type type) {
    return decode_destination(get_operand(index), type);
  }
  // The `count` elements of a vector operand. A scalar counts as one.
  std::vector<Register> decode_sources(size_t index, Type type, size_t count);
  std::vector<Register> decode_destinations(size_t index, Type type, size_t count);
  AddressOperand decode_address(size_t index);
  uint64_t decode_integer(size_t index);
  // The bits of a literal, or of a register that only ever holds one.
  std::optional<uint64_t> find_constant(const Operand& operand, Type type);

  Register allocate_temporary(int bits);
  Register get_carry_flag();
  Register make_constant(uint64_t value, int bits);

  // Appends an instruction under the statement's guard. The reference is valid until the next call.
  Instruction& emit_instruction(Handler handler, const std::vector<Register>& destinations,
                                const std::vector<Register>& sources, uint64_t immediate = 0);

  // Records that the statement's arithmetic on this target is not measured.
  void lower_evidence(Evidence evidence);
  // Throws InvalidInputError, with the opcode and its source line.
  [[noreturn]] void reject_statement(std::string_view reason = {}) const;
  void require_supported(bool condition, std::string_view reason = {}) const {
    if (!condition) reject_statement(reason);
  }

  ProgramBuilder& get_builder() { return builder_; }
  // Rejects what was not taken, and emits the pending extensions of destinations.
  void finish_statement();

 private:
  struct Extension {
    Register destination;
    Register source;
    bool is_signed;
  };

  std::span<const Operand> get_elements(size_t index, size_t count);

  ProgramBuilder& builder_;
  const Statement& statement_;
  std::vector<std::string_view> remaining_modifiers_;
  size_t used_operand_count_ = 0;
  std::vector<Extension> extensions_;
};

// By mnemonic. A function returns false, having emitted nothing, to leave a statement to another family
// with the same mnemonic: "cp" is both cp.async and cp.async.bulk.
using DecodeFunction = bool (*)(Decoder& decoder);
using OpcodeTable = std::multimap<std::string_view, DecodeFunction>;

void add_arithmetic_opcodes(OpcodeTable& table);  // arithmetic/: one thread's registers, including mov
void add_matrix_opcodes(OpcodeTable& table);      // matrix/: matrix instructions and tensor copies
void add_machine_opcodes(OpcodeTable& table);     // instructions/: memory, control flow and synchronisation

}  // namespace lanecheck::emulator::ptx
