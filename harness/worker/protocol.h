// The messages between the harness and its worker process. Each is one line of JSON on a socket, and the
// tensors are in shared memory.
#pragma once

#include <optional>
#include <string_view>
#include <variant>

#include "harness/worker/emulator_report.h"
#include "harness/worker/shadow_protocol.h"
#include "reference/error.h"
#include "reference/ops/params.h"
#include "reference/tensor/tensor.h"

namespace lanecheck {

// The descriptors that the worker inherits.
constexpr int kWorkerSocket = 3;
constexpr int kWorkerMemory = 4;

// The backend, its driver or its GPU is absent, as opposed to present and failing.
struct NoDeviceError : EnvironmentError {
  using EnvironmentError::EnvironmentError;
};

// One GPU fails to start. Another GPU of the machine may be usable.
struct DeviceUnavailableError : EnvironmentError {
  DeviceUnavailableError(const std::string& message, int count)
      : EnvironmentError(message), device_count(count) {}

  int device_count;  // 0 if the driver failed before it counted the GPUs
};

// One device allocation. Sizes and offsets are in bytes.
struct BufferSpec {
  std::string name;
  int64_t offset = 0;  // in shared memory
  int64_t size = 0;
  uint16_t poison = 0;
  std::vector<Range> mirrored;  // copied to and from the host; the rest is filled and scanned on the device
};

struct TensorSpec {
  std::string name;
  DType dtype = DType::f32;
  Shape shape;
  Shape strides;
  size_t buffer = 0;
  int64_t offset = 0;  // bytes into the buffer
};

struct CallSpec {
  std::string op;
  Params params;
  std::vector<BufferSpec> buffers;
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;
  std::vector<TensorSpec> workspace;  // at most one

  int64_t get_byte_count() const { return buffers.empty() ? 0 : buffers.back().offset + buffers.back().size; }
};

struct OpenRequest {
  std::string library_directory;
  std::string backend;     // empty for the plugin's backend
  std::string plugin;      // empty for the built-in kernels
  std::string target;      // for the emulator
  int ordinal = 0;         // of the GPU
  bool is_traced = false;  // selects the emulator's build of the built-in kernels
};

struct DeviceInfo {
  std::string backend;
  std::string name;
  std::string target;
  int64_t memory_bytes = 0;
  int device_count = 1;
  int64_t shared_memory_bytes = 0;

  // The backend for which its plugins are built.
  std::string get_plugin_backend() const {
    return backend == "ptx" ? "cuda" : backend == "amdgcn" ? "hip" : backend;
  }
  bool emulates_compiled_code() const { return get_plugin_backend() != backend; }
  bool is_emulated() const { return backend == "emu" || emulates_compiled_code(); }
};

struct PlanRequest {
  CallSpec call;
};

struct PlanReply {
  bool is_supported = false;
  std::string recipe{};
  std::string message{};
  int64_t workspace_bytes = 0;
};

enum class LaunchMode {
  direct,
  capture,  // captures the launch as a graph, and replays it
  replay,   // replays the graph of the previous request
};

struct RunSettings {
  LaunchMode mode = LaunchMode::direct;
  bool keep_buffers = false;  // for the next request; nothing is downloaded
  // The rest is for the emulator.
  uint64_t schedule_seed = 0;
  bool log_lanes = false;
  std::optional<SliceRequest> slice_request{};
  std::optional<ShadowRequest> shadow_request{};
};

struct RunRequest {
  CallSpec call;
  RunSettings settings;
};

struct RunReply {
  std::string kernel;
  // By buffer name, the offset of the first changed byte outside the mirrored ranges.
  std::map<std::string, int64_t> unmirrored_writes{};
  std::optional<EmulatorReport> emulator_report{};
  std::optional<ShadowReply> shadow_reply{};  // absent unless the device emulates compiled kernels
};

// A second build of the kernels. Its call differs from the first one's only in the workspace.
struct BaselineBuild {
  std::string plugin;
  CallSpec call;
};

struct TimeRequest {
  CallSpec call;
  int64_t read_bytes = 0;
  int64_t written_bytes = 0;
  std::optional<BaselineBuild> baseline{};
};

// The ratios are the timed build's seconds over the baseline build's.
struct BaselineTiming {
  double seconds = 0;
  double median_ratio = 0;
  double min_ratio = 0;
  double max_ratio = 0;
};

// Seconds per launch.
struct KernelTiming {
  double seconds = 0;
  std::optional<double> copy_seconds{};  // of a copy-only kernel with the same traffic
  std::optional<BaselineTiming> baseline{};
};

struct ErrorReply {
  enum class Kind { kernel_failure, invalid_input, no_device, device_unavailable };

  Kind kind = Kind::kernel_failure;
  std::string message;
  int device_count = 0;  // for device_unavailable
};

using WorkerRequest = std::variant<OpenRequest, PlanRequest, RunRequest, TimeRequest>;
using WorkerReply = std::variant<DeviceInfo, PlanReply, RunReply, KernelTiming, ErrorReply>;

std::string serialize_request(const WorkerRequest& request);
WorkerRequest parse_request(std::string_view text);

std::string serialize_reply(const WorkerReply& reply);
// Returns nullopt if `text` is not a reply, as when the worker has crashed.
std::optional<WorkerReply> parse_reply(std::string_view text);

// The JSON of lc_emulation::question and lc_runtime::lane_report.
std::string serialize_slice_request(const SliceRequest& request);
EmulatorReport parse_emulator_report(std::string_view text);

}  // namespace lanecheck
