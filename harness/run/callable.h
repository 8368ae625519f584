#pragma once

#include "harness/run/launcher.h"
#include "harness/worker/buffer_device.h"
#include "reference/targets/target.h"

namespace lanecheck {

// Launches a function in this process, instead of a plugin in a worker.
class CallableLauncher final : public Launcher {
 public:
  // `recipe` is the one that the function declares, or empty. `gpu_bytes` is the free memory of the
  // function's GPU, or 0 if it runs on the CPU.
  CallableLauncher(BufferDevice& buffers, const Target& target, std::string recipe, int64_t gpu_bytes);

  const DeviceInfo& get_device() const override { return device_; }
  SharedMemory& get_memory() override { return memory_; }
  bool has_builtin_kernels() const override { return false; }
  bool supports_shadows() const override { return buffers_.is_emulating(); }
  PlanReply plan_call(const CallSpec& call) override;
  RunReply run_call(const RunRequest& request) override {
    return execute_run_request(buffers_, request, memory_);
  }

 private:
  BufferDevice& buffers_;
  std::string recipe_;
  bool is_on_gpu_;
  DeviceInfo device_;
  SharedMemory memory_;
};

}  // namespace lanecheck
