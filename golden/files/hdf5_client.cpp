#include "golden/files/hdf5_client.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <system_error>

#include "reference/error.h"
#include "reference/parallel.h"
#include "reference/process/child_process.h"

namespace lanecheck {
namespace {

// The helper is next to a program, and in the subdirectory bin of the Python package.
std::filesystem::path find_hdf5_helper() {
  Dl_info symbol{};
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&find_hdf5_helper), &symbol, reinterpret_cast<void**>(&object),
          RTLD_DL_LINKMAP);
  const bool is_program = object == nullptr || object->l_name[0] == '\0';
  const std::filesystem::path directory = is_program
                                              ? std::filesystem::read_symlink("/proc/self/exe").parent_path()
                                              : std::filesystem::path(object->l_name).parent_path() / "bin";
  return directory / "lanecheck-hdf5";
}

std::array<int, 2> create_socket_pair() {
  std::array<int, 2> sockets{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()) != 0)
    throw std::system_error(errno, std::generic_category(), "socketpair");
  return sockets;
}

struct Hdf5Helper {
  explicit Hdf5Helper(const std::array<int, 2>& sockets)
      : channel(sockets[0], throw_if_cancelled),
        process({find_hdf5_helper()}, {FileDescriptor(sockets[1]).get(), -1, -1}) {
    try {
      channel.receive_message<Hdf5Ready>();
    } catch (const ChannelClosedError&) {
      throw EnvironmentError(find_hdf5_helper().string() + " exited at startup; run it to see the cause");
    }
  }

  Hdf5Channel channel;
  ChildProcess process;
};

class Hdf5HelperPool {
 public:
  // Never destroyed, since other threads may still use it at exit.
  static Hdf5HelperPool& get_instance() {
    static auto* const pool = new Hdf5HelperPool;
    return *pool;
  }

  // Returns null if no helper is idle.
  std::unique_ptr<Hdf5Helper> acquire_helper() {
    const std::scoped_lock lock(mutex_);
    if (idle_helpers_.empty()) return nullptr;
    std::unique_ptr<Hdf5Helper> helper = std::move(idle_helpers_.back());
    idle_helpers_.pop_back();
    return helper;
  }

  void release_helper(std::unique_ptr<Hdf5Helper> helper) {
    const std::scoped_lock lock(mutex_);
    idle_helpers_.push_back(std::move(helper));
  }

 private:
  Hdf5HelperPool() {
    // A forked child closes its copies of the sockets, and later starts helpers of its own.
    pthread_atfork([] { get_instance().mutex_.lock(); }, [] { get_instance().mutex_.unlock(); },
                   [] {
                     get_instance().idle_helpers_.clear();
                     get_instance().mutex_.unlock();
                   });
    std::atexit([] {
      while (get_instance().acquire_helper() != nullptr) {
      }
    });
  }

  std::mutex mutex_;
  std::vector<std::unique_ptr<Hdf5Helper>> idle_helpers_;
};

}  // namespace

void run_hdf5_operation(Hdf5Operation operation,
                        const std::function<void(const Hdf5Channel&)>& exchange_messages) {
  // After any exception the helper is destroyed, since its heap or the protocol state may be corrupt.
  const auto run_operation = [&](std::unique_ptr<Hdf5Helper>& helper) {
    helper->channel.send_message(operation);
    exchange_messages(helper->channel);
    helper->channel.receive_message<Hdf5Ready>();
    Hdf5HelperPool::get_instance().release_helper(std::move(helper));
  };
  std::unique_ptr<Hdf5Helper> helper = Hdf5HelperPool::get_instance().acquire_helper();
  try {
    if (helper != nullptr) return run_operation(helper);
  } catch (const ChannelClosedError&) {
    helper.reset();  // It may have reached its idle timeout, or have been corrupted by an earlier file.
  }
  helper = std::make_unique<Hdf5Helper>(create_socket_pair());
  try {
    run_operation(helper);
  } catch (const ChannelClosedError&) {
    const int status = helper->process.wait_for_exit().value_or(0);
    if (WIFSIGNALED(status) && (WTERMSIG(status) == SIGKILL || WTERMSIG(status) == SIGTERM))
      throw EnvironmentError("lanecheck-hdf5 was killed, possibly for lack of memory");
    throw;
  }
}

}  // namespace lanecheck
