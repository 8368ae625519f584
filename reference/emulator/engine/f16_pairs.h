// Conversions of whole rows of f16 pairs. GCC does not vectorise with the processor's own conversions.
#pragma once

#include "reference/emulator/engine/warp.h"

namespace lanecheck::emulator::engine {

// The values of both halves of a register.
struct F16Pair {
  float low;
  float high;
};

// A NaN's payload is unspecified.
LANECHECK_SIMD void widen_f16_pairs(const Row<uint32_t>& words, Row<F16Pair>& pairs);
// Rounds to nearest even. A NaN gives 0x7fff.
LANECHECK_SIMD void narrow_f16_pairs(const Row<F16Pair>& pairs, Row<uint32_t>& words);

}  // namespace lanecheck::emulator::engine
