// Portable vectors for the loops over a wave's lanes.
#pragma once

#include <cstdint>

#include "reference/numerics/vector_clones.h"

namespace lanecheck::emulator {

constexpr int kVectorLength = 4;
// A comparison of vectors gives all ones or zero. Use memcpy for memory that is not aligned to their size.
using Uint64Vector [[gnu::vector_size(8 * kVectorLength)]] = uint64_t;

[[gnu::always_inline]] inline uint64_t reduce_or(const Uint64Vector& vector) {
  return vector[0] | vector[1] | vector[2] | vector[3];
}

}  // namespace lanecheck::emulator
