// Included ahead of every mutated kernel source. mutation_sites.py turns each mutated operator into a call.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/zoo/selector.h"

#ifdef __CUDACC__
#define LANECHECK_MUTATION __host__ __device__ __forceinline__ constexpr
#else
// This hides the selector from the traced emulator, and prevents inlining, which would be slow to compile.
#define LANECHECK_MUTATION [[gnu::no_sanitize("thread")]] constexpr
#endif

namespace lanecheck::zoo {

// A byte for each mutant, in the file that LANECHECK_PROBE names. Null unless this run is a probe.
inline char* const kChangeFlags = []() -> char* {
  const char* path = std::getenv("LANECHECK_PROBE");
  if (path == nullptr) return nullptr;
  const int descriptor = open(path, O_RDWR);
  void* flags = mmap(nullptr, lseek(descriptor, 0, SEEK_END), PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (flags == MAP_FAILED) std::abort();
  return static_cast<char*>(flags);
}();

#ifdef __CUDACC__
__constant__ int device_selected = -1;

inline const bool kIsSelectorCopied = [] {
  if (cudaMemcpyToSymbol(device_selected, &kSelected, sizeof kSelected) != cudaSuccess) std::abort();
  return true;
}();
#endif

// std::is_constant_evaluated is a host function, which nvcc does not call in device code.
LANECHECK_MUTATION bool is_active(int number) {
  if (__builtin_is_constant_evaluated()) return false;
#ifdef __CUDA_ARCH__
  return device_selected == number;
#else
  return is_selected(number);
#endif
}

// Only the host and the emulator are probed.
template <class T>
LANECHECK_MUTATION T select_value(int number, T original, T mutated) {
#ifndef __CUDA_ARCH__
  if (!__builtin_is_constant_evaluated() && kChangeFlags != nullptr && original != mutated)
    kChangeFlags[number] = 1;
#endif
  return is_active(number) ? mutated : original;
}

#define LANECHECK_DEFINE_MUTATION(name, original, replacement)                        \
  template <class Left, class Right>                                                  \
  LANECHECK_MUTATION auto mutate_##name(int number, Left left, Right right) {         \
    using Result = decltype(left original right);                                     \
    return select_value<Result>(number, left original right, left replacement right); \
  }

LANECHECK_DEFINE_MUTATION(sum, +, -)
LANECHECK_DEFINE_MUTATION(difference, -, +)
LANECHECK_DEFINE_MUTATION(product, *, +)
LANECHECK_DEFINE_MUTATION(quotient, /, *)
LANECHECK_DEFINE_MUTATION(remainder, %, /)
LANECHECK_DEFINE_MUTATION(left_shift, <<, >>)
LANECHECK_DEFINE_MUTATION(right_shift, >>, <<)
LANECHECK_DEFINE_MUTATION(bitwise_xor, ^, |)
LANECHECK_DEFINE_MUTATION(bitwise_and, &, |)
LANECHECK_DEFINE_MUTATION(bitwise_or, |, &)
LANECHECK_DEFINE_MUTATION(less, <, <=)
LANECHECK_DEFINE_MUTATION(less_equal, <=, <)
LANECHECK_DEFINE_MUTATION(greater, >, >=)
LANECHECK_DEFINE_MUTATION(greater_equal, >=, >)
LANECHECK_DEFINE_MUTATION(equal, ==, !=)
LANECHECK_DEFINE_MUTATION(not_equal, !=, ==)

// For && and ||, whose right operand must stay conditional: the left value at which the mutant
// short-circuits.
LANECHECK_MUTATION bool get_short_circuit_value(int number, bool is_or) { return is_or != is_active(number); }

// A probe cannot evaluate a skipped operand, so it records every result that the other operator may change.
LANECHECK_MUTATION bool probe_logical_result(int number, bool is_or, bool result) {
  if (result == is_or) select_value(number, false, true);
  return result;
}

}  // namespace lanecheck::zoo
