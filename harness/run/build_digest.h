#pragma once

#include <string>

#include "harness/run/installation.h"
#include "harness/worker/protocol.h"

namespace lanecheck {

// A digest of every binary that determines a result, and of `settings`, so that neither --resume nor `report`
// mixes the results of two builds. `plugin` may be empty.
std::string compute_build_digest(const Installation& installation, const DeviceInfo& device,
                                 const std::string& plugin, const std::string& settings);

}  // namespace lanecheck
