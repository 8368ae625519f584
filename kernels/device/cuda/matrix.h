// The matrix unit and the loads that feed it, from SM80 on. Fragments are laid out as in the PTX manual.
#pragma once

#include "kernels/device/cuda_compat.h"
#include "kernels/plugin.h"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define LANECHECK_HAS_MMA 1
#define LANECHECK_SM80_ASM(...) asm volatile(__VA_ARGS__)
#else
// A kernel that the dispatcher never selects on older GPUs must still compile for them.
#define LANECHECK_HAS_MMA 0
#define LANECHECK_SM80_ASM(...) __trap()
#endif

namespace lanecheck::device {

__device__ __forceinline__ uint32_t get_shared_address(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

__device__ __forceinline__ uint32_t ballot(bool predicate) { return __ballot_sync(0xffffffff, predicate); }

template <lc_dtype Type>
__device__ __forceinline__ void mma_m16n8k16(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  static_assert(Type == LC_F16 || Type == LC_BF16);
  if constexpr (Type == LC_F16) {
    LANECHECK_SM80_ASM(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};" : "+f"(d[0]),
        "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]),
        "r"(b[1]));
  } else {
    LANECHECK_SM80_ASM(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};" : "+f"(d[0]),
        "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]),
        "r"(b[1]));
  }
}

__device__ __forceinline__ void ldmatrix_x4(uint32_t (&r)[4], const void* shared_row) {
  LANECHECK_SM80_ASM("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(r[0]), "=r"(r[1]),
                     "=r"(r[2]), "=r"(r[3]) : "r"(get_shared_address(shared_row)) : "memory");
}

__device__ __forceinline__ void ldmatrix_x4_trans(uint32_t (&r)[4], const void* shared_row) {
  LANECHECK_SM80_ASM("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(r[0]),
                     "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(get_shared_address(shared_row)) : "memory");
}

__device__ __forceinline__ void ldmatrix_x2(uint32_t (&r)[2], const void* shared_row) {
  LANECHECK_SM80_ASM("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];" : "=r"(r[0]),
                     "=r"(r[1]) : "r"(get_shared_address(shared_row)) : "memory");
}

__device__ __forceinline__ void ldmatrix_x2_trans(uint32_t (&r)[2], const void* shared_row) {
  LANECHECK_SM80_ASM("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];" : "=r"(r[0]),
                     "=r"(r[1]) : "r"(get_shared_address(shared_row)) : "memory");
}

// A predicate costs fewer instructions than a source size of zero.
__device__ __forceinline__ void copy_async_16(void* shared, const void* global, bool valid) {
  LANECHECK_SM80_ASM(
      "{ .reg .pred ignore; setp.eq.u32 ignore, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, ignore; "
      "}" : : "r"(get_shared_address(shared)),
      "l"(__cvta_generic_to_global(global)), "r"(uint32_t{valid}) : "memory");
}

// The same address, in a form that ptxas cannot split into a lane's part and a warp's.
__device__ __forceinline__ unsigned char* held_by_lane(unsigned char* shared) {
  uint32_t address = get_shared_address(shared);
  asm("{ .reg .b32 lane; mov.u32 lane, %%laneid; or.b32 lane, lane, 0xffffff00; min.u32 %0, %0, lane; }"
      : "+r"(address));
  return static_cast<unsigned char*>(__cvta_shared_to_generic(address));
}

// For data that is read once, so that it is the first to leave the L2 cache. L2 fetches the whole line, for
// the block that reads the rest of it. `valid` is any nonzero value. `shared` must derive from
// held_by_lane(): ptxas 13.0 emits an illegal instruction if part of it is warp-uniform.
__device__ __forceinline__ void copy_async_16_once(void* shared, const void* global, uint32_t valid) {
  LANECHECK_SM80_ASM(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
      ".reg .pred ignore; setp.eq.u32 ignore, %2, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, ignore, policy; }" : : "r"(
          get_shared_address(shared)),
      "l"(__cvta_generic_to_global(global)), "r"(valid) : "memory");
}

__device__ __forceinline__ void copy_async_commit() {
  LANECHECK_SM80_ASM("cp.async.commit_group;" : : : "memory");
}

template <int PendingGroupCount>
__device__ __forceinline__ void copy_async_wait() {
  LANECHECK_SM80_ASM("cp.async.wait_group %0;" : : "n"(PendingGroupCount) : "memory");
}

}  // namespace lanecheck::device
