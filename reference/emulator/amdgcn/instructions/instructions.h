// What the files of this directory and the decoder offer to each other.
#pragma once

#include "reference/emulator/amdgcn/analysis/memory_operation.h"
#include "reference/emulator/amdgcn/decoder.h"
#include "reference/emulator/engine/handlers.h"

namespace lanecheck::emulator::amdgcn {

// Whole bytes of a word.
struct BitField {
  uint32_t shift;
  uint32_t width;
};

// Micro-operations between words and rows of 64 bits, and on fields of a word.
Register emit_join(Decoder& decoder, Register low, Register high);
void emit_split(Decoder& decoder, const Operand& destination, Register source);
Register emit_extraction(Decoder& decoder, Register source, BitField field, bool is_signed);
// `destination` is `background`, with the low bits of `source` in `field`.
void emit_insertion(Decoder& decoder, Register destination, Register background, Register source,
                    BitField field);

// Follows the kernel's last statement.
void execute_missing_end(Warp& warp, const Instruction& instruction, WarpMask lanes);
// Whether it waits until RDNA's counter of stores is 0.
bool is_store_wait(const Statement& statement);

// Precedes the decode function of a statement that has the DPP encoding.
void decode_dpp(Decoder& decoder);
// For any statement that describe_memory_operation accepts, with Scope::wave.
void decode_memory_operation(Decoder& decoder);

void add_control_opcodes(OpcodeTable& table);
void add_cross_lane_opcodes(OpcodeTable& table);
void add_scalar_opcodes(OpcodeTable& table);

}  // namespace lanecheck::emulator::amdgcn
