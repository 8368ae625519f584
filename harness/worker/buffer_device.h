// Serves a RunRequest, both in the worker process and for a Python callable.
#pragma once

#include <optional>

#include "harness/worker/channel.h"
#include "harness/worker/protocol.h"

namespace lanecheck {

// The device operations that a RunRequest needs. `index` is a buffer's index in CallSpec::buffers.
class BufferDevice {
 public:
  virtual ~BufferDevice() = default;

  // Allocates the buffers of `call`, unless those of the previous request were not released. `host_memory`
  // has their host copies.
  virtual void allocate_buffers(const CallSpec& call, SharedMemory& host_memory) = 0;
  virtual void release_buffer(size_t index) = 0;

  // These two copy the buffer's mirrored ranges.
  virtual void upload_buffer(size_t index, const BufferSpec& buffer) = 0;
  virtual void download_buffer(size_t index, const BufferSpec& buffer) = 0;

  virtual void fill_range(size_t index, Range bytes, uint16_t pattern) = 0;
  // The buffer offset of the first 16-bit word in `bytes` that differs from `pattern`.
  virtual std::optional<int64_t> find_first_change(size_t index, Range bytes, uint16_t pattern) = 0;

  // Waits for the kernel to finish. Leaves RunReply::unmirrored_writes empty.
  virtual RunReply launch_kernel(const RunRequest& request) = 0;
  // For a Python callable: whether its kernels run on the emulator.
  virtual bool is_emulating() { return false; }
};

RunReply execute_run_request(BufferDevice& device, const RunRequest& request, SharedMemory& host_memory);

}  // namespace lanecheck
