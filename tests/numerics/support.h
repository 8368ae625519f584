#pragma once

#include <doctest/doctest.h>
#include <fmt/format.h>
#include <hwy/highway.h>

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include "reference/numerics/dtype.h"

namespace lanecheck {

inline constexpr std::array kConvertibleTypes{DType::f16,  DType::bf16,     DType::f32,      DType::e4m3fn,
                                              DType::e5m2, DType::e4m3fnuz, DType::e5m2fnuz, DType::int8};

inline uint32_t get_bits(float value) { return std::bit_cast<uint32_t>(value); }
inline uint64_t get_bits(double value) { return std::bit_cast<uint64_t>(value); }
inline float make_float(uint32_t bits) { return std::bit_cast<float>(bits); }

inline void require_same_bits(const std::vector<float>& actual, const std::vector<float>& expected) {
  for (size_t i = 0; i < actual.size(); ++i) {
    if (get_bits(actual[i]) == get_bits(expected.at(i))) continue;
    FAIL(fmt::format("element {} is {:#x}, not {:#x}", i, get_bits(actual[i]), get_bits(expected[i])));
  }
}

// Runs `body` under each Highway target that is compiled in and that this processor has.
template <class Body>
void for_each_simd_target(const Body& body) {
  struct SimdTargetGuard {
    ~SimdTargetGuard() { hwy::SetSupportedTargetsForTest(0); }
  } const restore;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    INFO("target ", std::string(hwy::TargetName(target)));
    body();
  }
}

}  // namespace lanecheck
