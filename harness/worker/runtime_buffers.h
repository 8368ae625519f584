#pragma once

#include "harness/worker/buffer_device.h"
#include "harness/worker/device.h"

namespace lanecheck {

// A case's buffers in the memory of a backend's runtime.
class RuntimeBuffers final : public BufferDevice {
 public:
  explicit RuntimeBuffers(const Device& device) : device_(device), runtime_(device.get_runtime()) {}

  void allocate_buffers(const CallSpec& call, SharedMemory& host_memory) override;
  void release_buffer(size_t index) override { allocations_.erase(index); }
  void upload_buffer(size_t index, const BufferSpec& buffer) override;
  void download_buffer(size_t index, const BufferSpec& buffer) override;
  void fill_range(size_t index, Range bytes, uint16_t pattern) override;
  std::optional<int64_t> find_first_change(size_t index, Range bytes, uint16_t pattern) override;
  RunReply launch_kernel(const RunRequest& request) override;

 private:
  std::byte* get_address(size_t index, int64_t offset) const { return allocations_.at(index).get() + offset; }
  void throw_unless_finding(const char* error_message) const;

  const Device& device_;
  const lc_runtime& runtime_;
  std::map<size_t, Device::Allocation> allocations_;
  std::byte* host_memory_ = nullptr;
  bool is_new_case_ = true;
  std::string kernel_name_;  // retained for a graph's replay
};

}  // namespace lanecheck
