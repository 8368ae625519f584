// lc_runtime for a real GPU.
#include <algorithm>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>

#include "kernels/device/gpu_api.h"
#include "kernels/plugin.h"
#include "kernels/runtime/error_string.h"
#include "kernels/runtime/memory_passes.h"

namespace lanecheck::runtime {
namespace {

using namespace lanecheck::device;

// These are never released.
struct Handles {
  GPU(Stream_t) stream;
  GPU(GraphExec_t) graph;
  GPU(Event_t) start;
  GPU(Event_t) stop;
  unsigned long long* first_change;
};

Handles gpu;

// The last error covers the launches that a user's plugin makes on its own.
GPU(Error_t) take_launch_failure() {
  record_launch_status(GPU(GetLastError)());
  return std::exchange(launch_failure, GPU(Success));
}

void throw_on_error(GPU(Error_t) status, const std::string& failure) {
  if (status == GPU(Success)) return;
  std::ignore = take_launch_failure();  // Otherwise the next launch would report it.
  throw std::runtime_error(failure + ": " + GPU(GetErrorString)(status));
}

// Distinguishes a missing GPU or driver from one that fails.
bool is_gpu_absent(GPU(Error_t) status) {
  int driver_version = 0;
  return status == GPU(ErrorNoDevice) || status == GPU(ErrorInvalidDevice) ||
         GPU(DriverGetVersion)(&driver_version) != GPU(Success) || driver_version == 0;
}

// Otherwise every launch would fail, and device::fits() would return false for every kernel.
void require_compatible_code(const DeviceProperties& properties) {
  enqueue_fill(nullptr, 0, 0, gpu.stream);
  throw_on_error(take_launch_failure(), std::string("this lanecheck cannot launch on ") +
                                            get_target_name(properties) +
                                            "; build it on this machine, or for that architecture");
}

void open_device(const char* /*target*/, lc_device* device, void** stream) {
  int count = 0;
  const GPU(Error_t) count_status = GPU(GetDeviceCount)(&count);
  throw_on_error(count_status, is_gpu_absent(count_status)
                                   ? std::string("no usable ") + kVendor + " GPU or driver"
                                   : std::string("cannot start the ") + kVendor + " driver");
  device->device_count = count;  // Also if this GPU is busy, so that the harness can try the others.
  throw_on_error(GPU(SetDevice)(device->ordinal), "cannot select the GPU");
  DeviceProperties properties{};
  throw_on_error(GPU(GetDeviceProperties)(&properties, device->ordinal), "cannot query the GPU");
  if (gpu.stream == nullptr) {
    throw_on_error(GPU(Malloc)(&gpu.first_change, sizeof *gpu.first_change), "cannot start the GPU");
    throw_on_error(GPU(EventCreate)(&gpu.start), "cannot create an event");
    throw_on_error(GPU(EventCreate)(&gpu.stop), "cannot create an event");
    // A blocking stream, so that a launch on the default stream is ordered with it, and fails under capture.
    throw_on_error(GPU(StreamCreate)(&gpu.stream), "cannot create a stream");
  }
  require_compatible_code(properties);
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  throw_on_error(GPU(MemGetInfo)(&free_bytes, &total_bytes), "cannot query the GPU's memory");
  int shared_bytes = 0;
  throw_on_error(GPU(DeviceGetAttribute)(&shared_bytes, kSharedMemoryLimit, device->ordinal),
                 "cannot query the GPU");

  std::snprintf(device->name, sizeof device->name, "%s", properties.name);
  std::snprintf(device->target, sizeof device->target, "%s", get_target_name(properties).c_str());
  device->wave_size = properties.warpSize;
  device->multiprocessors = properties.multiProcessorCount;
  device->shared_memory_bytes = shared_bytes;
  device->memory_bytes = free_bytes;
  *stream = gpu.stream;
}

void check_launches() { throw_on_error(take_launch_failure(), "a launch failed"); }

void synchronize_stream() { throw_on_error(GPU(StreamSynchronize)(gpu.stream), "a kernel failed"); }

// Waits for every stream, since a plugin may have used another.
void synchronize_device() {
  const GPU(Error_t) launch_status = take_launch_failure();
  throw_on_error(GPU(DeviceSynchronize)(), "a kernel failed");
  throw_on_error(launch_status, "a launch failed");
}

void allocate_memory(int64_t bytes, void** address) {
  throw_on_error(GPU(Malloc)(address, std::max<int64_t>(bytes, 1)),
                 "cannot allocate " + std::to_string(bytes) + " bytes");
}

void release_memory(void* address) { throw_on_error(GPU(Free)(address), "cannot release memory"); }

// Both copies wait, so that the caller may reuse its buffer at once.
void upload_bytes(void* device, const void* host, int64_t bytes) {
  throw_on_error(GPU(MemcpyAsync)(device, host, bytes, GPU(MemcpyHostToDevice), gpu.stream), "cannot upload");
  synchronize_stream();
}

void download_bytes(void* host, const void* device, int64_t bytes) {
  throw_on_error(GPU(MemcpyAsync)(host, device, bytes, GPU(MemcpyDeviceToHost), gpu.stream),
                 "cannot download");
  synchronize_stream();
}

void fill_memory(void* device, int64_t bytes, uint16_t pattern) {
  enqueue_fill(device, bytes, pattern, gpu.stream);
  check_launches();
}

void scan_memory(const void* device, int64_t bytes, uint16_t pattern, int64_t* first_change) {
  // All ones is the maximum offset as an unsigned number, and -1 as a signed one.
  throw_on_error(GPU(MemsetAsync)(gpu.first_change, 0xff, sizeof *gpu.first_change, gpu.stream),
                 "cannot scan");
  enqueue_scan(device, bytes, pattern, gpu.first_change, gpu.stream);
  check_launches();
  download_bytes(first_change, gpu.first_change, sizeof *first_change);
}

void begin_capture() {
  throw_on_error(GPU(StreamBeginCapture)(gpu.stream, GPU(StreamCaptureModeThreadLocal)),
                 "cannot begin graph capture");
}

void end_capture() {
  GPU(Graph_t) captured = nullptr;
  const GPU(Error_t) capture_status = GPU(StreamEndCapture)(gpu.stream, &captured);
  if (gpu.graph != nullptr) {
    throw_on_error(GPU(GraphExecDestroy)(std::exchange(gpu.graph, nullptr)),
                   "cannot release the previous graph");
  }
  throw_on_error(capture_status, "graph capture failed");
  const GPU(Error_t) instantiate_status = GPU(GraphInstantiateWithFlags)(&gpu.graph, captured, 0);
  throw_on_error(GPU(GraphDestroy)(captured), "cannot release the captured graph");
  throw_on_error(instantiate_status, "cannot instantiate the graph");
  throw_on_error(GPU(GraphUpload)(gpu.graph, gpu.stream), "cannot upload the graph");
}

void replay_graph(double* seconds) {
  if (gpu.graph == nullptr) throw std::runtime_error("there is no finished graph to replay");
  throw_on_error(GPU(EventRecord)(gpu.start, gpu.stream), "cannot start timing");
  throw_on_error(GPU(GraphLaunch)(gpu.graph, gpu.stream), "cannot launch the graph");
  throw_on_error(GPU(EventRecord)(gpu.stop, gpu.stream), "cannot stop timing");
  synchronize_device();
  float milliseconds = 0;
  throw_on_error(GPU(EventElapsedTime)(&milliseconds, gpu.start, gpu.stop), "cannot time the graph");
  *seconds = milliseconds * 1e-3;
}

void stream_bytes(const void* source, int64_t read_bytes, void* destination, int64_t write_bytes) {
  enqueue_stream_bytes(source, read_bytes, destination, write_bytes, gpu.stream);
  check_launches();
}

constexpr lc_runtime kRuntime{
    .version = LC_VERSION,
    .open = catch_to_error_string<open_device>,
    .allocate = catch_to_error_string<allocate_memory>,
    .release = catch_to_error_string<release_memory>,
    .upload = catch_to_error_string<upload_bytes>,
    .download = catch_to_error_string<download_bytes>,
    .fill = catch_to_error_string<fill_memory>,
    .scan = catch_to_error_string<scan_memory>,
    .synchronize = catch_to_error_string<synchronize_device>,
    .begin_capture = catch_to_error_string<begin_capture>,
    .end_capture = catch_to_error_string<end_capture>,
    .replay = catch_to_error_string<replay_graph>,
    .stream_bytes = catch_to_error_string<stream_bytes>,
    .emulate = nullptr,
    .lane_report = nullptr,
};

}  // namespace
}  // namespace lanecheck::runtime

const lc_runtime* lanecheck_runtime() { return &lanecheck::runtime::kRuntime; }
