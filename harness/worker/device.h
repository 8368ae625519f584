#pragma once

#include <memory>

#include "harness/interpose/compiled_backend.h"
#include "harness/worker/protocol.h"
#include "kernels/plugin.h"

namespace lanecheck {

// A backend's runtime with a plugin's kernels, inside the worker. Failures throw std::runtime_error.
class Device {
 public:
  using Allocation = std::shared_ptr<std::byte>;
  // An address for each buffer of a call.
  using BufferAddresses = std::vector<std::byte*>;

  explicit Device(const OpenRequest& request);

  DeviceInfo get_info() const;
  const lc_runtime& get_runtime() const { return *runtime_; }

  Allocation allocate_memory(int64_t bytes) const;

  PlanReply plan_call(const CallSpec& call, const BufferAddresses& buffers) const;
  // Returns the kernel's name.
  std::string launch_call(const CallSpec& call, const BufferAddresses& buffers) const;

  // These two do nothing on a GPU.
  void begin_emulated_case(const RunRequest& request, const BufferAddresses& buffers) const;
  std::optional<EmulatorReport> read_emulator_report() const;
  std::optional<ShadowReply> read_shadow_reply(const RunRequest& request,
                                               const BufferAddresses& buffers) const;

 private:
  void load_backend(const OpenRequest& request);
  void load_compiled_backend(const OpenRequest& request);
  lc_status call_plugin(decltype(lc_plugin::plan) function, const CallSpec& call,
                        const BufferAddresses& buffers, lc_answer& answer) const;

  std::string backend_;
  const lc_runtime* runtime_ = nullptr;
  const interpose::CompiledBackend* compiled_backend_ = nullptr;
  const lc_plugin* plugin_ = nullptr;
  lc_device properties_{};
  void* stream_ = nullptr;
};

// The addresses of the buffers of `call` in a contiguous copy of them at `base`.
Device::BufferAddresses get_buffer_addresses(const CallSpec& call, std::byte* base);

// Throws if `error_message`, the result of a function of lc_runtime, is not null.
void throw_on_error(const char* error_message);

}  // namespace lanecheck
