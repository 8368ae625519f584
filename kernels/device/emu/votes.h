// Votes and reductions, in terms of the ballot, the shuffle and the barrier.
#pragma once

#include <functional>

#include "kernels/device/emu/wave.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
inline uint64_t __activemask(LANECHECK_CALL_SITE) { return lanecheck::emulator::get_active_lanes(site); }

inline int __any_sync(uint64_t mask, int predicate, LANECHECK_CALL_SITE) {
  return __ballot_sync(mask, predicate, site) != 0;
}
inline int __all_sync(uint64_t mask, int predicate, LANECHECK_CALL_SITE) {
  return __ballot_sync(mask, predicate == 0, site) == 0;
}

inline int __syncthreads_count(int predicate, LANECHECK_CALL_SITE) {
  return lanecheck::emulator::sync_block(site, predicate != 0);
}
inline int __syncthreads_or(int predicate, LANECHECK_CALL_SITE) {
  return __syncthreads_count(predicate, site) != 0;
}
inline int __syncthreads_and(int predicate, LANECHECK_CALL_SITE) {
  return __syncthreads_count(predicate == 0, site) == 0;
}

namespace lanecheck::device {

template <std::integral T, class Combine>
T reduce_lanes(uint64_t mask, T value, emulator::CallSite site, Combine combine) {
  uint64_t remaining_lanes = __ballot_sync(mask, 1, site);
  const auto read_next_lane = [&] {
    return __shfl_sync(mask, value, std::countr_zero(remaining_lanes), warpSize, site);
  };
  T total = read_next_lane();
  while ((remaining_lanes &= remaining_lanes - 1) != 0) total = combine(total, read_next_lane());
  return total;
}

}  // namespace lanecheck::device

template <std::integral T>
T __reduce_add_sync(uint64_t mask, T value, LANECHECK_CALL_SITE) {
  return lanecheck::device::reduce_lanes(mask, value, site, std::plus<std::make_unsigned_t<T>>());
}
template <std::integral T>
T __reduce_max_sync(uint64_t mask, T value, LANECHECK_CALL_SITE) {
  return lanecheck::device::reduce_lanes(mask, value, site, [](T a, T b) { return max(a, b); });
}
template <std::integral T>
T __reduce_min_sync(uint64_t mask, T value, LANECHECK_CALL_SITE) {
  return lanecheck::device::reduce_lanes(mask, value, site, [](T a, T b) { return min(a, b); });
}
// NOLINTEND(bugprone-reserved-identifier)
