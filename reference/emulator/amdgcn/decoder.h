// What an instruction family uses to lower one statement to the engine's instructions.
//
// A vector register is one row for each 32 lanes. A scalar register is a row with one value in all lanes. A
// decode function runs once for each half of a wave, and every method below refers to the current half.
//
// Reading a register's row gives its value from before the statement, whatever the statement has written by
// then: the decoder inserts the copies that this takes. So intermediate results belong in temporaries.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <span>

#include "reference/emulator/amdgcn/syntax.h"
#include "reference/emulator/engine/lanewise.h"
#include "reference/targets/target.h"

namespace lanecheck::emulator::amdgcn {

class ProgramBuilder;

// How an operand is read. It determines the width, the bits of a constant and the sign bits of modifiers.
enum class OperandType : uint8_t {
  b16,  // The three types of 16 bits are in the low half of a row, whose high half is unspecified.
  f16,
  bf16,
  b32,
  f32,
  b16x2,
  f16x2,
  bf16x2,
  b64,  // The three types of 64 bits are in one row of 64 bits.
  i64,  // It extends the sign of a 32-bit literal.
  f64,
};

// The fields of the MODE register that affect results.
struct FloatMode {
  Rounding f32_rounding;
  Rounding f16_f64_rounding;
  bool flushes_f32_inputs;
  bool flushes_f32_results;
  bool flushes_f16_f64_inputs;
  bool flushes_f16_f64_results;
  bool has_dx10_clamp;  // The clamp modifier turns NaN into 0. Always set from gfx12 on.
  bool is_ieee;  // Signalling NaNs are quieted, and output modifiers are ignored. Never set from gfx12 on.
  bool saturates_f16;  // FP16_OVFL
};

// A modifier that nobody takes makes the statement unsupported, so none is ever ignored.
class Decoder {
 public:
  Decoder(ProgramBuilder& builder, const Statement& statement);

  const Statement& get_statement() const { return statement_; }
  // The kernel's statements in the order of their addresses, and the index of this one.
  std::span<const Statement> list_statements() const;
  size_t get_statement_index() const { return &statement_ - list_statements().data(); }
  const Target& get_target() const;
  bool is_rdna() const { return get_target().generation >= 0x1000; }
  // If several modes can reach a statement that calls this, it is lowered once for each.
  FloatMode get_float_mode();

  int count_halves() const { return get_target().wave_size / kLaneCount; }
  int get_half() const { return half_; }
  // For a function with Scope::wave.
  void select_half(int half) { half_ = half; }

  bool take_flag(std::string_view name) { return take_text(name).has_value(); }
  // "WORD_1" for dst_sel:WORD_1.
  std::optional<std::string_view> take_text(std::string_view name);
  // 2 for mul:2. A list is a mask whose bit 0 is its first element: 6 for op_sel:[0,1,1].
  std::optional<int64_t> take_integer(std::string_view name);

  size_t count_sources() const { return statement_.operands.size() - statement_.destination_count; }
  const Operand& get_source(size_t index) const;
  const Operand& get_destination(size_t index) const;

  // Applies the source's modifiers, by micro-operations: DPP, SDWA, abs and neg; for 16 bits, .h and op_sel;
  // for the packed types, op_sel, op_sel_hi, neg_lo and neg_hi. It takes no list modifier for 32 and 64 bits.
  Register decode_source(size_t index, OperandType type);
  // Element 0 or 1 of a source of v_pk_*_f32 or v_pk_mov_b32, after op_sel, op_sel_hi, neg_lo and neg_hi.
  Register decode_f32_element(size_t index, int element);
  // Register `word` of the source, or that word of a constant of `type`. It applies DPP and nothing else: the
  // caller takes care of the operand's flags and `part`, and of the modifiers.
  Register decode_raw_source(size_t index, OperandType type, int word = 0);
  // The bits of a constant source, without its modifiers.
  std::optional<uint64_t> find_constant(size_t index, OperandType type) const;
  // A lane mask: a row with the 32 bits of this half in every lane. Test it with get_lane_bits().
  Register decode_mask_source(size_t index);

  // The row that receives the result. For 16 bits (.l, .h, op_sel), 64 bits and SDWA it is a temporary, which
  // is moved into the registers after the decode function, with the target's rule for the other bits.
  Register decode_destination(size_t index, OperandType type);
  // Register `word` of the destination, whatever its `part`. It can be a source too, as in v_fmac_f32.
  Register decode_raw_destination(size_t index, int word = 0);
  // The value from before the statement of what decode_destination writes.
  Register decode_accumulator(OperandType type);
  // A row for 0 or 1 in each active lane. After the decode function it is gathered into every destination
  // from `index` on, with 0 for inactive lanes.
  Register decode_mask_destination(size_t index);

