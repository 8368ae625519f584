// lanecheck-worker: runs plugins in a separate process, so that a crash or hang does not end the harness.
#include <dlfcn.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <ranges>
#include <thread>

#include "harness/worker/channel.h"
#include "harness/worker/runtime_buffers.h"
#include "harness/worker/timing.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

// A plugin that predates a form would ignore its inputs, so it must list each one that it takes.
std::optional<std::string> find_undeclared_form(const std::string& plugin, const CallSpec& call) {
  if (!call.params.contains("forms")) return std::nullopt;
  void* library =
      dlopen(std::filesystem::absolute(plugin.empty() ? "." : plugin).c_str(), RTLD_NOW | RTLD_NOLOAD);
  const auto* symbol =
      static_cast<const char*>(library != nullptr ? dlsym(library, "lanecheck_forms") : nullptr);
  auto declared_forms = std::string_view(symbol != nullptr ? symbol : "") | std::views::split(',');
  for (const auto form : call.params.get_string("forms") | std::views::split(',')) {
    if (!std::ranges::any_of(declared_forms,
                             [&](const auto& declared) { return std::ranges::equal(declared, form); }))
      return std::string(std::from_range, form);
  }
  return std::nullopt;
}

// The first request must be an OpenRequest.
class WorkerServer {
 public:
  WorkerReply handle_message(const std::string& message) {
    using enum ErrorReply::Kind;
    try {
      return std::visit([this](const auto& request) { return WorkerReply(handle_request(request)); },
                        parse_request(message));
    } catch (const InvalidInputError& error) {
      return ErrorReply{invalid_input, error.what()};
    } catch (const NoDeviceError& error) {
      return ErrorReply{no_device, error.what()};
    } catch (const DeviceUnavailableError& error) {
      return ErrorReply{device_unavailable, error.what(), error.device_count};
    } catch (const std::exception& error) {
      return ErrorReply{kernel_failure, error.what()};
    }
  }

 private:
  DeviceInfo handle_request(const OpenRequest& request) {
    open_request_ = request;
    buffers_.emplace(device_.emplace(request));
    return device_->get_info();
  }

  PlanReply handle_request(const PlanRequest& request) {
    if (const auto form = find_undeclared_form(open_request_.plugin, request.call))
      return {.message =
                  "the call has the form " + *form + ", which the plugin's lanecheck_forms does not list"};
    std::byte* host_copy = memory_.map_bytes(request.call.get_byte_count());
    return device_->plan_call(request.call, get_buffer_addresses(request.call, host_copy));
  }

  RunReply handle_request(const RunRequest& request) {
    return execute_run_request(*buffers_, request, memory_);
  }

  KernelTiming handle_request(const TimeRequest& request) {
    std::optional<Device> baseline_device;
    if (request.baseline) {
      const DeviceInfo info = device_->get_info();
      baseline_device.emplace(OpenRequest{open_request_.library_directory, info.backend,
                                          request.baseline->plugin, info.target, open_request_.ordinal});
    }
    return measure_launch_times(request, *device_, baseline_device ? &*baseline_device : nullptr,
                                memory_.map_bytes(request.call.get_byte_count()));
  }

  SharedMemory memory_{kWorkerMemory};
  OpenRequest open_request_;
  std::optional<Device> device_;
  std::optional<RuntimeBuffers> buffers_;
};

[[noreturn]] void serve_requests() {
  // Exits when the harness closes the socket, even if a kernel hangs.
  std::thread([] {
    pollfd socket{kWorkerSocket, POLLRDHUP, 0};
    while (poll(&socket, 1, -1) <= 0) {
    }
    _exit(0);
  }).detach();

  const Channel channel(kWorkerSocket);
  WorkerServer server;
  while (const std::optional<std::string> message = channel.receive_line()) {
    const WorkerReply reply = server.handle_message(*message);
    std::fflush(nullptr);  // a kernel's printf output
    channel.send_line(serialize_reply(reply));
  }
  _exit(0);
}

}  // namespace
}  // namespace lanecheck

int main() {  // NOLINT(bugprone-exception-escape): the harness reports the abort
  lanecheck::serve_requests();
}
