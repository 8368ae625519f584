#pragma once

#include "kernels/device/device.h"

namespace lanecheck::kernels {

// Replaces x / scale, for a result that is converted to FP8, with three multiplications. The code is always
// that of the correctly rounded f32 quotient, for every 16-bit x and every scale from 0 to infinity.
//
// A code depends only on whether the f32 quotient is below, at or above a midpoint m of at most 5 significant
// bits, so on which side of m ± ulp/2 the exact quotient lies. Write the scale as an integer in [2^23, 2^24)
// and m as one in [16, 32). Then x, with at most 11 significant bits, is a multiple of 2^17, which keeps the
// quotient at a relative distance of 2^-37 or more from those bounds. The exception is 1 / (1 − 2^-24), which
// is just above its bound. high_ + low_ exceeds the reciprocal by about 2^-40 of it, so no bound is crossed.
class Reciprocal {
 public:
  Reciprocal() = default;  // of 1

  // The reciprocal's two terms are normal numbers after prescaling. Where that takes x out of f32's normal
  // range, the code is zero or saturates.
  __device__ __forceinline__ explicit Reciprocal(float scale) : prescale_(scale < 1 ? 0x1p40F : 0x1p-40F) {
    scale *= prescale_;
    const float reciprocal = 1.0F / scale;
    // Both terms are positive, which preserves infinities and the sign of a zero.
    high_ = reciprocal * (1 - 0x1p-21F);
    // The residual is NaN if the scale is 0 or infinite.
    const float residual = fmaxf(fmaf(-high_, scale, 1.0F), 0.0F);
    low_ = (residual + 0x1p-40F) * reciprocal;
  }

  __device__ __forceinline__ float multiply(float x) const {
    x *= prescale_;
    return fmaf(x, high_, x * low_);
  }

 private:
  float prescale_ = 1;
  float high_ = 1;
  float low_ = 0x1p-40F;
};

}  // namespace lanecheck::kernels
