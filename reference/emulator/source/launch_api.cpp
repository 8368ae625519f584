#include "reference/emulator/source/launch_api.h"

#include "reference/emulator/core/device.h"
#include "reference/emulator/core/launch_limits.h"
#include "reference/emulator/source/source_kernel.h"
#include "reference/error.h"

namespace lanecheck::emulator {
namespace {

// `<<<>>>` has no parameter for the device.
EmulatedDevice* current_device = nullptr;

}  // namespace

EmulatedDevice& get_current_device() {
  require(current_device != nullptr, "a kernel was launched before an emulated device was opened");
  return *current_device;
}

void set_current_device(EmulatedDevice* device) { current_device = device; }

bool is_within_limits(const LaunchConfig& config) {
  return !find_exceeded_limit(config, get_current_device().get_target());
}

void submit_launch(SourceLaunch launch) {
  EmulatedDevice& device = get_current_device();
  const auto kernel = std::make_shared<const SourceKernel>(std::move(launch));
  device.submit_launch(
      {kernel->launch.config, intern_location(device.get_locations(), kernel->launch.site), kernel});
}

void check_stream(const void* stream, CallSite site) {
  EmulatedDevice& device = get_current_device();
  device.check_stream(stream == nullptr, intern_location(device.get_locations(), site));
}

}  // namespace lanecheck::emulator
