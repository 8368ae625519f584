#pragma once

#include "kernels/device/device.h"

namespace lanecheck::kernels {

// Of non-negative numbers, in the type of their sum.
template <class Dividend, class DivisorType>
__host__ __device__ constexpr auto ceil_div(Dividend dividend, DivisorType divisor) {
  return (dividend + divisor - 1) / divisor;
}

// Division of numbers below 2^31 by a value known at launch, as a multiplication and a shift.
class Divisor {
 public:
  struct Result {
    uint32_t quotient;
    uint32_t remainder;
  };

  Divisor() = default;
  explicit Divisor(int64_t value) : value_(static_cast<uint32_t>(value)) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value + 1);
  }

  __host__ __device__ uint32_t get_value() const { return value_; }

  __device__ __forceinline__ Result divide(uint32_t n) const {
    const uint32_t quotient = (__umulhi(n, multiplier_) + n) >> shift_;
    return {quotient, n - quotient * value_};
  }

 private:
  uint32_t value_ = 1;
  uint32_t multiplier_ = 1;
  uint32_t shift_ = 0;
};

}  // namespace lanecheck::kernels
