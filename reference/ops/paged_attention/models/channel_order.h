#pragma once

#include <array>
#include <span>

#include "reference/ops/paged_attention/attention.h"

namespace lanecheck {

// The order of the channels changes no bit if a step of the matrix unit takes all 16 products.
inline bool needs_channel_reordering(const Attention& attention) {
  return attention.is_quantized() && get_16_bit_rule(attention.matrix_unit).product_count != kMmaDepth;
}

// Puts rows of Q or K, each a multiple of 16 channels, in the order in which a kernel feeds them to the
// matrix unit. ldmatrix gives a lane four adjacent 8-bit codes, of which the first two go to the lower half
// of k.
inline void reorder_channels(const Attention& attention, std::span<uint16_t> rows) {
  if (!needs_channel_reordering(attention)) return;
  for (size_t first = 0; first < rows.size(); first += kMmaDepth) {
    std::array<uint16_t, kMmaDepth> reordered;
    for (size_t channel = 0; channel < kMmaDepth; ++channel)
      reordered[channel % 4 / 2 * 8 + channel / 4 * 2 + channel % 2] = rows[first + channel];
    std::ranges::copy(reordered, &rows[first]);
  }
}

}  // namespace lanecheck
