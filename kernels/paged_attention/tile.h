// Rows of a cache in shared memory, and their fragments for the matrix unit. In a fragment, lane 4g + t holds
// part of row g, as in the PTX manual's "Matrix Fragments for mma.m16n8k16".
#pragma once

#include "kernels/paged_attention/launchers.h"
#include "kernels/paged_attention/softmax.h"

namespace lanecheck::kernels::attention {

constexpr int kWarpSize = 32;
constexpr int kStep = 16;  // positions or channels in one step of the matrix unit
constexpr int kPartsPerLeaf = kLeaf / kStep;

__device__ __forceinline__ int get_lane_id() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int get_quad_id() { return get_lane_id() / 4; }
__device__ __forceinline__ int get_quad_lane() { return get_lane_id() % 4; }
__device__ __forceinline__ int get_warp_id() { return threadIdx.x / kWarpSize; }

// Lane 0's value. The compiler then knows that it is uniform, and can keep wgmma's descriptors, which depend
// on the control flow, in uniform registers.
template <class T>
__device__ __forceinline__ T broadcast_in_warp(T value) {
  return device::shuffle(value, 0, kWarpSize);
}

struct HardwareFunctions {
  __device__ __forceinline__ static float exp2(float x) { return device::approximate_ex2(x); }
  __device__ __forceinline__ static float compute_reciprocal(float x) { return device::approximate_rcp(x); }
};

// The four lanes that hold one row of a fragment reduce their maximum and round it down.
__device__ __forceinline__ float reduce_floored_row_maximum(float value) {
  value = fmaxf(value, device::shuffle_xor(value, 1, kWarpSize));
  return floorf(fmaxf(value, device::shuffle_xor(value, 2, kWarpSize)));
}

template <lc_dtype T>
constexpr uint32_t kPairOfOnes = T == LC_F16 ? 0x3c003c00 : 0x3f803f80;

// Rows have room for Width channels of Bytes each. A narrower head is padded with zeros, which change no sum.
template <lc_dtype T, int Bytes, int Width>
struct Tile {
  static constexpr lc_dtype kType = T;
  static constexpr int kBytes = Bytes;
  static constexpr bool kQuantized = Bytes == 1;
  static constexpr int kWidth = Width;
  static constexpr int kStepCount = Width / kStep;
  static constexpr int kRowBytes = Width * Bytes;
  static constexpr int kVectorsPerRow = kRowBytes / 16;
  static constexpr int kLeafBytes = kLeaf * kRowBytes;

  unsigned char* data;
  bool int8 = false;  // one-byte codes are otherwise E4M3FN

  // The XOR spreads one 16-byte vector of eight rows over all banks.
  __device__ __forceinline__ unsigned char* get_vector(int row, int index) const {
    return data + row * kRowBytes + ((index & 7) ^ (kVectorsPerRow >= 8 ? row & 7 : row >> 1 & 3)) * 16 +
           (index & ~7) * 16;
  }

  // `row` is a multiple of eight, after which the XOR repeats. So few addresses need registers.
  __device__ __forceinline__ Tile offset_by_rows(int row) const { return {data + row * kRowBytes, int8}; }

  // A position's row in the cache.
  __device__ __forceinline__ static const unsigned char* get_source_row(const Params& p,
                                                                        const PagedCache& cache, int kv_head,
                                                                        int page, int position) {
    const int64_t in_page = p.paging.block_size.divide(position).remainder;
    return cache.data +
           (page * cache.block_stride + kv_head * cache.head_stride + in_page * cache.token.stride) * Bytes;
  }

  // One warp starts to copy Rows positions from `position`, all in one page, to the rows from `first_row`.
  // Masked rows are zero-filled, since 0 * NaN would not be zero.
  template <int Rows>
  __device__ __forceinline__ void fetch(const Params& p, const PagedCache& cache, int kv_head, int page,
                                        int position, const Span& visible, int first_row) const {
    static_assert(Rows == 8, "the rows must be one period of the XOR");
    constexpr int kRowsPerCopy = kWarpSize / kVectorsPerRow;
    const int index = get_lane_id() % kVectorsPerRow;
    const int row = get_lane_id() / kVectorsPerRow;
    const unsigned char* source =
        get_source_row(p, cache, kv_head, max(page, 0), position + row) + index * 16;
    const bool exists = page >= 0 && index * 16 < p.head_dim * Bytes;
    const auto copy_rows = [&](auto is_visible) {
#pragma unroll
      for (int i = 0; i < Rows;
           i += kRowsPerCopy, source += int64_t{cache.token.stride} * (kRowsPerCopy * Bytes)) {
        unsigned char* destination = offset_by_rows(first_row).get_vector(row + i, index);
        device::copy_async_16(destination, source, exists && is_visible(row + i));
      }
    };
    // A single warp issues an instruction every few cycles, so the common case must not test each row.
    if (visible.begin <= position && position + Rows <= visible.end) {
      copy_rows([](int) { return true; });
    } else {
      copy_rows([&](int i) { return visible.contains(position + i); });
    }
  }

