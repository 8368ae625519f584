// What a plugin's host code calls. The plugin may use another C++ runtime than the emulator, so only
// header-only types cross this interface.
#pragma once

#include <functional>

#include "reference/emulator/source/kernel_api.h"

namespace lanecheck::emulator {

class EmulatedDevice;

// Unused on both sides of dynamic shared memory, so that an overrun is attributed to it.
constexpr size_t kDynamicSharedMarginBytes = 1 << 16;

struct alignas(128) DynamicSharedBuffer {
  unsigned char leading_margin[kDynamicSharedMarginBytes];
  unsigned char data[512 << 10];  // More than any target has.
  unsigned char trailing_margin[kDynamicSharedMarginBytes];
};

struct SourceLaunch {
  LaunchConfig config{};
  CallSite site = CallSite::current();
  std::function<void()> body = nullptr;  // Every lane runs it. It owns the kernel's arguments.
  // For a traced kernel: returns the calling thread's address of one __shared__ variable of its library.
  const void* (*get_shared_anchor)() = nullptr;
  // Set if the plugin has bound a reference to this buffer. Its blocks then run on one thread.
  DynamicSharedBuffer* fixed_dynamic_shared = nullptr;
};

// Selects the device that the functions below use, as cudaSetDevice does.
void set_current_device(EmulatedDevice* device);
EmulatedDevice& get_current_device();

bool is_within_limits(const LaunchConfig& config);
void submit_launch(SourceLaunch launch);
// Precedes a launch. A null `stream` is the default stream.
void check_stream(const void* stream, CallSite site);

}  // namespace lanecheck::emulator
