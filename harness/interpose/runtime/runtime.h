// The state of the substitute runtime. Work runs when it is enqueued, unless its stream is capturing. This
// directory has CUDA's names and types, and is also linked into the substitute for HIP.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "harness/interpose/allocations.h"
#include "harness/interpose/code_registry.h"
#include "harness/interpose/cuda_abi.h"
#include "reference/error.h"

// Defines the variant of a function that nvcc's `--default-stream per-thread` selects.
#define LANECHECK_CUDA_ALIAS(name, suffix) \
  LANECHECK_CUDA_API [[gnu::alias(#name)]] decltype(name) name##suffix

namespace lanecheck::interpose {

// For messages.
struct RuntimeNames {
  std::string_view prefix;  // Of its functions.
  std::string_view library;
  std::string_view linking_advice;  // For a plugin.
};

// Each library defines it.
extern const RuntimeNames kRuntimeNames;

// "hipMalloc" for "cudaMalloc", in the substitute for HIP.
std::string format_function_name(std::string_view cuda_function);

// Thrown inside run_api_call, which returns the code.
struct ApiError {
  Error code;
};

inline void require_api(bool condition, Error code = Error::InvalidValue) {
  if (!condition) throw ApiError{code};
}

inline void require_success(Error code) { require_api(code == Error::Success, code); }

// Rows of bytes to copy, or to fill if `source` is null.
struct Transfer {
  std::byte* destination;
  size_t destination_pitch;
  const std::byte* source;
  size_t source_pitch;
  size_t row_bytes;
  size_t row_count = 1;
  uint8_t fill_value = 0;
};

void run_transfer(const Transfer& transfer);

struct KernelCall {
  RegisteredBinary* binary;
  std::string kernel;
  emulator::LaunchConfig config;
  std::string arguments;
};

// What differs between a program under `lanecheck run`, a plugin under `verify`, and a library under
// emulate_gpu.
class Host {
 public:
  virtual ~Host() = default;

  virtual const Target& get_target() const = 0;
  virtual int get_multiprocessor_count() const = 0;

  virtual void launch_kernel(const KernelCall& call, StreamHandle stream) = 0;
  virtual void enqueue_transfer(const Transfer& transfer, StreamHandle stream) = 0;
  // False if the memory and the graph belong to the harness or to PyTorch.
  virtual bool owns_memory() const = 0;
  // False if kernels run in another instance of their module, which has its own variables.
  virtual bool uses_registered_modules() const { return true; }
  // The message for a call that one of these two rules out.
  virtual std::string format_resource_refusal(const std::string& function) const {
    return function + " is not emulated";
  }
  // Precedes a call that waits for the stream.
  virtual void check_synchronization(const char* function) const = 0;
  // For what the emulator cannot do. It need not return.
  virtual void report_refusal(const std::string& message) = 0;

  void require_own_resources(const char* function) const {
    if (!owns_memory()) throw InvalidInputError(format_resource_refusal(format_function_name(function)));
  }
};

using Graph = std::vector<std::function<void()>>;

struct StreamCapture {
  StreamHandle origin;
  Graph graph{};
  CaptureStatus status = CaptureStatus::active;
};

struct Stream {
  uint32_t flags = 0;
  int32_t priority = 0;
  std::shared_ptr<StreamCapture> capture{};

  CaptureStatus get_capture_status() const { return capture ? capture->status : CaptureStatus::none; }
};

struct Event {
  uint32_t flags = 0;
  std::optional<std::chrono::steady_clock::time_point> time{};
  std::shared_ptr<StreamCapture> capture{};  // Of the stream in which it was last recorded.
};

// Owns objects whose addresses are the program's handles.
template <class Object>
class HandleTable {
 public:
  void* add_object(Object object) {
    auto owner = std::make_shared<Object>(std::move(object));
    return objects_.emplace(owner.get(), owner).first->first;
  }
  const std::shared_ptr<Object>& get_object(void* handle) const {
    const auto entry = objects_.find(handle);
    require_api(entry != objects_.end(), Error::InvalidResourceHandle);
    return entry->second;
  }
  void remove_object(void* handle) { require_api(objects_.erase(handle) == 1, Error::InvalidResourceHandle); }

 private:
  std::map<void*, std::shared_ptr<Object>> objects_;
};

// Use it only inside run_api_call.
struct Runtime {
  CodeRegistry code;
  AllocationTable allocations;
  HandleTable<Stream> streams;
  HandleTable<Event> events;
  HandleTable<Graph> graphs;
  Error sticky_error = Error::Success;  // After a failed assertion or a hang, as on a GPU.
  std::unique_ptr<Host> host;           // A program's is created on first use.

  Host& get_host();
  const Target& get_target() { return get_host().get_target(); }
  emulator::engine::Module& get_module(RegisteredBinary* binary) { return binary->get_module(get_target()); }

  RegisteredSymbol& get_kernel(const void* function);
  Stream& get_stream(StreamHandle handle);
  void enqueue_operation(StreamHandle handle, std::function<void()> operation);
  // For a call that waits for the stream.
  void synchronize_stream(const char* function, StreamHandle handle);
};

// Runs `body` under the runtime's lock, and converts its exceptions to the calling thread's last error.
Error run_api_call(const std::function<void(Runtime&)>& body) noexcept;

template <class Value>
Error store_result(Value* destination, Value value) {
  return run_api_call([&](Runtime& /*runtime*/) {
    require_api(destination != nullptr);
    *destination = value;
  });
}

// The body of a function that is not emulated.
Error refuse_function(const char* name);

// Prints a finding about a host call, and throws ApiError.
[[noreturn]] void throw_api_finding(const std::string& message, Error code);

std::unique_ptr<Host> create_program_host(Runtime& runtime);

// The API functions that other files call.
LANECHECK_CUDA_API Error cudaGetLastError();
LANECHECK_CUDA_API const char* cudaGetErrorName(Error error);
LANECHECK_CUDA_API const char* cudaGetErrorString(Error error);
LANECHECK_CUDA_API Error cudaDeviceGetAttribute(int* value, int attribute, int device);
LANECHECK_CUDA_API Error cudaGetDeviceProperties(DeviceProperties* properties, int device);
LANECHECK_CUDA_API Error cudaFuncGetAttributes(FunctionAttributes* attributes, const void* function);
LANECHECK_CUDA_API Error cudaPointerGetAttributes(PointerAttributes* attributes, void* pointer);
LANECHECK_CUDA_API Error cudaMemcpyAsync(void* destination, const void* source, size_t bytes, CopyKind kind,
                                         StreamHandle stream);
LANECHECK_CUDA_API Error cudaLaunchKernel(const void* function, Dim3 grid, Dim3 block, void** arguments,
                                          size_t shared_bytes, StreamHandle stream);

}  // namespace lanecheck::interpose