  // 16 rows by 16 channels, as operand A. Registers 0 and 2, or 1 and 3, are operand B for eight of the rows.
  // With one-byte codes, lane t holds channels 4t to 4t + 3, which the recipes define.
  __device__ __forceinline__ void load(uint32_t (&a)[4], int first_row, int step) const {
    const Tile rows = offset_by_rows(first_row);
    if constexpr (kQuantized) {
      uint32_t codes[2];
      device::ldmatrix_x2(codes, rows.get_vector(get_lane_id() % 16, step));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        a[i] = widen_codes<0, 1>(codes[i]);
        a[i + 2] = widen_codes<2, 3>(codes[i]);
      }
    } else {
      device::ldmatrix_x4(a, rows.get_vector(get_lane_id() % 16, 2 * step + get_lane_id() / 16));
    }
  }

  // The same block transposed. Its rows are channels, in the order of get_channel().
  __device__ __forceinline__ void load_transposed(uint32_t (&a)[4], int first_row, int step) const {
    const Tile rows = offset_by_rows(first_row);
    if constexpr (kQuantized) {
      uint32_t codes[2];
      device::ldmatrix_x2_trans(codes, rows.get_vector(get_lane_id() % 16, step));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        a[2 * i] = widen_codes<0, 2>(codes[i]);
        a[2 * i + 1] = widen_codes<1, 3>(codes[i]);
      }
    } else {
      device::ldmatrix_x4_trans(
          a, rows.get_vector(get_lane_id() % 8 + get_lane_id() / 16 * 8, 2 * step + get_lane_id() / 8 % 2));
    }
  }

  // Of row 8 * half + i of a transposed block.
  __device__ __forceinline__ static int get_channel(int step, int half, int i) {
    return step * kStep + (kQuantized ? 2 * i + half : 8 * half + i);
  }

  // Calls body(tile) where the compiler knows the format, so that a loop in it does not branch on that.
  template <class Body>
  __device__ __forceinline__ void dispatch_format(Body body) const {
    if (kQuantized && int8) {
      body(Tile{data, true});
    } else {
      body(Tile{data, false});
    }
  }

 private:
  // Two of a word's four codes, as a pair of T, which holds every code exactly.
  template <int Low, int High>
  __device__ __forceinline__ uint32_t widen_codes(uint32_t codes) const {
    if (int8) {
      // A biased code becomes the low byte of a power of two, which is cheaper than a conversion.
      const uint32_t biased = codes ^ 0x80808080;
      if constexpr (T == LC_F16) {
        constexpr uint32_t kPairOf1152 = 0x64806480;
        return device::subtract_f16x2(__byte_perm(biased, 0x64, 0x4040 + Low + 0x100 * High), kPairOf1152);
      }
      const auto widen_byte = [&](int byte) {
        return __uint_as_float(__byte_perm(biased, 0x4b000000, 0x7650 + byte)) - (0x1p23F + 128);
      };
      return narrow_pair<T>(widen_byte(Low), widen_byte(High));
    }
    // Both pairs of a word share one permutation.
    const uint16_t pair = High == Low + 1 ? codes >> 8 * Low : __byte_perm(codes, 0, 0x3120) >> 16 * Low;
    if constexpr (T == LC_F16 && device::kNativeFp8<LC_E4M3FN>)
      return device::native_fp8x2_to_f16x2<LC_E4M3FN>(pair);
    const float2 values = device::unpack_fp8x2<LC_E4M3FN>(pair);
    return narrow_pair<T>(values.x, values.y);
  }
};

inline int get_tile_width(const Params& p) { return p.head_dim <= 64 ? 64 : p.head_dim <= 128 ? 128 : 256; }

// For one leaf each of K and V.
inline int get_leaf_pair_bytes(const Params& p) {
  return 2 * kLeaf * get_tile_width(p) * get_element_bytes(p.keys.dtype);
}

// Calls body(Tile<...>{}) for the call's types and head size.
template <class Body>
auto dispatch_tile(const Params& p, Body body) {
  return dispatch_constant<LC_F16, LC_BF16>(p.dtype, [&](auto type) {
    return dispatch_constant<2, 1>(get_element_bytes(p.keys.dtype), [&](auto bytes) {
      return dispatch_constant<64, 128, 256>(get_tile_width(p), [&](auto width) {
        return body(Tile<decltype(type)::value, decltype(bytes)::value, decltype(width)::value>{});
      });
    });
  });
}

// Returns the reason why a tiled kernel with `shared_bytes` does not support the call, or an empty string.
template <class Kernel>
std::string check_tile_support(const Params& p, const Resources& resources, Kernel kernel, int thread_count,
                               int shared_bytes) {
  const lc_dtype format = p.keys.dtype;
  if (format != p.dtype && format != LC_INT8 && format != LC_E4M3FN)
    return "it reads no FP8 format but e4m3fn";
  if (p.paging.block_size.get_value() % kStep != 0) return "it needs pages of a multiple of 16 tokens";
  for (const PagedCache& cache : {p.keys, p.values}) {
    const int64_t alignment_bits = cache.block_stride | cache.head_stride | cache.token.stride | p.head_dim;
    if ((alignment_bits * get_element_bytes(format) | reinterpret_cast<intptr_t>(cache.data)) % 16 != 0)
      return "it needs cache rows of aligned 16-byte vectors";
  }
  if (shared_bytes > resources.shared_bytes || !device::fits(kernel, thread_count, shared_bytes))
    return "its " + std::to_string(shared_bytes) + " bytes of shared memory do not fit";
  return {};
}

}  // namespace lanecheck::kernels::attention
