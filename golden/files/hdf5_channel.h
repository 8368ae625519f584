#pragma once

#include <exception>
#include <sstream>

#include "golden/files/hdf5_protocol.h"
#include "reference/process/file_descriptor.h"

namespace lanecheck {

struct ChannelClosedError : std::exception {
  const char* what() const noexcept override { return "the connection to lanecheck-hdf5 is closed"; }
};

// Messages over a stream socket, which it owns. Every function throws ChannelClosedError if the peer has
// exited.
class Hdf5Channel {
 public:
  enum class Status : uint64_t { ok, invalid_input, unavailable };

  // `on_wait` is called at least every 50 ms while the channel blocks, and may throw.
  Hdf5Channel(int socket, void (*on_wait)()) : socket_(socket), on_wait_(on_wait) {}

  template <class Message>
  void send_message(const Message& message) const {
    std::ostringstream stream;
    cereal::BinaryOutputArchive{stream}(message);
    send_frame(Status::ok, stream.view());
  }

  // Throws InvalidInputError or EnvironmentError if the peer sent an error instead.
  template <class Message>
  Message receive_message() const {
    std::istringstream stream(receive_frame());
    Message message{};
    cereal::BinaryInputArchive{stream}(message);
    return message;
  }

  void send_frame(Status status, std::string_view payload) const;
  void send_bytes(const void* source, size_t byte_count) const;
  void receive_bytes(void* destination, size_t byte_count) const;
  void send_descriptor(int descriptor) const;
  FileDescriptor receive_descriptor() const;

 private:
  std::string receive_frame() const;
  // Repeats a non-blocking call until it transfers at least one byte, and returns the count.
  size_t retry_transfer(short poll_events, const std::function<ssize_t()>& transfer) const;

  FileDescriptor socket_;
  void (*on_wait_)();
};

}  // namespace lanecheck
