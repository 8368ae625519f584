#include "harness/run/callable.h"

#include <sys/mman.h>

#include <algorithm>

namespace lanecheck {

CallableLauncher::CallableLauncher(BufferDevice& buffers, const Target& target, std::string recipe,
                                   int64_t gpu_bytes)
    : buffers_(buffers),
      recipe_(std::move(recipe)),
      is_on_gpu_(gpu_bytes > 0),
      device_{.backend = "callable",
              .name = "",
              .target = std::string(target.name),
              .memory_bytes = is_on_gpu_ ? gpu_bytes : INT64_MAX,
              .shared_memory_bytes = target.shared_memory_bytes},
      memory_(check_syscall(memfd_create("lanecheck", MFD_CLOEXEC), "memfd_create")) {}

PlanReply CallableLauncher::plan_call(const CallSpec& call) {
  const auto is_sparse = [](const BufferSpec& buffer) { return buffer.mirrored.size() > 1; };
  if (!is_on_gpu_ && std::ranges::any_of(call.buffers, is_sparse))
    return {.message = "a pool of gigabytes is filled and scanned only on a GPU"};
  return {.is_supported = true, .recipe = recipe_};
}

}  // namespace lanecheck
