#pragma once

#include <sys/types.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace lanecheck {

// A spawned program. The destructor kills and reaps it.
class ChildProcess {
 public:
  enum class Isolation {
    // It has its own process group, which Ctrl-C does not reach, default signal handling, and no descriptors
    // but those passed.
    full,
    // It inherits the process group, ignored signals and descriptors, as from a shell.
    none,
  };

  // Searches PATH for arguments[0] unless that has a slash. descriptors[i] becomes the child's descriptor i,
  // with -1 for /dev/null. Throws EnvironmentError.
  ChildProcess(std::vector<std::string> arguments, const std::vector<int>& descriptors,
               Isolation isolation = Isolation::full);
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  // A cancellation point. Returns the wait status, or nullopt if the host program has reaped the child.
  std::optional<int> wait_for_exit();

  // The same, but kills the child after `timeout`, and is not a cancellation point.
  std::optional<int> wait_or_kill(std::chrono::milliseconds timeout);

 private:
  bool try_reap();

  pid_t pid_ = 0;  // 0 once it is reaped
  std::optional<int> wait_status_;
};

}  // namespace lanecheck
