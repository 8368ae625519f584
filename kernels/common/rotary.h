#pragma once

#include "kernels/common/channels.h"

namespace lanecheck::kernels {

template <int N>
struct Angles {
  Floats<N> cos;
  Floats<N> sin;
};

// Cosines and sines, a row per position, in the activation type or f32.
struct AngleTables {
  const void* cos = nullptr;
  const void* sin = nullptr;
  int32_t cos_stride = 0;
  int32_t sin_stride = 0;
  bool f32 = false;

  // N angles from each of the columns. All are loaded on one side of the branch, so that their latencies
  // overlap.
  template <lc_dtype T, int N, int Count>
  __device__ __forceinline__ void load(int32_t position, const uint32_t (&columns)[Count],
                                       Angles<N> (&angles)[Count]) const {
    const int64_t cos_row = int64_t{position} * cos_stride;
    const int64_t sin_row = int64_t{position} * sin_stride;
    if (f32) {
#pragma unroll
      for (int i = 0; i < Count; ++i)
        angles[i] = {load_f32<N>(cos, cos_row + columns[i]), load_f32<N>(sin, sin_row + columns[i])};
    } else {
#pragma unroll
      for (int i = 0; i < Count; ++i)
        angles[i] = {load_16_bit_values<T, N>(cos, cos_row + columns[i]),
                     load_16_bit_values<T, N>(sin, sin_row + columns[i])};
    }
  }

 private:
  template <lc_dtype T, int N>
  __device__ __forceinline__ static Floats<N> load_16_bit_values(const void* table, int64_t index) {
    return widen<T, N>(Packed<N>::load(static_cast<const uint16_t*>(table) + index));
  }

  template <int N>
  __device__ __forceinline__ static Floats<N> load_f32(const void* table, int64_t index) {
    constexpr int kFloatsPerLoad = N < 4 ? N : 4;
    Floats<N> values;
#pragma unroll
    for (int i = 0; i < N; i += kFloatsPerLoad) {
      const auto bits = Words<4 * kFloatsPerLoad>::load(static_cast<const float*>(table) + index + i);
#pragma unroll
      for (int j = 0; j < kFloatsPerLoad; ++j) values[i + j] = __uint_as_float(bits.word[j]);
    }
    return values;
  }
};

// The first channels of a lane's two vectors, of `width` channels each, in a head of `lane_count` lanes. They
// are half the rotated width apart, so the lane has both channels of each of its NeoX pairs. The channels
// past the rotated ones are split into halves too, which keeps every access coalesced.
struct LaneChannels {
  bool is_rotated;
  uint32_t first[2];

  __device__ __forceinline__ LaneChannels(uint32_t lane, uint32_t lane_count, uint32_t width,
                                          uint32_t pair_count)
      : is_rotated(lane * width < pair_count),
        first{lane * width + (is_rotated ? 0 : pair_count),
              lane * width + (is_rotated ? pair_count : lane_count * width)} {}
};

// value·cos + partner·sin. The caller negates the partner of a pair's first channel.
__device__ __forceinline__ float rotate_fused(float value, float partner, float cos, float sin) {
  return fmaf(value, cos, partner * sin);
}

template <lc_dtype T>
__device__ __forceinline__ float rotate_with_rounded_products(float value, float partner, float cos,
                                                              float sin) {
  return round_to<T>(value * cos) + round_to<T>(partner * sin);
}

}  // namespace lanecheck::kernels
