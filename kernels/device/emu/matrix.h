// Matrix instructions, asynchronous copies and mbarriers. One build serves every target, so using them on a
// target that does not support them is a finding and not a compile error.
#pragma once

#include "kernels/device/emu/language.h"
#include "kernels/plugin.h"
#include "reference/emulator/source/kernel_api.h"

#define LANECHECK_HAS_MMA 1

namespace lanecheck::device {

template <lc_dtype Type>
void mma_m16n8k16(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], LANECHECK_CALL_SITE) {
  static_assert(Type == LC_F16 || Type == LC_BF16);
  emulator::multiply_m16n8k16(static_cast<DType>(Type), d, a, b, site);
}

inline uint32_t ballot(bool predicate, LANECHECK_CALL_SITE) {
  return emulator::compute_ballot(emulator::kAllLanes, predicate, site);
}

class Mbarrier {
 public:
  void initialize(int arrival_count, LANECHECK_CALL_SITE) {
    emulator::initialize_mbarrier(&state_, arrival_count, site);
  }
  void arrive(LANECHECK_CALL_SITE) { emulator::arrive_at_mbarrier(&state_, site); }
  void wait_for_phase(uint32_t parity, LANECHECK_CALL_SITE) {
    emulator::wait_for_mbarrier(&state_, parity, site);
  }

 private:
  uint64_t state_;
};

inline void ldmatrix_x4(uint32_t (&r)[4], const void* shared_row, LANECHECK_CALL_SITE) {
  emulator::load_matrices(r, shared_row, /*is_transposed=*/false, site);
}

inline void ldmatrix_x4_trans(uint32_t (&r)[4], const void* shared_row, LANECHECK_CALL_SITE) {
  emulator::load_matrices(r, shared_row, /*is_transposed=*/true, site);
}

inline void ldmatrix_x2(uint32_t (&r)[2], const void* shared_row, LANECHECK_CALL_SITE) {
  emulator::load_matrices(r, shared_row, /*is_transposed=*/false, site);
}

inline void ldmatrix_x2_trans(uint32_t (&r)[2], const void* shared_row, LANECHECK_CALL_SITE) {
  emulator::load_matrices(r, shared_row, /*is_transposed=*/true, site);
}

inline void copy_async_16(void* shared, const void* global, bool valid, LANECHECK_CALL_SITE) {
  emulator::start_async_copy(shared, global, valid, site);
}

inline void copy_async_commit() { emulator::commit_async_copies(); }

inline unsigned char* held_by_lane(unsigned char* shared) { return shared; }

inline void copy_async_16_once(void* shared, const void* global, uint32_t valid, LANECHECK_CALL_SITE) {
  copy_async_16(shared, global, valid != 0, site);
}

template <int PendingGroupCount>
void copy_async_wait() {
  emulator::wait_for_async_copies(PendingGroupCount);
}

}  // namespace lanecheck::device
