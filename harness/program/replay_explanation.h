#pragma once

#include "harness/explain/explanation.h"
#include "harness/replay/launch_replay.h"

namespace lanecheck {

// Traces an element of one of the launch's tensors back to what the launch loads. It runs the launch several
// times. Throws InvalidInputError.
Explanation explain_captured_element(const NamedElement& element, LaunchReplay& replay,
                                     const emulator::ptx::LaunchOptions& options);

}  // namespace lanecheck
