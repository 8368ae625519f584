// Barriers and exchanges between lanes. Masks have 64 bits, as in HIP.
#pragma once

#include "kernels/device/cuda_compat.h"
#include "reference/emulator/source/kernel_api.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
inline void __syncthreads(LANECHECK_CALL_SITE) { lanecheck::emulator::sync_block(site); }

inline void __syncwarp(uint64_t mask = lanecheck::emulator::kAllLanes, LANECHECK_CALL_SITE) {
  lanecheck::emulator::sync_wave(mask, site);
}

inline uint64_t __ballot_sync(uint64_t mask, int predicate, LANECHECK_CALL_SITE) {
  return lanecheck::emulator::compute_ballot(mask, predicate != 0, site);
}

template <class T>
T __shfl_sync(uint64_t mask, T value, int source_lane, int width = warpSize, LANECHECK_CALL_SITE) {
  return lanecheck::emulator::shuffle_value(lanecheck::emulator::ShuffleMode::index, mask, value, source_lane,
                                            width, site);
}

template <class T>
T __shfl_xor_sync(uint64_t mask, T value, int distance, int width = warpSize, LANECHECK_CALL_SITE) {
  return lanecheck::emulator::shuffle_value(lanecheck::emulator::ShuffleMode::butterfly, mask, value,
                                            distance, width, site);
}

template <class T>
T __shfl_up_sync(uint64_t mask, T value, unsigned distance, int width = warpSize, LANECHECK_CALL_SITE) {
  return lanecheck::emulator::shuffle_value(lanecheck::emulator::ShuffleMode::up, mask, value, distance,
                                            width, site);
}

template <class T>
T __shfl_down_sync(uint64_t mask, T value, unsigned distance, int width = warpSize, LANECHECK_CALL_SITE) {
  return lanecheck::emulator::shuffle_value(lanecheck::emulator::ShuffleMode::down, mask, value, distance,
                                            width, site);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace lanecheck::device {

template <class T>
T shuffle(T value, int source_lane, int width, LANECHECK_CALL_SITE) {
  static_assert(sizeof(T) == 4);
  return __shfl_sync(emulator::kAllLanes, value, source_lane, width, site);
}

template <class T>
T shuffle_xor(T value, int distance, int width, LANECHECK_CALL_SITE) {
  static_assert(sizeof(T) == 4);
  return __shfl_xor_sync(emulator::kAllLanes, value, distance, width, site);
}

}  // namespace lanecheck::device
