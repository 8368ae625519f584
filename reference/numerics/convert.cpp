#include "reference/numerics/convert.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <type_traits>

#include "reference/error.h"
#include "reference/numerics/microscaling.h"
#include "reference/numerics/visit_type.h"

namespace lanecheck {
namespace {

using DoubleLimits = std::numeric_limits<double>;

template <class T>
constexpr FloatFormat kStorageFormat = T::kFormat;
template <>
constexpr FloatFormat kStorageFormat<float> = kF32Format;

constexpr double make_power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + DoubleLimits::max_exponent - 1)
                               << (DoubleLimits::digits - 1));
}

template <class T>
constexpr float decode_value(uint32_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(bits);
  } else if constexpr (std::is_same_v<T, int8_t>) {
    return static_cast<int8_t>(bits);
  } else {
    return widen(T{static_cast<typename T::Bits>(bits)});
  }
}

template <class T>
constexpr double kMaxFinite = decode_value<T>(kStorageFormat<T>.get_max_code());
template <>
constexpr double kMaxFinite<int8_t> = INT8_MAX;

template <class T>
double compute_ulp(double value) {
  if constexpr (std::is_same_v<T, int8_t>) {
    return 1;
  } else {
    constexpr auto kExponentMask = std::bit_cast<uint64_t>(DoubleLimits::infinity());
    constexpr auto kMinNormal =
        std::bit_cast<uint64_t>(make_power_of_two(kStorageFormat<T>.get_min_exponent()));
    const uint64_t binade = std::max(std::bit_cast<uint64_t>(value) & kExponentMask, kMinNormal);
    return std::bit_cast<double>(binade) * make_power_of_two(-kStorageFormat<T>.fraction_bits);
  }
}

// The sum's ulp is `step`, so the addition itself rounds to nearest even. A zero result is +0.
double round_to_multiple(double value, double step) {
  const double shifter = step * 1.5 * make_power_of_two(DoubleLimits::digits - 1);
  return (value + shifter) - shifter;
}

double round_to_int8(double value) {
  return std::isnan(value) ? 0 : round_to_multiple(std::clamp<double>(value, INT8_MIN, INT8_MAX), 1);
}

}  // namespace

void throw_unsupported_conversion(DType type) {
  throw_invalid_input("{} does not convert to or from f32; the float types and int8 do", get_name(type));
}

float widen_bits(DType type, uint32_t bits) {
  if (is_microscaling(type)) return microscaling::widen_bits(type, bits);
  return visit_type(type, [=]<class T>(T) { return decode_value<T>(bits); });
}

uint32_t narrow_bits(DType type, float value, Overflow overflow) {
  if (is_microscaling(type)) return microscaling::narrow_value(type, value);
  return visit_type(type, [=]<class T>(T) -> uint32_t {
    if constexpr (std::is_same_v<T, float>) {
      const bool clamps = overflow == Overflow::saturate && std::isinf(value);
      return std::bit_cast<uint32_t>(clamps ? std::copysign(std::numeric_limits<float>::max(), value)
                                            : value);
    } else if constexpr (std::is_same_v<T, int8_t>) {
      return static_cast<uint8_t>(static_cast<int>(round_to_int8(value)));
    } else {
      return narrow<T>(value, overflow).bits;
    }
  });
}

double round_to(DType type, double value, Overflow overflow) {
  if (is_microscaling(type)) return microscaling::round_value(type, value);
  return visit_type(type, [=]<class T>(T) -> double {
    if constexpr (std::is_same_v<T, int8_t>) {
      return round_to_int8(value);
    } else {
      if (std::abs(value) <= kMaxFinite<T>) [[likely]] {
        const double rounded = round_to_multiple(value, compute_ulp<T>(value));
        return kStorageFormat<T>.has_negative_zero() ? std::copysign(rounded, value) : rounded;
      }
      return decode_value<T>(round_to_code<kStorageFormat<T>>(value, overflow));
    }
  });
}

double get_max_finite(DType type) {
  if (is_microscaling(type)) return microscaling::get_max_finite(type);
  return visit_type(type, []<class T>(T) { return kMaxFinite<T>; });
}

double get_ulp(DType type, double value) {
  if (is_microscaling(type)) return microscaling::get_ulp(type, value);
  return visit_type(type, [=]<class T>(T) { return compute_ulp<T>(value); });
}

}  // namespace lanecheck
