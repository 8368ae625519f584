#pragma once

// The two types of the OCP microscaling formats that FloatFormat cannot describe: E2M1 has neither NaN nor
// infinity, and E8M0 has neither sign nor zero. convert.h dispatches to these functions.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "reference/numerics/dtype.h"

namespace lanecheck {

constexpr bool is_microscaling(DType type) { return type == DType::e2m1 || type == DType::e8m0; }

namespace microscaling {

inline constexpr std::array<float, 8> kE2m1Magnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
inline constexpr uint32_t kE2m1SignMask = 8;
inline constexpr int kE8m0Bias = 127;
inline constexpr uint32_t kE8m0NanCode = 255;

inline double get_max_finite(DType type) { return type == DType::e2m1 ? kE2m1Magnitudes.back() : 0x1p127; }

inline double get_ulp(DType type, double value) {
  if (!std::isfinite(value)) return INFINITY;
  const double binade = std::exp2(std::logb(value));
  return type == DType::e2m1 ? std::max(binade, 1.0) / 2 : std::max(binade, 0x1p-127);
}

// Saturates, and keeps NaN.
inline double round_value(DType type, double value) {
  const double limit = microscaling::get_max_finite(type);
  const double clamped = std::clamp(value, type == DType::e2m1 ? -limit : 0x1p-127, limit);
  const double ulp = microscaling::get_ulp(type, clamped);
  return std::nearbyint(clamped / ulp) * ulp;
}

inline float widen_bits(DType type, uint32_t bits) {
  if (type == DType::e2m1) {
    const float magnitude = kE2m1Magnitudes[bits % kE2m1SignMask];
    return (bits & kE2m1SignMask) != 0 ? -magnitude : magnitude;
  }
  const auto code = static_cast<uint8_t>(bits);
  return code == kE8m0NanCode ? NAN : std::ldexp(1.0F, code - kE8m0Bias);
}

// E2M1 turns NaN into its largest value, as cvt.satfinite does.
inline uint32_t narrow_value(DType type, float value) {
  const double rounded = round_value(type, value);
  if (type == DType::e8m0) return std::isnan(value) ? kE8m0NanCode : std::ilogb(rounded) + kE8m0Bias;
  if (std::isnan(value)) return kE2m1SignMask - 1;
  const auto code = std::ranges::find(kE2m1Magnitudes, std::abs(rounded)) - kE2m1Magnitudes.begin();
  return static_cast<uint32_t>(code) | (std::signbit(value) ? kE2m1SignMask : 0);
}

}  // namespace microscaling
}  // namespace lanecheck
