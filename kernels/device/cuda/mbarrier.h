// Barriers that a subset of a block waits on, from sm80 on. From sm90 on they can count the bytes of copies.
#pragma once

#include "kernels/device/cuda/matrix.h"

namespace lanecheck::device {

// In shared memory. A phase completes when all arrivals and all expected bytes have been counted.
class Mbarrier {
 public:
  __device__ __forceinline__ void initialize(int arrival_count) {
    LANECHECK_SM80_ASM("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(get_address()),
                       "r"(arrival_count) : "memory");
  }

  __device__ __forceinline__ void arrive() {
    LANECHECK_SM80_ASM("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(get_address()) : "memory");
  }

  __device__ __forceinline__ void arrive_and_expect(int byte_count) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(get_address()),
                 "r"(byte_count)
                 : "memory");
  }

  // The first phase has parity 0. Before it completes, a wait for parity 1 returns at once.
  __device__ __forceinline__ void wait_for_phase(uint32_t parity) {
#if __CUDA_ARCH__ >= 900
#define LANECHECK_MBARRIER_TEST "try_wait"  // may suspend the warp
#else
#define LANECHECK_MBARRIER_TEST "test_wait"
#endif
    LANECHECK_SM80_ASM(
        "{ .reg .pred done;\n"
        "retry: mbarrier." LANECHECK_MBARRIER_TEST
        ".parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra.uni retry; }" ::"r"(get_address()),
        "r"(parity) : "memory");
#undef LANECHECK_MBARRIER_TEST
  }

  __device__ __forceinline__ uint32_t get_address() const { return get_shared_address(&state_); }

 private:
  uint64_t state_;
};

}  // namespace lanecheck::device
