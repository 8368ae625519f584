// The host side of each kernel.
#pragma once

#include "kernels/paged_attention/params.h"

namespace lanecheck::kernels::attention {

// New tokens of a sequence that xqa serves in one pass over the cache.
constexpr int kMaxDecodeTokens = 8;

// The device resources available to a launch.
struct Resources {
  int multiprocessors;
  int64_t shared_bytes;
  int splits;  // blocks that share a head's positions; 0 to choose. It changes no bit.
};

// An attention kernel. launch() returns its name.
struct Launcher {
  const char* recipe;
  // Returns the reason why the call is unsupported, or an empty string.
  std::string (*check_support)(const Params& params, const Resources& resources);
  int64_t (*get_workspace_bytes)(const Params& params, const Resources& resources);
  const char* (*launch)(const Params& params, const Resources& resources, void* workspace, void* stream);
  const char* reason_suffix = "";  // tells variants of one kernel apart
};

const Launcher& get_portable_launcher();

// Defined only where LANECHECK_HAS_MMA is 1 for the host.
const Launcher& get_xqa_launcher();
const Launcher& get_flash_launcher();

// Defined only in the CUDA backend, which defines LANECHECK_HAS_WGMMA. It runs only on sm90.
const Launcher& get_hopper_flash_launcher();

void launch_prologue(const Params& params, const Prologue& prologue, void* stream);

}  // namespace lanecheck::kernels::attention
