#include "golden/files/hdf5_channel.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "reference/error.h"

namespace lanecheck {
namespace {

constexpr int kSendFlags = MSG_DONTWAIT | MSG_NOSIGNAL;

struct FrameHeader {
  Hdf5Channel::Status status;
  uint64_t payload_bytes;
};

// One byte of data, with room for one descriptor as ancillary data.
struct DescriptorMessage {
  char data = 0;
  iovec data_vector{&data, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{nullptr, 0, &data_vector, 1, control.data(), control.size(), 0};
};

}  // namespace

size_t Hdf5Channel::retry_transfer(short poll_events, const std::function<ssize_t()>& transfer) const {
  while (true) {
    const ssize_t count = transfer();
    if (count > 0) return count;
    if (count == 0 || (errno != EAGAIN && errno != EINTR)) throw ChannelClosedError();
    pollfd request{socket_.get(), poll_events, 0};
    if (poll(&request, 1, /*timeout=*/50) <= 0) on_wait_();
  }
}

void Hdf5Channel::send_bytes(const void* source, size_t byte_count) const {
  for (size_t transferred_bytes = 0; transferred_bytes < byte_count;) {
    transferred_bytes += retry_transfer(POLLOUT, [&] {
      return send(socket_.get(), static_cast<const char*>(source) + transferred_bytes,
                  byte_count - transferred_bytes, kSendFlags);
    });
  }
}

void Hdf5Channel::receive_bytes(void* destination, size_t byte_count) const {
  for (size_t transferred_bytes = 0; transferred_bytes < byte_count;) {
    transferred_bytes += retry_transfer(POLLIN, [&] {
      return recv(socket_.get(), static_cast<char*>(destination) + transferred_bytes,
                  byte_count - transferred_bytes, MSG_DONTWAIT);
    });
  }
}

void Hdf5Channel::send_frame(Status status, std::string_view payload) const {
  const FrameHeader header{status, payload.size()};
  std::string frame(reinterpret_cast<const char*>(&header), sizeof header);
  frame += payload;
  send_bytes(frame.data(), frame.size());
}

std::string Hdf5Channel::receive_frame() const {
  FrameHeader header{};
  receive_bytes(&header, sizeof header);
  std::string payload(header.payload_bytes, '\0');
  receive_bytes(payload.data(), payload.size());
  if (header.status == Status::invalid_input) throw InvalidInputError(payload);
  if (header.status != Status::ok) throw EnvironmentError(payload);
  return payload;
}

void Hdf5Channel::send_descriptor(int descriptor) const {
  DescriptorMessage message;
  auto* control = reinterpret_cast<cmsghdr*>(message.control.data());
  control->cmsg_len = CMSG_LEN(sizeof descriptor);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(control), &descriptor, sizeof descriptor);
  retry_transfer(POLLOUT, [&] { return sendmsg(socket_.get(), &message.header, kSendFlags); });
}

FileDescriptor Hdf5Channel::receive_descriptor() const {
  DescriptorMessage message;
  retry_transfer(POLLIN, [&] { return recvmsg(socket_.get(), &message.header, MSG_DONTWAIT); });
  cmsghdr* control = CMSG_FIRSTHDR(&message.header);
  if (control == nullptr) throw EnvironmentError("lanecheck-hdf5 did not receive the file descriptor");
  int descriptor = -1;
  std::memcpy(&descriptor, CMSG_DATA(control), sizeof descriptor);
  return FileDescriptor(descriptor);
}

}  // namespace lanecheck
