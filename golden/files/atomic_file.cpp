#include "golden/files/atomic_file.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <cerrno>
#include <cstdio>
#include <random>

#include "reference/error.h"
#include "reference/process/file_descriptor.h"

namespace lanecheck {
namespace {

constexpr mode_t kNewFileMode = 0666;

// These return false with errno set.
bool write_all(const FileDescriptor& file, std::string_view contents) {
  if (!file.is_open()) return false;
  while (!contents.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(file.get(), contents.data(), contents.size()));
    if (count < 0) return false;
    contents.remove_prefix(count);
  }
  // NFS reports a failed write when any descriptor of the file is closed.
  return close(fcntl(file.get(), F_DUPFD_CLOEXEC, 0)) == 0;
}

bool write_in_place(const std::filesystem::path& path, std::string_view contents) {
  return write_all(FileDescriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, kNewFileMode)),
                   contents);
}

// The file has no name until it is complete, so a process that is killed while writing leaves nothing.
bool write_then_link(const std::filesystem::path& path, std::string_view contents) {
  const std::filesystem::path directory = path.has_parent_path() ? path.parent_path() : ".";
  const FileDescriptor file(open(directory.c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, kNewFileMode));
  return write_all(file, contents) &&
         linkat(AT_FDCWD, file.get_proc_path().c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

}  // namespace

void write_atomically(const std::filesystem::path& path, std::string_view contents) {
  namespace fs = std::filesystem;
  const auto make_error = [&](int error_number) {
    return EnvironmentError(
        fmt::format("cannot write {}: {}", path.string(), std::generic_category().message(error_number)));
  };
  std::error_code error;
  fs::create_directories(path.parent_path(), error);

  // Exceeding the limit would raise SIGXFSZ, which terminates the process by default.
  const bool exists = fs::exists(path, error);
  rlimit size_limit{};
  getrlimit(RLIMIT_FSIZE, &size_limit);
  if (contents.size() > size_limit.rlim_cur && (!exists || fs::is_regular_file(path, error)))
    throw make_error(EFBIG);

  // Renaming would replace a link, a pipe or /dev/stdout instead of writing to it.
  if (exists && !fs::is_regular_file(fs::symlink_status(path, error))) {
    if (!write_in_place(path, contents)) throw make_error(errno);
    return;
  }

  // Network file systems do not support O_TMPFILE.
  const fs::path temporary = fmt::format("{}.{:08x}.partial", path.string(), std::random_device()());
  if ((write_then_link(temporary, contents) || write_in_place(temporary, contents)) &&
      rename(temporary.c_str(), path.c_str()) == 0)
    return;
  const int error_number = errno;
  fs::remove(temporary, error);
  throw make_error(error_number);
}

}  // namespace lanecheck
