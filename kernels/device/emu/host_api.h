// The subset of CUDA's and HIP's runtime API that a plugin's launch() may call, and the targets of the
// rewriter's replacements for `<<<>>>` and `extern __shared__`. An invalid launch is a finding, so every call
// succeeds.
#pragma once

#include <cassert>
#include <cstdio>
#include <cstdlib>

#include "kernels/device/emu/fast_math.h"
#include "kernels/device/emu/launch.h"
#include "kernels/device/emu/votes.h"

namespace lanecheck::device {

struct Stream;

// A rewritten launch does not know its kernel's address, so the largest opt-in applies to all kernels.
inline size_t opted_in_shared_bytes = 0;
// Non-null if the plugin declares `extern __shared__` at namespace scope.
inline emulator::DynamicSharedBuffer* fixed_dynamic_shared = nullptr;

// The arguments between `<<<` and `>>>`.
class ExecutionConfig {
 public:
  ExecutionConfig(dim3 grid, dim3 block, size_t shared_bytes = 0, Stream* stream = nullptr,
                  LANECHECK_CALL_SITE)
      : launch_{.config = {grid, block, shared_bytes, shared_bytes <= opted_in_shared_bytes},
                .site = site,
                .fixed_dynamic_shared = fixed_dynamic_shared} {
    emulator::check_stream(stream, site);
  }

  // `forwarder` passes its arguments to the kernel, which leaves overloading and deduction to the compiler.
  template <class Forwarder>
  auto bind_kernel(Forwarder forwarder) const {
    return [launch = launch_, forwarder](auto... arguments) {
      submit_kernel(launch, forwarder, std::tuple(arguments...));
    };
  }

 private:
  emulator::SourceLaunch launch_;
};

template <class Array>
Array& bind_dynamic_shared() {
  return *reinterpret_cast<std::remove_reference_t<Array>*>(dynamic_shared());
}

// A reference at namespace scope is bound once, so it cannot refer to a buffer of the running thread.
template <class Array>
Array& bind_fixed_dynamic_shared() {
  if (fixed_dynamic_shared == nullptr) fixed_dynamic_shared = new emulator::DynamicSharedBuffer;
  return *reinterpret_cast<std::remove_reference_t<Array>*>(fixed_dynamic_shared->data);
}

// A launch, so that graphs capture it and its stores are checked.
inline void enqueue_memset(void* destination, int byte, size_t bytes, Stream* stream,
                           emulator::CallSite site) {
  ExecutionConfig(1, 1, 0, stream, site).bind_kernel([=] { memset(destination, byte, bytes); })();
}

}  // namespace lanecheck::device

#define LANECHECK_RUNTIME_API(api)                                                            \
  enum api##Error_t{api##Success};                                                            \
  enum api##FuncAttribute{api##FuncAttributeMaxDynamicSharedMemorySize};                      \
  using api##Stream_t = lanecheck::device::Stream*;                                           \
  inline api##Error_t api##GetLastError() { return api##Success; }                            \
  inline api##Error_t api##PeekAtLastError() { return api##Success; }                         \
  inline const char* api##GetErrorString(api##Error_t) { return "no error"; }                 \
  template <class Kernel>                                                                     \
  api##Error_t api##FuncSetAttribute(Kernel*, api##FuncAttribute, int bytes) {                \
    size_t& opted_in = lanecheck::device::opted_in_shared_bytes;                              \
    opted_in = max(opted_in, bytes);                                                          \
    return api##Success;                                                                      \
  }                                                                                           \
  inline api##Error_t api##MemsetAsync(void* destination, int byte, size_t bytes,             \
                                       api##Stream_t stream = nullptr, LANECHECK_CALL_SITE) { \
    lanecheck::device::enqueue_memset(destination, byte, bytes, stream, site);                \
    return api##Success;                                                                      \
  }

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
#define __constant__
// libstdc++ uses this name in attributes, so the rewriter removes it only where it is a keyword.
#define __noinline__ __noinline__
// NOLINTEND(bugprone-reserved-identifier)
