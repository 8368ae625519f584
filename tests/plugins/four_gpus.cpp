// A mock of the CUDA backend on a machine with four GPUs, the third of another architecture. It is the
// emulator named by WRAPPED, and logs each launch's GPU to LAUNCH_LOG. It fails to start with the
// message OPEN_FAILURE, declares the recipe DECLARE, and corrupts q_out in one schedule of every RACE_PERIOD.
// The GPUs whose ordinals are in BUSY_GPUS do not start, and those in FULL_GPUS have 64 MiB free. With
// EXCLUSIVE_LOCK, a prefix of file names, each GPU takes one process, as in cudaComputeModeExclusiveProcess.
#include <fcntl.h>
#include <sys/file.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

#include "kernels/plugin.h"
#include "tests/plugins/wrapped_table.h"

namespace {

uint64_t schedule_seed = 0;

bool is_listed(const char* variable, int ordinal) {
  const char* ordinals = std::getenv(variable);
  return ordinals != nullptr && std::string(ordinals).contains(std::to_string(ordinal));
}

// The lock lasts as long as the process.
bool acquire_gpu(int ordinal) {
  const char* prefix = std::getenv("EXCLUSIVE_LOCK");
  if (prefix == nullptr) return true;
  const int file = open((prefix + std::to_string(ordinal)).c_str(), O_CREAT | O_RDWR | O_CLOEXEC, 0600);
  return flock(file, LOCK_EX | LOCK_NB) == 0;
}

}  // namespace

const lc_runtime* lanecheck_runtime() {
  static lc_runtime runtime = load_wrapped_table<lc_runtime>("lanecheck_runtime");
  runtime.open = [](const char* /*target*/, lc_device* device, void** stream) -> const char* {
    if (const char* message = std::getenv("OPEN_FAILURE")) return message;
    device->device_count = 4;
    if (is_listed("BUSY_GPUS", device->ordinal) || !acquire_gpu(device->ordinal))
      return "cannot select the GPU: the device is busy or unavailable";
    const char* failure = load_wrapped_table<lc_runtime>("lanecheck_runtime")
                              .open(device->ordinal == 2 ? "sm80" : "sm90", device, stream);
    device->device_count = 4;
    if (is_listed("FULL_GPUS", device->ordinal)) device->memory_bytes = 64 << 20;
    return failure;
  };
  runtime.emulate = [](const lc_emulation* settings) {
    schedule_seed = settings->schedule_seed;
    load_wrapped_table<lc_runtime>("lanecheck_runtime").emulate(settings);
  };
  return &runtime;
}

const lc_plugin* lanecheck_plugin() {
  static lc_plugin plugin = load_wrapped_table<lc_plugin>("lanecheck_plugin");
  plugin.launch = [](const lc_call* call, lc_answer* answer) {
    std::ofstream(std::getenv("LAUNCH_LOG"), std::ios::app) << call->device->ordinal << '\n';
    const lc_status status = load_wrapped_table<lc_plugin>("lanecheck_plugin").launch(call, answer);
    const char* period = std::getenv("RACE_PERIOD");
    if (period != nullptr && schedule_seed % std::stoul(period) == 0)
      *static_cast<char*>(call->outputs[0].data) ^= 1;
    return status;
  };
  plugin.plan = [](const lc_call* call, lc_answer* answer) {
    const lc_status status = load_wrapped_table<lc_plugin>("lanecheck_plugin").plan(call, answer);
    if (const char* recipe = std::getenv("DECLARE"))
      std::snprintf(answer->recipe, sizeof answer->recipe, "%s", recipe);
    return status;
  };
  return &plugin;
}
