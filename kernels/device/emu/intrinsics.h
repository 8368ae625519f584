// CUDA's intrinsics that involve one lane only.
#pragma once

// <math.h> rather than <cmath>, so that sqrt(float) is the float overload, as in CUDA.
#include <math.h>

#include <bit>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "reference/emulator/source/kernel_api.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }

inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline int __mulhi(int a, int b) { return int64_t{a} * b >> 32; }
inline int __clz(int x) { return std::countl_zero(static_cast<unsigned>(x)); }
inline int __clzll(long long x) { return std::countl_zero(static_cast<uint64_t>(x)); }
inline int __popc(unsigned x) { return std::popcount(x); }
inline int __popcll(unsigned long long x) { return std::popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

template <class T>
T __ldg(const T* address) {
  return *address;
}
// Cache hints do not affect values.
#define __ldca __ldg
#define __ldcg __ldg
#define __ldcs __ldg

template <class T>
void __stcg(T* address, std::type_identity_t<T> value) {
  *address = value;
}
#define __stcs __stcg
#define __stwt __stcg

inline void __threadfence() { lanecheck::emulator::execute_fence(lanecheck::emulator::FenceScope::device); }
inline void __threadfence_block() {
  lanecheck::emulator::execute_fence(lanecheck::emulator::FenceScope::block);
}
// NOLINTEND(bugprone-reserved-identifier)

// A GPU ignores a NaN operand and puts -0 below +0; libm may return either zero.
template <std::floating_point T>
T max(T a, T b) {
  if (a == b) return std::signbit(a) ? b : a;
  return a > b || std::isnan(b) ? a : b;
}
template <std::floating_point T>
T min(T a, T b) {
  if (a == b) return std::signbit(a) ? a : b;
  return a < b || std::isnan(b) ? a : b;
}
// Renamed, since libm has declared both. Kernels also write them as ::fmaxf and std::fmaxf.
inline float lanecheck_fmaxf(float a, float b) { return max(a, b); }
inline float lanecheck_fminf(float a, float b) { return min(a, b); }
// NOLINTBEGIN(bugprone-std-namespace-modification): the macros rename std's too.
namespace std {
using ::lanecheck_fmaxf;
using ::lanecheck_fminf;
}  // namespace std
// NOLINTEND(bugprone-std-namespace-modification)
#define fmaxf lanecheck_fmaxf
#define fminf lanecheck_fminf

template <std::integral A, std::integral B, class Result = decltype(A{} + B{})>
constexpr Result max(A a, B b) {
  return static_cast<Result>(a) > static_cast<Result>(b) ? a : b;
}
template <std::integral A, std::integral B, class Result = decltype(A{} + B{})>
constexpr Result min(A a, B b) {
  return static_cast<Result>(a) < static_cast<Result>(b) ? a : b;
}
