// What the files of this directory share.
#pragma once

#include "reference/emulator/engine/warp.h"
#include "reference/emulator/matrix_fragments.h"
#include "reference/emulator/ptx/decoder.h"

namespace lanecheck::emulator::ptx {

bool decode_ldmatrix(Decoder& decoder);
bool decode_stmatrix(Decoder& decoder);
bool decode_movmatrix(Decoder& decoder);
bool decode_mma(Decoder& decoder);
bool decode_wmma(Decoder& decoder);
bool decode_wgmma(Decoder& decoder);
bool decode_bulk_copy(Decoder& decoder);
bool decode_tensor_map_instruction(Decoder& decoder);

// Rejects the statement on a target before `generation`.
void require_generation(const Decoder& decoder, int generation);

// Takes .sync and .aligned.
void take_warp_modifiers(Decoder& decoder);

// Appends an instruction that all lanes of a warp execute together.
Instruction& emit_warp_instruction(Decoder& decoder, Handler handler,
                                   const std::vector<Register>& destinations,
                                   const std::vector<Register>& sources, uint64_t immediate = 0);

// Returns whether `lanes` is the whole warp. If not, reports that and poisons the destinations.
bool check_whole_warp(Warp& warp, const Instruction& instruction, WarpMask lanes);

// Permutes the 16-byte chunks within rows of `row_bytes`, which is 16 for no swizzle, 32, 64 or 128.
// The pattern starts `base_offset` times 128 bytes after a multiple of its period.
constexpr Address swizzle_address(Address address, uint64_t row_bytes, uint64_t base_offset = 0) {
  return address ^ ((address / 128 - base_offset) * kFragmentRowBytes & (row_bytes - 1));
}

}  // namespace lanecheck::emulator::ptx
