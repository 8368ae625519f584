// What lanecheck-worker calls in a substitute runtime for the backends ptx and amdgcn.
#pragma once

#include <span>

#include "harness/worker/shadow_protocol.h"
#include "kernels/plugin.h"

namespace lanecheck::interpose {

struct CompiledBackend {
  lc_runtime runtime;
  // Call it once the plugin is loaded. Returns null, or why its kernels cannot be emulated.
  const char* (*check_plugin)();
  // The weakest evidence among the instructions of the latest case's kernels. Empty if all are measured.
  const char* (*get_evidence)();
  // Later launches run unrounded or traced, or as usual if `request` is null.
  void (*set_shadow)(const ShadowRequest* request);
  ShadowReply (*read_shadow)(const ShadowRequest& request, std::span<const std::span<std::byte>> buffers);
};

// Call it once, before loading the plugin, whose constructors may use the runtime. `emu_runtime` is that of
// the backend emu.
extern "C" const CompiledBackend* lanecheck_create_compiled_backend(const lc_runtime* emu_runtime,
                                                                    const char* target, bool is_checked);

}  // namespace lanecheck::interpose
