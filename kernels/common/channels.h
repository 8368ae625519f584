// W adjacent channels in one lane's registers. T is LC_F16 or LC_BF16 throughout.
#pragma once

#include <type_traits>

#include "kernels/device/device.h"

namespace lanecheck::kernels {

template <lc_dtype T>
__device__ __forceinline__ float widen(uint16_t bits) {
  return T == LC_F16 ? device::f16_to_float(bits) : device::bf16_to_float(bits);
}

template <lc_dtype T>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
  return T == LC_F16 ? device::pack_f16x2(low, high) : device::pack_bf16x2(low, high);
}

template <lc_dtype T>
__device__ __forceinline__ float round_to(float x) {
  return widen<T>(narrow_pair<T>(x, x));
}

// Up to 16 bytes, moved in one aligned access. Fewer than four are padded to a word.
template <int Bytes>
struct Words {
  static constexpr int kCount = (Bytes + 3) / 4;
  uint32_t word[kCount];

  __device__ __forceinline__ static Words load(const void* source) {
    if constexpr (Bytes == 16) {
      const uint4 v = *static_cast<const uint4*>(source);
      return {{v.x, v.y, v.z, v.w}};
    } else if constexpr (Bytes == 8) {
      const uint2 v = *static_cast<const uint2*>(source);
      return {{v.x, v.y}};
    } else {
      return {{*static_cast<const ScalarWord*>(source)}};
    }
  }

  __device__ __forceinline__ void store(void* destination) const {
    if constexpr (Bytes == 16) {
      *static_cast<uint4*>(destination) = make_uint4(word[0], word[1], word[2], word[3]);
    } else if constexpr (Bytes == 8) {
      *static_cast<uint2*>(destination) = make_uint2(word[0], word[1]);
    } else {
      *static_cast<ScalarWord*>(destination) = static_cast<ScalarWord>(word[0]);
    }
  }

  template <class Element>
  __device__ __forceinline__ Element get(int i) const {
    constexpr int kPerWord = 4 / sizeof(Element);
    return static_cast<Element>(word[i / kPerWord] >> (i % kPerWord * 8 * sizeof(Element)));
  }

  // Removes and returns the first element.
  template <class Element>
  __device__ __forceinline__ Element pop() {
    constexpr int kBits = 8 * sizeof(Element);
    const Element first = get<Element>(0);
#pragma unroll
    for (int i = 0; i + 1 < kCount; ++i) word[i] = word[i] >> kBits | word[i + 1] << (32 - kBits);
    word[kCount - 1] >>= kBits;
    return first;
  }

 private:
  using ScalarWord =
      std::conditional_t<Bytes == 4, uint32_t, std::conditional_t<Bytes == 2, uint16_t, uint8_t>>;
};

template <int W>
using Packed = Words<2 * W>;

template <int W>
struct Floats {
  float value[W];

  __device__ __forceinline__ float& operator[](int i) { return value[i]; }
  __device__ __forceinline__ float operator[](int i) const { return value[i]; }
};

template <lc_dtype T, int W>
__device__ __forceinline__ Floats<W> widen(const Packed<W>& packed) {
  Floats<W> values;
#pragma unroll
  for (int i = 0; i < W; ++i) values[i] = widen<T>(packed.template get<uint16_t>(i));
  return values;
}

template <lc_dtype T, int W>
__device__ __forceinline__ Packed<W> narrow(const Floats<W>& values) {
  Packed<W> packed;
#pragma unroll
  for (int i = 0; i < W; i += 2) packed.word[i / 2] = narrow_pair<T>(values[i], values[(i + 1) % W]);
  return packed;
}

// Calls body(std::integral_constant<...>) with the one of Options that equals `value`, or else the last.
template <auto First, auto... Rest, class Value, class Body>
auto dispatch_constant(Value value, Body body) {
  if constexpr (sizeof...(Rest) > 0) {
    if (value != First) return dispatch_constant<Rest...>(value, body);
  }
  return body(std::integral_constant<decltype(First), First>());
}

}  // namespace lanecheck::kernels
