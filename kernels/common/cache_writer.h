#pragma once

#include "kernels/common/paged_cache.h"
#include "kernels/common/reciprocal.h"

namespace lanecheck::kernels {

// Stores a lane's N vectors of W channels to any head of one slot. Each branch covers all N vectors, because
// a short kernel is bound by instruction fetch.
template <int W, int N>
class CacheWriter {
 public:
  // A vector's channels are `step` apart, which may exceed 1 only if cache.needs_scatter().
  __device__ __forceinline__ CacheWriter(const PagedCache& cache, const uint32_t (&first_channels)[N],
                                         uint32_t step = 1)
      : cache_(cache), scatter_stride_(static_cast<int32_t>(step) * cache.channel.stride) {
#pragma unroll
    for (int n = 0; n < N; ++n) first_channels_[n] = first_channels[n];
  }

  // Must precede the stores.
  __device__ __forceinline__ void select_slot(uint32_t slot) {
    slot_ = cache_.data + cache_.get_offset(slot, 0) * (cache_.is_quantized() ? 1 : 2);
#pragma unroll
    for (int n = 0; n < N; ++n) offsets_[n] = cache_.channel.get_offset(first_channels_[n]);
  }

  // For a 16-bit cache.
  __device__ __forceinline__ void store_values(uint32_t head, const Packed<W> (&values)[N]) const {
    store_elements<uint16_t>(head, values);
  }

  // For an FP8 cache.
  template <lc_dtype T>
  __device__ __forceinline__ void store_quantized(uint32_t head, const Packed<W> (&values)[N],
                                                  const Reciprocal& inverse_scale) const {
    Floats<W> x[N];
#pragma unroll
    for (int i = 0; i < N * W; ++i)
      x[i / W][i % W] = inverse_scale.multiply(widen<T>(values[i / W].template get<uint16_t>(i % W)));
    const lc_dtype dtype = cache_.dtype;
    Words<W> codes[N];
    if (dtype == LC_E4M3FN) {
      encode_fp8<LC_E4M3FN>(x, codes);
    } else if (dtype == LC_E5M2) {
      encode_fp8<LC_E5M2>(x, codes);
    } else if (dtype == LC_E4M3FNUZ) {
      encode_fp8<LC_E4M3FNUZ>(x, codes);
    } else {
      encode_fp8<LC_E5M2FNUZ>(x, codes);
    }
    store_elements<uint8_t>(head, codes);
  }

 private:
  template <lc_dtype Format>
  __device__ __forceinline__ static void encode_fp8(const Floats<W> (&x)[N], Words<W> (&codes)[N]) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      codes[n] = {};
#pragma unroll
      for (int i = 0; i < W; i += 2)
        codes[n].word[i / 4] |= uint32_t{device::pack_fp8x2<Format>(x[n][i], x[n][(i + 1) % W])}
                                << (i % 4 * 8);
    }
  }

  template <class Element>
  __device__ __forceinline__ void store_elements(uint32_t head,
                                                 const Words<sizeof(Element) * W> (&vectors)[N]) const {
    Element* slot = reinterpret_cast<Element*>(slot_);
    const int32_t row = static_cast<int32_t>(head) * cache_.head_stride;
    if (cache_.width >= W) {
#pragma unroll
      for (int n = 0; n < N; ++n) vectors[n].store(slot + (row + offsets_[n]));
    } else if (cache_.channel.tile.get_value() % W == 0) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        Element* first = slot + (row + offsets_[n]);
#pragma unroll
        for (int i = 0; i < W; ++i)
          device::store_retained(first + i * scatter_stride_, vectors[n].template get<Element>(i));
      }
    } else {
      // Unrolled, this would keep every element's offset in a register throughout the caller's loop.
#pragma unroll
      for (int n = 0; n < N; ++n) {
        Words<sizeof(Element) * W> remaining = vectors[n];
#pragma unroll 1
        for (uint32_t i = 0; i < W; ++i)
          slot[row + cache_.channel.get_offset(first_channels_[n] + i)] = remaining.template pop<Element>();
      }
    }
  }

  const PagedCache& cache_;
  unsigned char* slot_ = nullptr;
  int32_t scatter_stride_;
  uint32_t first_channels_[N];
  int32_t offsets_[N]{};  // of each vector's first channel in a row
};

}  // namespace lanecheck::kernels
