// lc_runtime for the lane emulator. Launches run synchronously, so the stream needs no state.
#include <algorithm>
#include <bit>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>

#include "kernels/plugin.h"
#include "kernels/runtime/error_string.h"
#include "kernels/runtime/memory_passes.h"
#include "kernels/runtime/sparse_memory.h"
#include "reference/emulator/emulator.h"
#include "reference/emulator/source/launch_api.h"
#include "reference/error.h"

namespace lanecheck::runtime {
namespace {

// Small, so that a grid-stride loop that is sized by it iterates several times even in small cases.
constexpr int kMultiprocessorCount = 8;
constexpr int64_t kMemoryBytes = int64_t{256} << 30;
constexpr int64_t kMaxReusedBytes = int64_t{16} << 20;

struct Allocation {
  std::unique_ptr<SparseMemory> memory;
  int64_t bytes;
};

struct AllocationOffset {
  SparseMemory& memory;
  int64_t offset;
};

// The functions of lc_runtime take no context, so its state is process-wide.
std::unique_ptr<emulator::Emulator> current_emulator;
char stream_handle;                           // Its address differs from the default stream's, which is null.
std::map<uintptr_t, Allocation> allocations;  // By address.
// By capacity. Reusing one avoids its page faults.
std::multimap<int64_t, std::unique_ptr<SparseMemory>> free_allocations;

AllocationOffset find_allocation(const void* device, int64_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(device);
  const auto next = allocations.upper_bound(address);
  require(next != allocations.begin(), "{} is not emulated device memory", device);
  const auto& [start, allocation] = *std::prev(next);
  const auto offset = static_cast<int64_t>(address - start);
  require(bytes >= 0 && offset <= allocation.bytes - bytes, "{} bytes at {} are not within one allocation",
          bytes, device);
  return {*allocation.memory, offset};
}

void map_device_range(const void* device, int64_t bytes) {
  if (bytes == 0) return;
  const AllocationOffset location = find_allocation(device, bytes);
  location.memory.map_pages(location.offset, bytes);
}

AllocationOffset find_aligned_allocation(const void* device, int64_t bytes) {
  const AllocationOffset location = find_allocation(device, bytes);
  require((location.offset | bytes) % 256 == 0, "fill and scan take multiples of 256 bytes, not {} at {}",
          bytes, device);
  return location;
}

emulator::Emulator& get_emulator() {
  require(current_emulator != nullptr, "the emulator was used before a target was opened");
  return *current_emulator;
}

// One by default, since the harness runs a worker process per core.
int read_thread_count() {
  const char* variable = std::getenv("LANECHECK_EMULATOR_THREADS");
  const std::string_view text = variable != nullptr ? variable : "1";
  int thread_count = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), thread_count);
  require(error == std::errc{} && end == text.end() && thread_count >= 1,
          "LANECHECK_EMULATOR_THREADS must be a positive integer, not '{}'", text);
  return thread_count;
}

void open_device(const char* target_name, lc_device* device, void** stream) {
  require(target_name != nullptr, "the emulator needs a target");
  const Target& target = find_target(target_name);
  const int thread_count = read_thread_count();
  current_emulator = std::make_unique<emulator::Emulator>(target, thread_count);
  emulator::set_current_device(&current_emulator->get_device());
  std::snprintf(device->name, sizeof device->name, "emulated %s", target_name);
  std::snprintf(device->target, sizeof device->target, "%s", target_name);
  device->wave_size = target.wave_size;
  device->multiprocessors = kMultiprocessorCount;
  device->shared_memory_bytes = target.shared_memory_bytes;
  device->memory_bytes = kMemoryBytes;
  device->device_count = 1;
  *stream = &stream_handle;
}

