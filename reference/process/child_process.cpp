#include "reference/process/child_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <system_error>

#include "reference/error.h"
#include "reference/parallel.h"

namespace lanecheck {
namespace {

constexpr useconds_t kReapPollMicroseconds = 1000;

// A source may have the number of another one's target, so all are first duplicated above both ranges.
void add_descriptor_actions(posix_spawn_file_actions_t& actions, const std::vector<int>& descriptors) {
  const int count = static_cast<int>(descriptors.size());
  int temporary_base = count;
  for (const int source : descriptors) temporary_base = std::max(temporary_base, source + 1);
  for (int target = 0; target < count; ++target) {
    if (fcntl(descriptors[target], F_GETFD) == -1) {
      posix_spawn_file_actions_addopen(&actions, temporary_base + target, "/dev/null", O_RDWR, 0);
    } else {
      posix_spawn_file_actions_adddup2(&actions, descriptors[target], temporary_base + target);
    }
  }
  for (int target = 0; target < count; ++target) {
    posix_spawn_file_actions_adddup2(&actions, temporary_base + target, target);
    posix_spawn_file_actions_addclose(&actions, temporary_base + target);
  }
}

}  // namespace

ChildProcess::ChildProcess(std::vector<std::string> arguments, const std::vector<int>& descriptors,
                           Isolation isolation) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  add_descriptor_actions(actions, descriptors);

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  if (isolation == Isolation::full) {
    posix_spawn_file_actions_addclosefrom_np(&actions, static_cast<int>(descriptors.size()));
    sigset_t signals;
    sigemptyset(&signals);
    posix_spawnattr_setsigmask(&attributes, &signals);
    sigfillset(&signals);
    posix_spawnattr_setsigdefault(&attributes, &signals);
    posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  }

  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);
  const int error = posix_spawnp(&pid_, argv.front(), &actions, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0)
    throw EnvironmentError(
        fmt::format("cannot start {}: {}", arguments.front(), std::generic_category().message(error)));
}

ChildProcess::~ChildProcess() { wait_or_kill({}); }

// waitpid fails after fork(), and if the host program has reaped the child. The ID is then not ours to kill.
bool ChildProcess::try_reap() {
  if (pid_ == 0) return true;
  int status = 0;
  const pid_t result = waitpid(pid_, &status, WNOHANG);
  if (result == 0) return false;
  if (result > 0) wait_status_ = status;
  pid_ = 0;
  return true;
}

std::optional<int> ChildProcess::wait_for_exit() {
  while (!try_reap()) {
    throw_if_cancelled();
    usleep(kReapPollMicroseconds);
  }
  return wait_status_;
}

std::optional<int> ChildProcess::wait_or_kill(std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (!try_reap()) {
    if (std::chrono::steady_clock::now() >= deadline) kill(pid_, SIGKILL);
    usleep(kReapPollMicroseconds);
  }
  return wait_status_;
}

}  // namespace lanecheck
