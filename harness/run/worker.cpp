#include "harness/run/worker.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>

#include "reference/error.h"
#include "reference/parallel.h"

namespace lanecheck {
namespace {

// Starting a GPU driver can take much longer than the time limit of a kernel.
constexpr double kStartTimeoutSeconds = 300;

KernelFailure make_exit_failure(int wait_status) {
  if (!WIFSIGNALED(wait_status))
    return KernelFailure(fmt::format("the kernel's process exited with status {}", WEXITSTATUS(wait_status)));
  const int signal_number = WTERMSIG(wait_status);
  if (std::ranges::contains(std::array{SIGHUP, SIGINT, SIGQUIT, SIGKILL, SIGTERM}, signal_number)) {
    return KernelFailure(
        fmt::format("the kernel's process was killed from outside: {}", strsignal(signal_number)),
        FailureKind::killed);
  }
  return KernelFailure(fmt::format("the kernel's process died: {}", strsignal(signal_number)));
}

// Returns false after `seconds` without a reply. It is a cancellation point.
bool wait_for_reply(const Channel& channel, double seconds) {
  constexpr double kPollSeconds = 0.1;
  while (!channel.wait_for_data(std::min(seconds, kPollSeconds))) {
    seconds -= kPollSeconds;
    if (seconds <= 0) return false;
    throw_if_cancelled();
  }
  return true;
}

[[noreturn]] void throw_worker_error(const ErrorReply& error) {
  using enum ErrorReply::Kind;
  if (error.kind == invalid_input) throw InvalidInputError(error.message);
  if (error.kind == no_device) throw NoDeviceError(error.message);
  if (error.kind == device_unavailable) throw DeviceUnavailableError(error.message, error.device_count);
  throw KernelFailure(error.message);
}

}  // namespace

Worker::Worker(WorkerOptions options)
    : options_(std::move(options)),
      memory_(check_syscall(memfd_create("lanecheck", MFD_CLOEXEC), "memfd_create")) {
  try {
    start_process();
  } catch (const KernelFailure& failure) {
    throw EnvironmentError(failure.what());
  }
}

Worker::~Worker() { stop_process(); }

void Worker::start_process() {
  std::array<int, 2> sockets{};
  check_syscall(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()), "socketpair");
  channel_.emplace(sockets[0]);
  {
    const Channel worker_end(sockets[1]);
    static_assert(kWorkerSocket == 3 && kWorkerMemory == 4);
    // Its stdout is our stderr, so that a kernel's printf output does not mix with the report.
    process_.emplace(std::vector<std::string>{options_.installation.get_worker_path()},
                     std::vector{-1, STDERR_FILENO, STDERR_FILENO, sockets[1], memory_.get_descriptor()},
                     ChildProcess::Isolation::none);
  }
  const OpenRequest request{options_.installation.get_library_directory(),
                            options_.backend,
                            options_.plugin,
                            options_.target,
                            options_.ordinal,
                            options_.is_traced};
  device_ = std::get<DeviceInfo>(exchange_messages(request, kStartTimeoutSeconds));
}

int Worker::stop_process() {
  // The worker exits when its socket closes. Killing it immediately would truncate a sanitizer's report.
  constexpr std::chrono::seconds kExitTimeout(5);
  channel_.reset();
  const int wait_status = process_ ? process_->wait_or_kill(kExitTimeout).value_or(0) : 0;
  process_.reset();
  return wait_status;
}

WorkerReply Worker::exchange_messages(const WorkerRequest& request, double time_limit) {
  channel_->send_line(serialize_request(request));
  try {
    if (!wait_for_reply(*channel_, time_limit)) {
      throw KernelFailure(fmt::format("kernel timed out after {} s; increase --time-limit", time_limit),
                          FailureKind::timeout);
    }
  } catch (...) {
    stop_process();  // Otherwise its late reply would be read as that of the next request.
    throw;
  }
  std::optional<WorkerReply> reply = parse_reply(channel_->receive_line().value_or(""));
  if (!reply) throw make_exit_failure(stop_process());
  if (const auto* error = std::get_if<ErrorReply>(&*reply)) {
    stop_process();
    throw_worker_error(*error);
  }
  return std::move(*reply);
}

WorkerReply Worker::send_request(const WorkerRequest& request) {
  try {
    if (!process_) start_process();
  } catch (const DeviceUnavailableError& error) {
    throw KernelFailure(error.what());  // The previous kernel may have left the GPU unusable.
  }
  return exchange_messages(request, options_.time_limit);
}

PlanReply Worker::plan_call(const CallSpec& call) {
  return std::get<PlanReply>(send_request(PlanRequest{call}));
}

RunReply Worker::run_call(const RunRequest& request) { return std::get<RunReply>(send_request(request)); }

KernelTiming Worker::time_call(const TimeRequest& request) {
  return std::get<KernelTiming>(send_request(request));
}

}  // namespace lanecheck
