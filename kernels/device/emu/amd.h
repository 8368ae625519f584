// HIP's collectives without a mask, which apply to the active lanes, and AMD's builtins.
#pragma once

#include "kernels/device/emu/votes.h"
#include "reference/emulator/source/amd_api.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are AMD's names.
template <class T>
T __shfl(T value, int source_lane, int width = warpSize, LANECHECK_CALL_SITE) {
  return __shfl_sync(__activemask(site), value, source_lane, width, site);
}
template <class T>
T __shfl_xor(T value, int distance, int width = warpSize, LANECHECK_CALL_SITE) {
  return __shfl_xor_sync(__activemask(site), value, distance, width, site);
}
template <class T>
T __shfl_up(T value, unsigned distance, int width = warpSize, LANECHECK_CALL_SITE) {
  return __shfl_up_sync(__activemask(site), value, distance, width, site);
}
template <class T>
T __shfl_down(T value, unsigned distance, int width = warpSize, LANECHECK_CALL_SITE) {
  return __shfl_down_sync(__activemask(site), value, distance, width, site);
}

inline uint64_t __ballot(int predicate, LANECHECK_CALL_SITE) {
  return __ballot_sync(__activemask(site), predicate, site);
}
inline int __any(int predicate, LANECHECK_CALL_SITE) {
  return __any_sync(__activemask(site), predicate, site);
}
inline int __all(int predicate, LANECHECK_CALL_SITE) {
  return __all_sync(__activemask(site), predicate, site);
}

inline unsigned __lane_id() {
  return ((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) % warpSize;
}

// The address is in bytes, and wraps at the wave size.
inline int __builtin_amdgcn_ds_bpermute(int address, int value, LANECHECK_CALL_SITE) {
  return __shfl(value, address >> 2, warpSize, site);
}
inline int __builtin_amdgcn_readlane(int value, int lane, LANECHECK_CALL_SITE) {
  return __shfl(value, lane, warpSize, site);
}
inline int __builtin_amdgcn_readfirstlane(int value, LANECHECK_CALL_SITE) {
  const uint64_t active_lanes = __activemask(site);
  return __shfl_sync(active_lanes, value, std::countr_zero(active_lanes), warpSize, site);
}
inline void __builtin_amdgcn_wave_barrier(LANECHECK_CALL_SITE) { __syncwarp(__activemask(site), site); }
inline unsigned __builtin_amdgcn_wavefrontsize() { return warpSize; }

// If an operand is NaN, the instruction returns the minimum of the others.
inline float __builtin_amdgcn_fmed3f(float a, float b, float c) {
  if (std::isnan(a) || std::isnan(b) || std::isnan(c)) return fminf(fminf(a, b), c);
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

namespace lanecheck::device {

using FloatPair [[gnu::vector_size(8)]] = float;

inline int pack_amd_fp8(emulator::AmdFp8 format, float low, float high, int old_value, bool upper_half,
                        emulator::CallSite site) {
  const uint32_t pair =
      emulator::narrow_amd_fp8(format, low, site) | emulator::narrow_amd_fp8(format, high, site) << 8;
  return upper_half ? (old_value & 0xffff) | pair << 16 : (old_value & 0xffff0000) | pair;
}

inline FloatPair unpack_amd_fp8(emulator::AmdFp8 format, int codes, bool upper_half,
                                emulator::CallSite site) {
  if (upper_half) codes >>= 16;
  return FloatPair{emulator::widen_amd_fp8(format, codes, site),
                   emulator::widen_amd_fp8(format, codes >> 8, site)};
}

}  // namespace lanecheck::device

#define LANECHECK_AMD_FP8_BUILTINS(name)                                                                   \
  inline int __builtin_amdgcn_cvt_pk_##name##_f32(float low, float high, int old_value, bool upper_half,   \
                                                  LANECHECK_CALL_SITE) {                                   \
    return lanecheck::device::pack_amd_fp8(lanecheck::emulator::AmdFp8::name, low, high, old_value,        \
                                           upper_half, site);                                              \
  }                                                                                                        \
  inline auto __builtin_amdgcn_cvt_pk_f32_##name(int codes, bool upper_half, LANECHECK_CALL_SITE) {        \
    return lanecheck::device::unpack_amd_fp8(lanecheck::emulator::AmdFp8::name, codes, upper_half, site);  \
  }                                                                                                        \
  inline float __builtin_amdgcn_cvt_f32_##name(int codes, int byte, LANECHECK_CALL_SITE) {                 \
    return lanecheck::emulator::widen_amd_fp8(lanecheck::emulator::AmdFp8::name, codes >> 8 * byte, site); \
  }

LANECHECK_AMD_FP8_BUILTINS(fp8)
LANECHECK_AMD_FP8_BUILTINS(bf8)
// NOLINTEND(bugprone-reserved-identifier)
