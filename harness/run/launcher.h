#pragma once

#include <stdexcept>

#include "harness/worker/channel.h"
#include "harness/worker/protocol.h"

namespace lanecheck {

enum class FailureKind {
  fault,    // a crash, an exit or a failed launch
  timeout,  // no reply within the time limit
  killed,   // by an external signal, such as the OOM killer's, which is not the kernel's fault
};

// The kernel did not run to completion.
struct KernelFailure : std::runtime_error {
  explicit KernelFailure(const std::string& message, FailureKind failure_kind = FailureKind::fault)
      : std::runtime_error(message), kind(failure_kind) {}

  FailureKind kind;
};

// The kernel or the device does not support the case, which is then skipped.
struct UnsupportedCaseError : KernelFailure {
  using KernelFailure::KernelFailure;
};

// Runs kernels on tensors in shared memory.
class Launcher {
 public:
  virtual ~Launcher() = default;

  virtual const DeviceInfo& get_device() const = 0;
  virtual SharedMemory& get_memory() = 0;
  virtual bool has_builtin_kernels() const = 0;
  // Whether it serves a ShadowRequest.
  virtual bool supports_shadows() const { return get_device().emulates_compiled_code(); }

  // These two throw KernelFailure.
  virtual PlanReply plan_call(const CallSpec& call) = 0;
  virtual RunReply run_call(const RunRequest& request) = 0;
};

}  // namespace lanecheck
