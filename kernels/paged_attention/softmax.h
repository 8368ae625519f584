// The softmax that all three kernels share. Logits are in units of log 2 and their running maximum is rounded
// down to an integer, so every rescaling is by a power of two, and exact.
#pragma once

#include <cfloat>

#include "kernels/paged_attention/params.h"

namespace lanecheck::kernels::attention {

constexpr float kLog2E = 1.44269504F;
// The two differ so that a masked logit minus the maximum of an empty row is not NaN.
constexpr float kMasked = -INFINITY;
constexpr float kNoMaximum = -FLT_MAX;

// For an integer exponent up to 127. Gives 0 below the normal range, and for NaN.
__device__ __forceinline__ float compute_power_of_two(float exponent) {
  // The sum has the biased exponent in its low bits, which is faster than a conversion.
  return __uint_as_float(__float_as_uint(fmaxf(exponent, -127.0F) + (0x1p23F + 127)) << 23);
}

// Correctly rounded operations only, so the same bits on every target.
struct PortableFunctions {
  __device__ __forceinline__ static float exp2(float x) {
    const float integer_part = rintf(x);
    const float r = x - integer_part;
    float y = fmaf(1.52527338e-5F, r, 1.54035304e-4F);  // Taylor's series: (log 2)^k / k!
    y = fmaf(y, r, 1.33335581e-3F);
    y = fmaf(y, r, 9.61812911e-3F);
    y = fmaf(y, r, 5.55041087e-2F);
    y = fmaf(y, r, 2.40226507e-1F);
    y = fmaf(y, r, 6.93147181e-1F);
    return x < -126.0F ? 0.0F : fmaf(y, r, 1.0F) * compute_power_of_two(integer_part);
  }
  __device__ __forceinline__ static float compute_reciprocal(float x) { return 1.0F / x; }
};

template <class Functions>
__device__ __forceinline__ float compute_tanh(float x) {
  const float e = Functions::exp2(fabsf(x) * (-2 * kLog2E));
  const float tail = copysignf((1.0F - e) * Functions::compute_reciprocal(1.0F + e), x);
  // Near zero, 1 - e would cancel.
  const float square = x * x;
  float series = fmaf(62.0F / 2835, square, -17.0F / 315);
  series = fmaf(series, square, 2.0F / 15);
  series = fmaf(series, square, -1.0F / 3);
  return fabsf(x) < 0.25F ? fmaf(series * square, x, x) : tail;
}

// Turns dot products into logits.
template <class Functions>
class Logits {
 public:
  __device__ __forceinline__ Logits(const Params& p, float key_scale)
      : factor_(p.softcap > 0 ? p.scale * key_scale / p.softcap : p.scale * key_scale * kLog2E),
        cap_(p.softcap * kLog2E) {}

  template <int N>
  __device__ __forceinline__ void convert_dots(float (&x)[N]) const {
#pragma unroll
    for (float& element : x) element *= factor_;
    if (cap_ > 0) {
#pragma unroll
      for (float& element : x) element = compute_tanh<Functions>(element) * cap_;
    }
  }

 private:
  float factor_;
  float cap_;
};

// One query head's sums over some positions, for N channels, in units of 2^maximum.
template <int N>
struct Partial {
  float maximum = kNoMaximum;
  float weight = 0;
  float sum[N] = {};

  // `new_maximum` is an integer, and at least `maximum`.
  __device__ __forceinline__ void raise_maximum(float new_maximum) {
    const float factor = compute_power_of_two(maximum - new_maximum);
    maximum = new_maximum;
    weight *= factor;
#pragma unroll
    for (float& element : sum) element *= factor;
  }

  __device__ __forceinline__ void add(Partial other) {
    raise_maximum(fmaxf(maximum, other.maximum));
    other.raise_maximum(maximum);
    weight += other.weight;
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] += other.sum[i];
  }
};

// In the workspace, a head's partial is its D sums, then the maximum and the weight, padded to a sector of
// L2.
constexpr int kSectorFloats = 8;
__host__ __device__ constexpr int count_partial_floats(int head_dim) { return head_dim + kSectorFloats; }

__device__ __forceinline__ Partial<4> load_partial(const float* stored, int head_dim, int channel) {
  const float2 totals = *reinterpret_cast<const float2*>(stored + head_dim);
  const float4 sums = *reinterpret_cast<const float4*>(stored + channel);
  return {totals.x, totals.y, {sums.x, sums.y, sums.z, sums.w}};
}

// The reciprocal of a complete row's softmax denominator, including the sink.
template <lc_dtype T>
__device__ __forceinline__ float compute_normalizer(const Params& p, int head, float maximum, float weight) {
  float rescale = 1.0F;
  if (p.sinks != nullptr) {
    const float sink = kLog2E * (p.f32_sinks ? static_cast<const float*>(p.sinks)[head]
                                             : widen<T>(static_cast<const uint16_t*>(p.sinks)[head]));
    const float new_maximum = fmaxf(maximum, floorf(sink));
    rescale = compute_power_of_two(maximum - new_maximum);
    weight = weight * rescale + PortableFunctions::exp2(sink - new_maximum);
  }
  return weight == 0 ? 0.0F : rescale / weight;
}

// Four channels of the output. Its constructor needs no sum, so it may run while they are still computed.
template <lc_dtype T>
class OutputChannels {
 public:
  __device__ __forceinline__ OutputChannels(const Params& p, int token, int head, int kv_head, int channel)
      : data_(p.output.get_row(token, head) + channel), head_(head) {
#pragma unroll
    for (int i = 0; i < 4; ++i) scales_[i] = p.value_scales.get(kv_head, channel + i);
  }

  __device__ __forceinline__ void store(const Params& p, const Partial<4>& row) const {
    const float factor = compute_normalizer<T>(p, head_, row.maximum, row.weight);
    Floats<4> values;
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = row.sum[i] * factor * scales_[i];
    narrow<T, 4>(values).store(data_);
  }

 private:
  uint16_t* data_;
  int head_;
  Floats<4> scales_;
};

}  // namespace lanecheck::kernels::attention
