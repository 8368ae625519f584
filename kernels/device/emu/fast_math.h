// CUDA's arithmetic intrinsics. The approximate ones are built from the H100's instructions as nvcc builds
// them.
#pragma once

#include <cfloat>
#include <climits>
#include <limits>
#include <numbers>

#include "kernels/device/emu/intrinsics.h"
#include "reference/numerics/special_functions.h"

namespace lanecheck::device {

inline float compute_fast_exp(float x) {
  return approximate_ex2_with_subnormals(x * std::numbers::log2e_v<float>);
}
inline float compute_fast_exp10(float x) { return approximate_ex2_with_subnormals(x * 3.32192802F); }
inline float compute_fast_log(float x) {
  return approximate_lg2_with_subnormals(x) * std::numbers::ln2_v<float>;
}
inline float compute_fast_log10(float x) { return approximate_lg2_with_subnormals(x) * 0.30103001F; }

inline float compute_fast_pow(float x, float y) {
  return approximate_ex2_with_subnormals(y * approximate_lg2_with_subnormals(x));
}

inline void compute_fast_sincos(float x, float* sine, float* cosine) {
  *sine = approximate_sin(x);
  *cosine = approximate_cos(x);
}

inline float divide_fast(float a, float b) {
  const float scale = fabsf(b) < FLT_MIN ? 0x1p24F : 1;
  return approximate_rcp(b * scale) * (a * scale);
}

inline float compute_fast_tan(float x) { return divide_fast(approximate_sin(x), approximate_cos(x)); }

// PTX's cvt.rzi: rounds toward zero and saturates. NaN gives 0, or only the top bit of a 64-bit result.
template <std::integral Integer>
Integer convert_saturating(float value) {
  using Limits = std::numeric_limits<Integer>;
  if (std::isnan(value)) return sizeof(Integer) == 8 ? static_cast<Integer>(uint64_t{1} << 63) : 0;
  if (value <= static_cast<float>(Limits::min())) return Limits::min();
  return value >= static_cast<float>(Limits::max()) ? Limits::max() : static_cast<Integer>(value);
}

}  // namespace lanecheck::device

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
// Macros, because glibc declares functions of these names.
#define rsqrtf lanecheck::approximate_rsqrt_with_subnormals
#define __expf lanecheck::device::compute_fast_exp
#define __exp10f lanecheck::device::compute_fast_exp10
#define __logf lanecheck::device::compute_fast_log
#define __log2f lanecheck::approximate_lg2_with_subnormals
#define __log10f lanecheck::device::compute_fast_log10
#define __powf lanecheck::device::compute_fast_pow
#define __sinf lanecheck::approximate_sin
#define __cosf lanecheck::approximate_cos
#define __sincosf lanecheck::device::compute_fast_sincos
#define __tanf lanecheck::device::compute_fast_tan
#define __tanhf lanecheck::approximate_tanh

inline float __fdividef(float a, float b) { return lanecheck::device::divide_fast(a, b); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline int __float2int_rn(float x) { return lanecheck::device::convert_saturating<int>(rintf(x)); }
inline int __float2int_rz(float x) { return lanecheck::device::convert_saturating<int>(truncf(x)); }
inline int __float2int_rd(float x) { return lanecheck::device::convert_saturating<int>(floorf(x)); }
inline int __float2int_ru(float x) { return lanecheck::device::convert_saturating<int>(ceilf(x)); }
inline float __int2float_rn(int x) { return static_cast<float>(x); }
inline float __uint2float_rn(unsigned x) { return static_cast<float>(x); }
// NOLINTEND(bugprone-reserved-identifier)

inline double max(float a, double b) { return max<double>(a, b); }
inline double max(double a, float b) { return max<double>(a, b); }
inline double min(float a, double b) { return min<double>(a, b); }
inline double min(double a, float b) { return min<double>(a, b); }