void allocate_memory(int64_t bytes, void** address) {
  require(bytes >= 0 && bytes <= kMemoryBytes, "cannot allocate {} bytes", bytes);
  const auto capacity =
      static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(bytes, SparseMemory::get_page_size())));
  auto free_allocation = free_allocations.extract(capacity);
  auto memory =
      free_allocation ? std::move(free_allocation.mapped()) : std::make_unique<SparseMemory>(capacity);
  *address = memory->get_data();
  allocations[reinterpret_cast<uintptr_t>(*address)] = {std::move(memory), bytes};
}

void release_memory(void* address) {
  if (address == nullptr) return;
  auto node = allocations.extract(reinterpret_cast<uintptr_t>(address));
  require(!node.empty(), "{} is not an allocation", address);
  std::unique_ptr<SparseMemory>& memory = node.mapped().memory;
  const int64_t capacity = memory->get_capacity();
  if (capacity > kMaxReusedBytes) return;
  memory->clear();
  free_allocations.emplace(capacity, std::move(memory));
}

void upload_bytes(void* device, const void* host, int64_t bytes) {
  map_device_range(device, bytes);
  std::memcpy(device, host, bytes);
}

void download_bytes(void* host, const void* device, int64_t bytes) {
  map_device_range(device, bytes);
  std::memcpy(host, device, bytes);
}

void fill_memory(void* device, int64_t bytes, uint16_t pattern) {
  const AllocationOffset location = find_aligned_allocation(device, bytes);
  location.memory.fill(location.offset, bytes, pattern);
}

void scan_memory(const void* device, int64_t bytes, uint16_t pattern, int64_t* first_change) {
  const AllocationOffset location = find_aligned_allocation(device, bytes);
  *first_change = location.memory.find_first_change(location.offset, bytes, pattern);
}

void synchronize_device() {
  if (const auto failure = get_emulator().get_device().take_launch_error())
    throw std::runtime_error("a launch failed: " + *failure);
}

void begin_capture() { get_emulator().get_device().begin_capture(); }
void end_capture() { get_emulator().get_device().end_capture(); }

void replay_graph(double* seconds) {
  const auto start = std::chrono::steady_clock::now();
  get_emulator().get_device().replay_graph();
  *seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  synchronize_device();
}

void stream_bytes(const void* source, int64_t read_bytes, void* destination, int64_t write_bytes) {
  map_device_range(source, read_bytes);
  map_device_range(destination, write_bytes);
  enqueue_stream_bytes(source, read_bytes, destination, write_bytes, &stream_handle);
}

emulator::PageState map_page(emulator::Address address) {
  const auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return emulator::PageState::unallocated;
  const auto& [start, allocation] = *std::prev(next);
  if (address - start >= static_cast<uintptr_t>(allocation.bytes)) return emulator::PageState::unallocated;
  return allocation.memory->map_pages(address - start, 1) ? emulator::PageState::unused
                                                          : emulator::PageState::in_use;
}

void begin_case(const lc_emulation* settings) {
  emulator::MemoryDescription memory{.map_page = map_page};
  const auto append_tensors = [&](const lc_tensor* tensors, int count, bool is_writable) {
    for (const lc_tensor& tensor : std::span(tensors, count)) {
      memory.tensors.push_back({tensor.name,
                                reinterpret_cast<uintptr_t>(tensor.data),
                                get_element_bytes(static_cast<DType>(tensor.dtype)),
                                {tensor.shape, tensor.shape + tensor.rank},
                                {tensor.strides, tensor.strides + tensor.rank},
                                is_writable});
    }
  };
  append_tensors(settings->inputs, settings->input_count, /*is_writable=*/false);
  append_tensors(settings->outputs, settings->output_count, /*is_writable=*/true);
  get_emulator().begin_case({settings->schedule_seed, settings->log_lanes != 0, memory, settings->question});
}

const char* get_lane_report() {
  static std::string report;
  report = get_emulator().serialize_report();
  return report.c_str();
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
    .emulate = begin_case,
    .lane_report = get_lane_report,
};

}  // namespace
}  // namespace lanecheck::runtime

const lc_runtime* lanecheck_runtime() { return &lanecheck::runtime::kRuntime; }
