// Per-lane rotation and stores, shared by both lane layouts.
#pragma once

#include "kernels/common/cache_writer.h"
#include "kernels/rope_cache/params.h"

namespace lanecheck::kernels::rope {

// An angle for each of the W channels from each of `first`.
template <lc_dtype T, int W, bool Interleaved, int N>
__device__ __forceinline__ void load_angles(const Params& p, int32_t position, const uint32_t (&first)[N],
                                            Angles<W> (&angles)[N]) {
  uint32_t columns[N];
  if (!Interleaved || p.table_per_channel) {
#pragma unroll
    for (int n = 0; n < N; ++n)
      columns[n] = Interleaved || first[n] < p.pair_count ? first[n] : first[n] - p.pair_count;
    p.tables.load<T>(position, columns, angles);
  } else {
#pragma unroll
    for (int n = 0; n < N; ++n) columns[n] = first[n] / 2;
    Angles<(W + 1) / 2> pair_angles[N];
    p.tables.load<T>(position, columns, pair_angles);
#pragma unroll
    for (int i = 0; i < N * W; ++i) {
      angles[i / W].cos[i % W] = pair_angles[i / W].cos[i % W / 2];
      angles[i / W].sin[i % W] = pair_angles[i / W].sin[i % W / 2];
    }
  }
}

// `partners` is ignored if the pairs are interleaved inside `channels`.
template <lc_dtype T, int W, bool Interleaved>
__device__ __forceinline__ Packed<W> rotate(bool each_op, const Packed<W>& channels,
                                            const Packed<W>& partners, bool is_first_of_pair,
                                            const Angles<W>& angles) {
  const Floats<W> x = widen<T, W>(channels);
  Floats<W> y = widen<T, W>(partners);
#pragma unroll
  for (int i = 0; i < W; ++i) {
    if constexpr (Interleaved && W > 1) {
      y[i] = i % 2 == 0 ? -x[i + 1] : x[i - 1];
    } else {
      y[i] = is_first_of_pair ? -y[i] : y[i];
    }
  }
  if (each_op) {
#pragma unroll
    for (int i = 0; i < W; ++i)
      y[i] = rotate_with_rounded_products<T>(x[i], y[i], angles.cos[i], angles.sin[i]);
  } else {
#pragma unroll
    for (int i = 0; i < W; ++i) y[i] = rotate_fused(x[i], y[i], angles.cos[i], angles.sin[i]);
  }
  return narrow<T, W>(y);
}

// Where a lane's N vectors of one token go: the output and the cache of `part`.
template <lc_dtype T, int W, int N>
class Destination {
 public:
  // Reads no memory, so it may run before the previous launch ends.
  __device__ __forceinline__ Destination(const Part& part, uint32_t token, uint32_t head,
                                         const uint32_t (&first_channels)[N])
      : part_(part), head_(head), has_output_(part.out.data != nullptr), writer_(part.cache, first_channels) {
    if (!has_output_) return;
#pragma unroll
    for (int n = 0; n < N; ++n) out_[n] = part.out.get_row(token, head) + first_channels[n];
  }

  __device__ __forceinline__ void select_slot(int32_t slot) {
    if (part_.cache.data == nullptr) return;
    is_cached_ = slot >= 0;
    writer_.select_slot(is_cached_ ? slot : 0);
    if (part_.scale != nullptr) inverse_scale_ = Reciprocal(*part_.scale);
  }

  __device__ __forceinline__ void store(const Packed<W> (&values)[N]) const {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if (has_output_) values[n].store(out_[n]);
    }
    if (!is_cached_) return;
    if (part_.cache.is_quantized()) {
      writer_.template store_quantized<T>(head_, values, inverse_scale_);
    } else {
      writer_.store_values(head_, values);
    }
  }

  __device__ __forceinline__ void advance_heads(uint32_t count) {
    head_ += count;
#pragma unroll
    for (uint16_t*& out : out_) out += count * part_.out.head_stride;
  }

 private:
  const Part& part_;
  uint32_t head_;
  bool has_output_;
  bool is_cached_ = false;
  CacheWriter<W, N> writer_;
  Reciprocal inverse_scale_;
  uint16_t* out_[N]{};
};

// Calls body(T, W, Interleaved) with those as compile-time constants.
template <class Body>
void dispatch_variant(lc_dtype dtype, int width, bool interleaved, Body body) {
  dispatch_constant<LC_BF16, LC_F16>(dtype, [&](auto type) {
    dispatch_constant<8, 4, 2, 1>(width, [&](auto w) {
      dispatch_constant<false, true>(interleaved, [&](auto pairing) { body(type, w, pairing); });
    });
  });
}

}  // namespace lanecheck::kernels::rope
