#include "harness/cli/commands/worker_selection.h"

#include <fmt/ranges.h>

#include "harness/text_format.h"

namespace lanecheck {
namespace {

// Throws the error of the last GPU if none starts.
std::unique_ptr<Worker> start_on_first_available_gpu(WorkerOptions options) {
  for (;; ++options.ordinal) {
    try {
      return std::make_unique<Worker>(options);
    } catch (const DeviceUnavailableError& error) {
      if (options.ordinal + 1 >= error.device_count) throw;
      fmt::print("GPU {} is not used: {}\n", options.ordinal, escape_control_characters(error.what()));
    }
  }
}

}  // namespace

const Target& select_backend_target(const CommonOptions& options, const KernelSelection& kernels) {
  return select_target(options.target.empty() && kernels.backend == "amdgcn" ? "gfx942" : options.target);
}

std::unique_ptr<Worker> start_worker(const CommonOptions& options, const KernelSelection& kernels,
                                     bool is_traced) {
  const Target& target = select_backend_target(options, kernels);
  const auto start_backend = [&](const std::string& backend) {
    auto worker = start_on_first_available_gpu({options.installation, backend, kernels.plugin,
                                                std::string(target.name), kernels.time_limit, is_traced});
    if (!options.target.empty() && worker->get_device().target != target.name) {
      throw NoDeviceError(fmt::format("the GPU is {}, not {}; --backend emu can emulate it",
                                      worker->get_device().target, options.target));
    }
    return worker;
  };
  if (!kernels.backend.empty() || !kernels.plugin.empty()) return start_backend(kernels.backend);
  std::vector<std::string> reasons;
  for (const auto& [backend, vendor] : {std::pair{"cuda", Vendor::nvidia}, {"hip", Vendor::amd}}) {
    if (!options.target.empty() && target.vendor != vendor) continue;
    try {
      return start_backend(backend);
    } catch (const NoDeviceError& error) {
      reasons.emplace_back(error.what());
    } catch (const EnvironmentError& error) {
      throw EnvironmentError(
          fmt::format("the {} backend does not start: {}; --backend chooses another", backend, error.what()));
    }
  }
  fmt::print("no GPU is used: {}\n", fmt::join(reasons, "; "));
  return start_backend("emu");
}

std::string format_device(const DeviceInfo& device) {
  const std::string name = device.is_emulated() ? "the lane emulator, with no GPU" : device.name;
  return fmt::format("{} on {}, target {} ({})", device.backend, name, device.target,
                     get_name(find_target(device.target).geometry));
}

}  // namespace lanecheck
