#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace lanecheck {

// Throws std::system_error if a system call returned -1.
int check_syscall(int result, const char* call);

// Lines of text over a socket, which it owns.
class Channel {
 public:
  explicit Channel(int socket) : socket_(socket) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  // Ignores a closed connection, which the next receive_line() reports.
  void send_line(std::string line) const;
  // Returns false if the socket is not readable within `seconds`.
  bool wait_for_data(double seconds) const;
  // Returns nullopt if the peer has closed the connection.
  std::optional<std::string> receive_line() const;

 private:
  int socket_;
};

// A sparse memory file that both processes map. It owns the descriptor.
class SharedMemory {
 public:
  explicit SharedMemory(int file) : file_(file) {}
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  int get_descriptor() const { return file_; }
  // Maps at least `bytes`. The address is valid until the next call.
  std::byte* map_bytes(int64_t bytes);
  // Releases the physical pages.
  void discard_all_pages() const;

 private:
  int file_;
  std::byte* data_ = nullptr;
  int64_t size_ = 0;
};

// Releases the physical pages of a large range of shared memory. A small range is retained, which saves the
// next case its page faults. In both cases the contents become undefined.
void discard_pages(std::byte* shared, int64_t bytes);

}  // namespace lanecheck
