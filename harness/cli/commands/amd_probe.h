// `lanecheck probe --record` and `--compare`: an AMD GPU's instructions against the emulator's.
#pragma once

#include "harness/cli/commands.h"

namespace lanecheck {

// Runs every form on the GPU, and writes its operands and results to options.record_path.
void record_amd_instructions(const ProbeOptions& options);

// Runs the recording's operands on the emulator, and prints the forms whose results differ.
ExitStatus compare_amd_recording(const ProbeOptions& options, const std::string& path);

}  // namespace lanecheck