  // Valid until the end of the statement. `bits` is 1, 32 or 64.
  Register allocate_temporary(int bits = 32);
  Register make_constant(uint64_t value, int bits = 32);
  Register get_lane_bits();     // 1 << (lane % 32)
  Register get_lane_indices();  // In the wave.

  // Appends an instruction for the active lanes of the current half. Clear its `guard` to ignore EXEC. The
  // reference is valid until the end of the statement.
  Instruction& emit_instruction(Handler handler, const std::vector<Register>& destinations,
                                const std::vector<Register>& sources, DataFlow flow = {},
                                uint64_t immediate = 0);
  // The same, into a new temporary, which it returns.
  Register emit_temporary(Handler handler, const std::vector<Register>& sources, DataFlow flow = {},
                          uint64_t immediate = 0, int bits = 32);
  void emit_move(Register destination, Register source);

  // Every kernel's evidence is at most `published`. This also lists the opcode in the kernel's KernelInfo, so
  // call it only if the manual does not determine the bits.
  void lower_evidence(Evidence evidence);
  // Throws InvalidInputError, with the opcode and its source line.
  [[noreturn]] void reject_statement(std::string_view reason = {}) const;
  void require_supported(bool condition, std::string_view reason = {}) const {
    if (!condition) reject_statement(reason);
  }

  // The rest is not for the vector ALU.

  ProgramBuilder& get_builder() { return builder_; }
  const Operand& get_operand(size_t index) const;
  // Register `word` of any operand, or that word of a constant of `type`.
  Register read_operand(const Operand& operand, int word = 0, OperandType type = OperandType::b32);
  // The same for a destination. "null" gives a temporary.
  Register write_operand(const Operand& operand, int word = 0);
  // Instructions then ignore EXEC, and a mask destination is SCC.
  void select_scalar_unit() { is_scalar_ = true; }
  // Makes `rows` source 0, and `masks` the active lanes. Both are indexed by half.
  void apply_dpp(std::array<Register, 2> rows, std::array<Register, 2> masks);
  // Follows each call of a decode function.
  void flush_destinations();
  // Rejects what was not taken.
  void finish_statement() const;

 private:
  struct PendingDestination {
    size_t index;
    Register row;
    int half;
  };

  bool is_bit_set(std::string_view list_name, size_t index, bool default_value = false);
  bool selects_high_half(const Operand& operand, size_t op_sel_index);
  Register select_sdwa_source(size_t index, Register row);
  Register apply_signs(Register row, uint64_t cleared_bits, uint64_t flipped_bits);
  void write_narrow_destination(const Operand& operand, Register row);
  void write_mask_destination(size_t index, Register row);

  ProgramBuilder& builder_;
  const Statement& statement_;
  int half_ = 0;
  bool is_scalar_ = false;
  uint64_t taken_options_ = 0;
  std::array<Register, 2> dpp_rows_{};
  std::array<Register, 2> dpp_masks_{};
  std::vector<PendingDestination> pending_destinations_;
};

enum class Scope : uint8_t {
  half,    // The function runs for each half.
  wave,    // It runs once, and selects the halves itself.
  scalar,  // It runs once, for the scalar unit.
};

struct OpcodeEntry {
  std::function<void(Decoder& decoder)> decode;
  Scope scope = Scope::half;
};

// By Statement::mnemonic, for all targets: the disassembler prints only what the target has. Scalar
// floating-point instructions use the vector entries: s_mul_f32 that of v_mul_f32, s_cmp_lt_f32 that of
// v_cmp_lt_f32, and v_s_rcp_f32 that of v_rcp_f32. v_cmpx_* uses the entry of v_cmp_*.
using OpcodeTable = std::map<std::string, OpcodeEntry, std::less<>>;

void add_vector_opcodes(OpcodeTable& table);   // vector/: one lane's registers, including moves
void add_matrix_opcodes(OpcodeTable& table);   // matrix/: MFMA and WMMA
void add_machine_opcodes(OpcodeTable& table);  // instructions/: scalar, memory, cross-lane and control flow

}  // namespace lanecheck::emulator::amdgcn
