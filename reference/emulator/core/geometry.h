// Arithmetic on lane masks and on the indices of threads and blocks.
#pragma once

#include <bit>

#include "reference/emulator/core/types.h"
#include "reference/targets/target.h"

namespace lanecheck::emulator {

constexpr int kMaxWaveSize = 64;
constexpr int kMaxBlockThreads = 1024;
constexpr int kMaxGroupThreads = 1 << 18;

constexpr LaneMask get_lane_bit(int lane) { return LaneMask{1} << lane; }
constexpr bool is_lane_in_mask(LaneMask mask, int lane) { return (mask >> lane & 1) != 0; }
constexpr int find_first_lane(LaneMask mask) { return std::countr_zero(mask); }
// Lanes [0, lane_count), where lane_count is at least 1.
constexpr LaneMask make_lane_mask(int lane_count) { return kAllLanes >> (kMaxWaveSize - lane_count); }

template <class Visitor>
void for_each_lane(LaneMask mask, Visitor visitor) {
  for (; mask != 0; mask &= mask - 1) visitor(find_first_lane(mask));
}

constexpr uint64_t count_elements(Index3 size) { return uint64_t{size.x} * size.y * size.z; }

constexpr Index3 unflatten_index(Index3 size, uint64_t linear_index) {
  return {static_cast<unsigned>(linear_index % size.x), static_cast<unsigned>(linear_index / size.x % size.y),
          static_cast<unsigned>(linear_index / size.x / size.y)};
}

// The lane that `lane` reads. It reads itself if the source lies outside its segment of `width` lanes, except
// that a butterfly may read an earlier segment.
constexpr int get_shuffle_source(Vendor vendor, ShuffleMode mode, int lane, unsigned operand, int width) {
  if (vendor == Vendor::nvidia) operand &= 31;  // shfl.sync reads five bits.
  const unsigned offset = lane & (width - 1);
  const unsigned segment_begin = lane - offset;
  switch (mode) {
    case ShuffleMode::index:
      return segment_begin + (operand & (width - 1));
    case ShuffleMode::butterfly:
      return (lane ^ operand) < segment_begin + width ? lane ^ operand : lane;
    case ShuffleMode::up:
      return operand <= offset ? lane - operand : lane;
    case ShuffleMode::down:
      return operand < width - offset ? lane + operand : lane;
  }
  return lane;
}

}  // namespace lanecheck::emulator
