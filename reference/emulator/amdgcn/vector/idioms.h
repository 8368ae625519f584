// Sequences that compilers emit, recognised from neighbouring statements. They affect a kernel's evidence and
// data flow, never the bits that it computes.
#pragma once

#include <optional>

#include "reference/emulator/amdgcn/decoder.h"

namespace lanecheck::emulator::amdgcn {

// For v_rcp_*: whether it starts an integer division or a correctly rounded division.
bool is_reciprocal_corrected(const Decoder& decoder);
// For v_sqrt_f32: whether it starts a correctly rounded square root, which tests the estimate's neighbours.
bool is_square_root_corrected(const Decoder& decoder);
// For v_add3_u32: the index of the source x, if it computes x + (x >> 16 & 1) + 0x7fff to round x to bf16.
std::optional<size_t> find_bf16_rounding_source(const Decoder& decoder);

}  // namespace lanecheck::emulator::amdgcn
