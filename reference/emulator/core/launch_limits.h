#pragma once

#include <optional>
#include <string>

#include "reference/emulator/core/types.h"
#include "reference/targets/target.h"

namespace lanecheck::emulator {

// Describes the first of the target's limits that the launch exceeds.
std::optional<std::string> find_exceeded_limit(const LaunchConfig& config, const Target& target,
                                               uint64_t static_shared_bytes = 0);

}  // namespace lanecheck::emulator
