// The asynchronous matrix unit of sm90a. A warpgroup is four warps, each of which holds 16 of a product's 64
// rows in the fragments of mma.m16n8k16.
#pragma once

#include "kernels/device/cuda/tensor_copy.h"

namespace lanecheck::device {

constexpr int kWarpgroupSize = 128;

// A matrix in shared memory, as tensor copies write it: panels of swizzled rows of kSwizzleBytes.
class SharedMatrix {
 public:
  // `panel_bytes` is the distance between panels, which only a transposed operand spans.
  __device__ __forceinline__ SharedMatrix(const void* shared, int panel_bytes)
      : low_word_((get_shared_address(shared) & 0x3ffff) >> 4 | panel_bytes >> 4 << 16) {}

  __device__ __forceinline__ uint64_t get_descriptor(int byte_offset) const {
    constexpr uint64_t kLayout = uint64_t{8 * kSwizzleBytes >> 4} << 32 | uint64_t{1} << 62;
    return kLayout | (low_word_ + (byte_offset >> 4));
  }

 private:
  uint32_t low_word_;
};

template <lc_dtype Type>
struct WgmmaFactors {
  static constexpr char kTypes[] = "f16.f16";
};
template <>
struct WgmmaFactors<LC_BF16> {
  static constexpr char kTypes[] = "bf16.bf16";
};

// An asm statement must list each register. The accumulators are its first operands.
#define LANECHECK_FRAGMENT(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define LANECHECK_8_FRAGMENTS(i)                                                                          \
  LANECHECK_FRAGMENT(i), LANECHECK_FRAGMENT(i + 1), LANECHECK_FRAGMENT(i + 2), LANECHECK_FRAGMENT(i + 3), \
      LANECHECK_FRAGMENT(i + 4), LANECHECK_FRAGMENT(i + 5), LANECHECK_FRAGMENT(i + 6),                    \
      LANECHECK_FRAGMENT(i + 7)
#define LANECHECK_32_REGISTERS                                                                             \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27," \
  "%28,%29,%30,%31"
#define LANECHECK_64_REGISTERS                                                                            \
  LANECHECK_32_REGISTERS                                                                                  \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56," \
  "%57,%58,%59,%60,%61,%62,%63"
#define LANECHECK_FACTORS "C"(WgmmaFactors<Type>::kTypes), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)

// d = a * transpose(b), plus d if `accumulates`. Both factors are descriptors of 64 rows by 16 columns.
template <lc_dtype Type>
__device__ __forceinline__ void wgmma_transposed(float (&d)[8][4], uint64_t a, uint64_t b, bool accumulates) {
  asm volatile(
      "{ .reg .pred keep; setp.ne.u32 keep, %35, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.%32 {" LANECHECK_32_REGISTERS
      "}, %33, %34, keep, 1, 1, 0, 0; }"
      : LANECHECK_8_FRAGMENTS(0)
      : "C"(WgmmaFactors<Type>::kTypes), "l"(a), "l"(b), "r"(uint32_t{accumulates}));
}

// d += a * b, where `b` is the descriptor of 16 rows by Columns, and `d` has Columns / 8 fragments.
template <lc_dtype Type, int Columns>
__device__ __forceinline__ void wgmma(float (*d)[4], const uint32_t (&a)[4], uint64_t b) {
  static_assert(Columns == 72 || Columns == 128 || Columns == 136);
  if constexpr (Columns == 72) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n72k16.f32.%36 {" LANECHECK_32_REGISTERS
                 ",%32,%33,%34,%35}, {%37,%38,%39,%40}, %41, 1, 1, 1, 1;"
                 : LANECHECK_8_FRAGMENTS(0), LANECHECK_FRAGMENT(8)
                 : LANECHECK_FACTORS);
  } else if constexpr (Columns == 128) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.%64 {" LANECHECK_64_REGISTERS
                 "}, {%65,%66,%67,%68}, %69, 1, 1, 1, 1;"
                 : LANECHECK_8_FRAGMENTS(0), LANECHECK_8_FRAGMENTS(8)
                 : LANECHECK_FACTORS);
  } else {
    asm volatile("wgmma.mma_async.sync.aligned.m64n136k16.f32.%68 {" LANECHECK_64_REGISTERS
                 ",%64,%65,%66,%67}, {%69,%70,%71,%72}, %73, 1, 1, 1, 1;"
                 : LANECHECK_8_FRAGMENTS(0), LANECHECK_8_FRAGMENTS(8), LANECHECK_FRAGMENT(16)
                 : LANECHECK_FACTORS);
  }
}

// The compiler does not know that wgmma is asynchronous. This keeps it from moving an access to `d` across
// the adjacent begin_wgmma_group() or wait_for_wgmma_groups().
template <int Count>
__device__ __forceinline__ void fence_fragments(float (&d)[Count][4]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : LANECHECK_FRAGMENT(i) : : "memory");
}

#undef LANECHECK_FACTORS
#undef LANECHECK_64_REGISTERS
#undef LANECHECK_32_REGISTERS
#undef LANECHECK_8_FRAGMENTS
#undef LANECHECK_FRAGMENT

__device__ __forceinline__ void begin_wgmma_group() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_wgmma_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PendingGroupCount>
__device__ __forceinline__ void wait_for_wgmma_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PendingGroupCount) : "memory");
}

// A whole warpgroup returns registers to its block's pool, or waits to take them from it.
template <int RegisterCount>
__device__ __forceinline__ void decrease_register_limit() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(RegisterCount));
}

template <int RegisterCount>
__device__ __forceinline__ void increase_register_limit() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(RegisterCount));
}

}  // namespace lanecheck::device
