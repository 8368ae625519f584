#pragma once

#include <optional>

#include "harness/run/installation.h"
#include "harness/run/launcher.h"
#include "reference/process/child_process.h"

namespace lanecheck {

struct WorkerOptions {
  Installation installation;
  std::string backend;     // empty for the plugin's backend
  std::string plugin;      // empty for the built-in kernels
  std::string target;      // for the emulator
  double time_limit;       // seconds per request
  bool is_traced = false;  // selects the emulator's build of the built-in kernels
  int ordinal = 0;         // of the GPU
};

// A worker process. After a failure the next request starts a new one, since the GPU context may be corrupt.
class Worker final : public Launcher {
 public:
  // Throws InvalidInputError if options.plugin is not a plugin, NoDeviceError, DeviceUnavailableError or
  // EnvironmentError.
  explicit Worker(WorkerOptions options);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() override;

  const WorkerOptions& get_options() const { return options_; }
  const DeviceInfo& get_device() const override { return device_; }
  SharedMemory& get_memory() override { return memory_; }
  bool has_builtin_kernels() const override { return options_.plugin.empty(); }

  PlanReply plan_call(const CallSpec& call) override;
  RunReply run_call(const RunRequest& request) override;
  KernelTiming time_call(const TimeRequest& request);

 private:
  void start_process();
  int stop_process();  // returns the wait status
  WorkerReply send_request(const WorkerRequest& request);
  WorkerReply exchange_messages(const WorkerRequest& request, double time_limit);

  WorkerOptions options_;
  DeviceInfo device_;
  SharedMemory memory_;
  std::optional<ChildProcess> process_;
  std::optional<Channel> channel_;
};

}  // namespace lanecheck
