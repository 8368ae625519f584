// lanecheck-hdf5: runs the HDF5 library in a process that may crash or hang on a damaged file. Its standard
// input is a socket to the client; see hdf5_protocol.h.
#include <poll.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include <cstdio>

#include "golden/files/hdf5_helper/library.h"
#include "golden/files/hdf5_helper/operations.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

void serve_read(const Hdf5Channel& channel) {
  const FileDescriptor descriptor = channel.receive_descriptor();
  restart_cpu_timer();
  try {
    // The default driver calls realpath(), which fails if another process has replaced the open file.
    const H5::FileAccPropList access;
    access.setStdio();
    const H5::H5File file(descriptor.get_proc_path(), H5F_ACC_RDONLY, H5::FileCreatPropList::DEFAULT, access);
    const Hdf5Description description = describe_file(file);
    channel.send_message(description);
    while (const auto index = channel.receive_message<std::optional<size_t>>())
      send_dataset(channel, file, description.datasets.at(*index));
  } catch (const H5::Exception&) {
    throw_invalid_input(
        "cannot be read as HDF5, safetensors, .npz or .pt: it is truncated, damaged, of another format, or "
        "still open for writing (HDF5: {:?})",
        get_hdf5_error());
  }
}

void serve_create(const Hdf5Channel& channel) {
  stop_cpu_timer();
  try {
    channel.send_message(create_layout(channel.receive_message<Hdf5Description>()));
  } catch (const H5::Exception&) {
    throw EnvironmentError("HDF5 could not build a case file: " + get_hdf5_error());
  }
}

// Returns after an error or an idle timeout, so that a long-lived client keeps no process that it does not
// use.
void serve_requests(const Hdf5Channel& channel) {
  constexpr int kIdleTimeoutMilliseconds = 2000;
  try {
    initialize_hdf5();
    channel.send_message(Hdf5Ready{});
    pollfd request{STDIN_FILENO, POLLIN, 0};
    // The first request has no timeout, since the client does not retry it.
    do {
      if (channel.receive_message<Hdf5Operation>() == Hdf5Operation::read) {
        serve_read(channel);
      } else {
        serve_create(channel);
      }
      channel.send_message(Hdf5Ready{});
    } while (poll(&request, 1, kIdleTimeoutMilliseconds) > 0);
  } catch (const InvalidInputError& error) {
    channel.send_frame(Hdf5Channel::Status::invalid_input, error.what());
  } catch (const std::bad_alloc&) {
    channel.send_frame(Hdf5Channel::Status::unavailable, "out of memory");
  } catch (const EnvironmentError& error) {
    channel.send_frame(Hdf5Channel::Status::unavailable, error.what());
  }
}

}  // namespace
}  // namespace lanecheck

int main() {
  struct stat input{};
  if (fstat(STDIN_FILENO, &input) != 0 || !S_ISSOCK(input.st_mode)) {
    std::fputs("lanecheck-hdf5 is started by lanecheck, and has no command line of its own\n", stderr);
    return 2;
  }
  prctl(PR_SET_DUMPABLE, 0);  // a crash on a damaged file is expected, and needs no core dump
  // _exit skips the library's cleanup, which can hang after an error.
  try {
    lanecheck::serve_requests(lanecheck::Hdf5Channel(STDIN_FILENO, [] {}));
  } catch (...) {
    _exit(1);
  }
  _exit(0);
}
