#pragma once

#include <cstdint>

namespace lanecheck::emulator {

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

// The output function of SplitMix64.
constexpr uint64_t mix_bits(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

constexpr uint64_t combine_hash(uint64_t hash, uint64_t value) {
  return mix_bits((hash + 1) * kGoldenRatio + value);
}

}  // namespace lanecheck::emulator
