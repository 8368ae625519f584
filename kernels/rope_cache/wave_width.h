#pragma once

namespace lanecheck::kernels::rope {

// Channels per lane in wave_per_head, or 0 if the head does not fit. Only powers of two are tried, because
// the exchange moves whole 32-bit words: a width of 3 would lose a channel.
constexpr int get_wave_per_head_width(int head_dim, int rotary_dim, int wave_size) {
  for (int width = 1; width <= 8; width *= 2) {
    if (head_dim % width == 0 && rotary_dim / 2 % width == 0 && head_dim / width <= wave_size) return width;
  }
  return 0;
}

}  // namespace lanecheck::kernels::rope
