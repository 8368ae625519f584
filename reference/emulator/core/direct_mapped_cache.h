#pragma once

#include <array>
#include <cstdint>

#include "reference/emulator/core/hash.h"

namespace lanecheck::emulator {

// A cache in front of a hash map or a lock, for lookups that every memory access makes.
template <class Value>
class DirectMappedCache {
 public:
  // `key` is not UINT64_MAX.
  template <class Lookup>
  Value get(uint64_t key, Lookup lookup) {
    Slot& slot = slots_[key * kGoldenRatio >> (64 - kIndexBits)];
    if (slot.key != key) [[unlikely]]
      slot = {key, lookup()};
    return slot.value;
  }

 private:
  static constexpr int kIndexBits = 9;

  struct Slot {
    uint64_t key = UINT64_MAX;
    Value value{};
  };

  std::array<Slot, 1 << kIndexBits> slots_{};
};

}  // namespace lanecheck::emulator
