#include "harness/worker/channel.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>
#include <system_error>

namespace lanecheck {

int check_syscall(int result, const char* call) {
  if (result == -1) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

Channel::~Channel() { close(socket_); }

void Channel::send_line(std::string line) const {
  line += '\n';
  for (size_t sent_bytes = 0; sent_bytes < line.size();) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(::send(socket_, &line[sent_bytes], line.size() - sent_bytes, MSG_NOSIGNAL));
    if (count < 0) return;
    sent_bytes += count;
  }
}

bool Channel::wait_for_data(double seconds) const {
  pollfd poll_entry{socket_, POLLIN, 0};
  return TEMP_FAILURE_RETRY(poll(&poll_entry, 1, static_cast<int>(std::min(seconds * 1000, 2e9)))) > 0;
}

std::optional<std::string> Channel::receive_line() const {
  // Requests and replies alternate, so no data follows the newline.
  std::string line;
  std::array<char, 16384> buffer{};
  while (!line.ends_with('\n')) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(socket_, buffer.data(), buffer.size()));
    if (count <= 0) return std::nullopt;
    line.append(buffer.data(), count);
  }
  return line;
}

SharedMemory::~SharedMemory() {
  if (data_ != nullptr) munmap(data_, size_);
  close(file_);
}

std::byte* SharedMemory::map_bytes(int64_t bytes) {
  if (bytes <= size_) return data_;
  if (lseek(file_, 0, SEEK_END) < bytes) check_syscall(ftruncate(file_, bytes), "ftruncate");
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file_, 0);
  check_syscall(mapped == MAP_FAILED ? -1 : 0, "mmap");
  if (data_ != nullptr) munmap(data_, size_);
  data_ = static_cast<std::byte*>(mapped);
  size_ = bytes;
  return data_;
}

void SharedMemory::discard_all_pages() const { discard_pages(data_, size_); }

void discard_pages(std::byte* shared, int64_t bytes) {
  constexpr int64_t kMaxRetainedBytes = 16 << 20;
  if (bytes <= kMaxRetainedBytes) return;
  const size_t page = getpagesize();
  void* start = shared;
  size_t remaining_bytes = bytes;
  std::align(page, page, start, remaining_bytes);
  madvise(start, remaining_bytes / page * page, MADV_REMOVE);
}

}  // namespace lanecheck
