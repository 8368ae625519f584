// Rules on an instruction's operands and target. A front end must know the outcome in order to produce
// poison, so it tests these conditions itself and reports through the functions below.
#pragma once

#include <string_view>

#include "reference/emulator/core/block_context.h"

namespace lanecheck::emulator {

// NVIDIA's matrix instructions need every lane of a warp.
constexpr int kWarpSize = 32;
constexpr LaneMask kFullWarp = make_lane_mask(kWarpSize);

constexpr bool is_valid_shuffle_width(int width, int wave_size) {
  return width > 0 && width <= wave_size && (width & (width - 1)) == 0;
}
void report_invalid_shuffle_width(BlockContext& block, const WaveEvent& event, int width);

// `operand` is, for example, "cp.async source".
void report_misaligned_operand(BlockContext& block, const WaveEvent& event, std::string_view operand,
                               Address address, uint64_t alignment);
// Ignores an address outside tensors and shared memory, which the bounds checker reports.
void report_misaligned_access(BlockContext& block, const WaveEvent& event, AddressSpace space,
                              Address address, uint64_t alignment);

// `requirement` is, for example, "sm80 or later".
void report_unsupported_instruction(BlockContext& block, const WaveEvent& event, std::string_view instruction,
                                    std::string_view requirement);

}  // namespace lanecheck::emulator
