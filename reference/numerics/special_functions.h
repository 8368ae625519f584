#pragma once

// sm90's approximate functions, bit for bit. Every NaN result is the format's largest positive code.

#include <cstdint>

#include "reference/numerics/minifloat.h"

namespace lanecheck {

// The .approx.ftz.f32 forms: subnormal inputs and results count as zeros of their sign.
float approximate_ex2(float x);
float approximate_rcp(float x);
float approximate_rsqrt(float x);
float approximate_sqrt(float x);
float approximate_lg2(float x);
float approximate_sin(float x);
float approximate_cos(float x);

// The .approx.f32 forms. Those of sin and cos equal their .ftz forms.
float approximate_ex2_with_subnormals(float x);
float approximate_rsqrt_with_subnormals(float x);
float approximate_sqrt_with_subnormals(float x);
float approximate_lg2_with_subnormals(float x);

// tanh.approx.f32, which keeps subnormals.
float approximate_tanh(float x);

// The forms for f16 and bf16, on codes of `format`.
uint32_t approximate_ex2_code(FloatFormat format, uint32_t code);
uint32_t approximate_tanh_code(FloatFormat format, uint32_t code);

// The .approx.ftz.f64 forms, which read and write the upper 32 bits only.
double approximate_rcp_f64(double x);
double approximate_rsqrt_f64(double x);

}  // namespace lanecheck
