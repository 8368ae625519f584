#include "harness/worker/buffer_device.h"

namespace lanecheck {
namespace {

std::vector<Range> get_unmirrored_ranges(const BufferSpec& buffer) {
  std::vector<Range> gaps;
  int64_t begin = 0;
  for (const Range& range : buffer.mirrored) {
    gaps.push_back({begin, range.begin});
    begin = range.end;
  }
  gaps.push_back({begin, buffer.size});
  return merge_ranges(gaps);
}

}  // namespace

RunReply execute_run_request(BufferDevice& device, const RunRequest& request, SharedMemory& host_memory) {
  const std::vector<BufferSpec>& buffers = request.call.buffers;
  device.allocate_buffers(request.call, host_memory);
  for (size_t index = 0; index < buffers.size(); ++index) {
    for (const Range& gap : get_unmirrored_ranges(buffers[index]))
      device.fill_range(index, gap, buffers[index].poison);
    device.upload_buffer(index, buffers[index]);
  }

  RunReply reply = device.launch_kernel(request);
  if (request.settings.keep_buffers) return reply;

  for (size_t index = 0; index < buffers.size(); ++index) {
    device.download_buffer(index, buffers[index]);
    for (const Range& gap : get_unmirrored_ranges(buffers[index])) {
      if (const auto offset = device.find_first_change(index, gap, buffers[index].poison))
        reply.unmirrored_writes.emplace(buffers[index].name, *offset);
    }
    device.release_buffer(index);
  }
  return reply;
}

}  // namespace lanecheck
