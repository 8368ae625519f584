#pragma once

#include <memory>

#include "harness/cli/commands.h"
#include "harness/run/worker.h"

namespace lanecheck {

// --target, or the default for the backend.
const Target& select_backend_target(const CommonOptions& options, const KernelSelection& kernels);

// Starts kernels.backend, or the plugin's backend, or a GPU's, or else prints why not and starts the
// emulator. Throws EnvironmentError if a GPU is present and fails to start.
std::unique_ptr<Worker> start_worker(const CommonOptions& options, const KernelSelection& kernels,
                                     bool is_traced);

// "cuda on NVIDIA H100 80GB HBM3, target sm90 (measured)"
std::string format_device(const DeviceInfo& device);

}  // namespace lanecheck
