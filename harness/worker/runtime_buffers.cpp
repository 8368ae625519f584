#include "harness/worker/runtime_buffers.h"

namespace lanecheck {

void RuntimeBuffers::allocate_buffers(const CallSpec& call, SharedMemory& host_memory) {
  host_memory_ = host_memory.map_bytes(call.get_byte_count());
  is_new_case_ = allocations_.empty();
  for (size_t index = 0; is_new_case_ && index < call.buffers.size(); ++index)
    allocations_[index] = device_.allocate_memory(call.buffers[index].size);
}

void RuntimeBuffers::upload_buffer(size_t index, const BufferSpec& buffer) {
  std::byte* host_copy = host_memory_ + buffer.offset;
  for (const Range& range : buffer.mirrored)
    throw_on_error(runtime_.upload(get_address(index, range.begin), host_copy + range.begin, range.size()));
  // The emulator's memory is host memory too, so only one of the two copies is retained.
  if (runtime_.emulate != nullptr) discard_pages(host_copy, buffer.size);
}

void RuntimeBuffers::download_buffer(size_t index, const BufferSpec& buffer) {
  std::byte* host_copy = host_memory_ + buffer.offset;
  for (const Range& range : buffer.mirrored)
    throw_on_error(runtime_.download(host_copy + range.begin, get_address(index, range.begin), range.size()));
}

void RuntimeBuffers::fill_range(size_t index, Range bytes, uint16_t pattern) {
  throw_on_error(runtime_.fill(get_address(index, bytes.begin), bytes.size(), pattern));
}

std::optional<int64_t> RuntimeBuffers::find_first_change(size_t index, Range bytes, uint16_t pattern) {
  int64_t offset = -1;
  throw_on_error(runtime_.scan(get_address(index, bytes.begin), bytes.size(), pattern, &offset));
  return offset >= 0 ? std::optional(bytes.begin + offset) : std::nullopt;
}

RunReply RuntimeBuffers::launch_kernel(const RunRequest& request) {
  Device::BufferAddresses buffers;
  for (const auto& [index, allocation] : allocations_) buffers.push_back(allocation.get());
  if (is_new_case_) device_.begin_emulated_case(request, buffers);

  const LaunchMode mode = request.settings.mode;
  if (mode == LaunchMode::capture) throw_on_error(runtime_.begin_capture());
  if (mode != LaunchMode::replay) kernel_name_ = device_.launch_call(request.call, buffers);
  if (mode == LaunchMode::capture) throw_on_error(runtime_.end_capture());
  double seconds = 0;
  if (mode != LaunchMode::direct) throw_unless_finding(runtime_.replay(&seconds));
  throw_unless_finding(runtime_.synchronize());
  return {.kernel = kernel_name_,
          .emulator_report = request.settings.keep_buffers ? std::nullopt : device_.read_emulator_report(),
          .shadow_reply = device_.read_shadow_reply(request, buffers)};
}

// If the emulator rejects a launch, its finding is more specific than the error, and is reported instead.
void RuntimeBuffers::throw_unless_finding(const char* error_message) const {
  if (error_message == nullptr) return;
  const std::string message = error_message;  // The next call of the runtime may invalidate it.
  const std::optional<EmulatorReport> report = device_.read_emulator_report();
  if (!report || report->findings.empty()) throw std::runtime_error(message);
}

}  // namespace lanecheck
