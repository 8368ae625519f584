#pragma once

#include "kernels/paged_attention/launchers.h"

namespace lanecheck::kernels::attention {

struct Choice {
  const Launcher* launcher;
  std::string reason;
};

// A pure function of the call, its device and its switches. docs/paged_attention.md has both policies.
Choice choose_kernel(const Arguments& call, const Params& params, const Resources& resources);

}  // namespace lanecheck::kernels::attention
