#include "harness/interpose/runtime/runtime.h"

#include <cstring>
#include <mutex>
#include <utility>

#include "harness/interpose/run_log.h"

namespace lanecheck::interpose {
namespace {

thread_local Error last_error = Error::Success;
// A plugin that tests for errors then reports the cause.
thread_local std::string last_refusal;

struct GuardedRuntime {
  std::recursive_mutex mutex;
  Runtime runtime;
};

}  // namespace

std::string format_function_name(std::string_view cuda_function) {
  cuda_function.remove_prefix(std::strlen("cuda"));
  return fmt::format("{}{}", kRuntimeNames.prefix, cuda_function);
}

void run_transfer(const Transfer& transfer) {
  for (size_t row = 0; row < transfer.row_count; ++row) {
    std::byte* destination = transfer.destination + row * transfer.destination_pitch;
    if (transfer.source == nullptr) {
      std::memset(destination, transfer.fill_value, transfer.row_bytes);
    } else {
      std::memmove(destination, transfer.source + row * transfer.source_pitch, transfer.row_bytes);
    }
  }
}

Host& Runtime::get_host() {
  if (host == nullptr) host = create_program_host(*this);
  return *host;
}

RegisteredSymbol& Runtime::get_kernel(const void* function) {
  const auto entry = code.kernels.find(function);
  require_api(entry != code.kernels.end(), Error::InvalidDeviceFunction);
  return entry->second;
}

Stream& Runtime::get_stream(StreamHandle handle) {
  constexpr uintptr_t kPerThreadHandle = 2;  // 0 and 1 are the legacy default stream.
  thread_local Stream default_stream;
  return reinterpret_cast<uintptr_t>(handle) <= kPerThreadHandle ? default_stream
                                                                 : *streams.get_object(handle);
}

void Runtime::enqueue_operation(StreamHandle handle, std::function<void()> operation) {
  require_success(sticky_error);
  const Stream& stream = get_stream(handle);
  const CaptureStatus status = stream.get_capture_status();
  require_api(status != CaptureStatus::invalidated, Error::StreamCaptureInvalidated);
  if (status == CaptureStatus::none) return operation();
  stream.capture->graph.push_back(std::move(operation));
}

void Runtime::synchronize_stream(const char* function, StreamHandle handle) {
  get_host().check_synchronization(function);
  const Stream& stream = get_stream(handle);
  if (stream.get_capture_status() != CaptureStatus::none) {
    stream.capture->status = CaptureStatus::invalidated;
    throw ApiError{Error::StreamCaptureUnsupported};
  }
  require_success(sticky_error);
}

namespace {

// Inlined into two handlers, these make GCC 16 call __tls_get_addr before it has saved the exception's
// selector.
[[gnu::noinline]] Error set_last_error(Error code) { return last_error = code; }
[[gnu::noinline]] const std::string& set_last_refusal(const char* message) { return last_refusal = message; }

}  // namespace

Error run_api_call(const std::function<void(Runtime&)>& body) noexcept {
  // Never destroyed, since the program's destructors may call the runtime.
  static auto* const instance = new GuardedRuntime;  // NOLINT(bugprone-unhandled-exception-at-new)
  const std::scoped_lock lock(instance->mutex);
  try {
    body(instance->runtime);
    return Error::Success;
  } catch (const ApiError& error) {
    return set_last_error(error.code);
  } catch (const std::exception& error) {
    if (instance->runtime.host == nullptr) exit_with_refusal(error.what());
    instance->runtime.host->report_refusal(set_last_refusal(error.what()));
    return set_last_error(Error::NotSupported);
  }
}

Error refuse_function(const char* name) {
  return run_api_call([&](Runtime& /*runtime*/) { throw_invalid_input("{} is not emulated", name); });
}

void throw_api_finding(const std::string& message, Error code) {
  print_message(message);
  log_event(RunEvent::finding);
  throw ApiError{code};
}

LANECHECK_CUDA_API Error cudaPeekAtLastError() {
  run_api_call([](const Runtime& runtime) { require_success(runtime.sticky_error); });
  return last_error;
}

LANECHECK_CUDA_API Error cudaGetLastError() {
  cudaPeekAtLastError();
  return std::exchange(last_error, Error::Success);
}

LANECHECK_CUDA_API const char* cudaGetErrorName(Error error) {
  switch (error) {
    case Error::Success:
      return "cudaSuccess";
#define LANECHECK_RETURN_NAME(name, value, description) \
  case Error::name:                                     \
    return "cudaError" #name;
      LANECHECK_CUDA_ERRORS(LANECHECK_RETURN_NAME)
  }
  return "unrecognized error code";
}

LANECHECK_CUDA_API const char* cudaGetErrorString(Error error) {
  if (error == Error::NotSupported && !last_refusal.empty()) return last_refusal.c_str();
  switch (error) {
    case Error::Success:
      return "no error";
#define LANECHECK_RETURN_DESCRIPTION(name, value, description) \
  case Error::name:                                            \
    return description;
      LANECHECK_CUDA_ERRORS(LANECHECK_RETURN_DESCRIPTION)
  }
  return "unrecognized error code";
}

}  // namespace lanecheck::interpose
