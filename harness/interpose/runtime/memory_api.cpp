// Allocation, copies and module variables. Device memory is host memory.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "harness/interpose/runtime/device_model.h"
#include "harness/interpose/runtime/runtime.h"
#include "reference/error.h"

namespace lanecheck::interpose {
namespace {

constexpr size_t kPatternBytes = 16 << 20;
// Follows each allocation, so that the end of one is not the start of another.
constexpr size_t kGapBytes = 4096;

// Each private mapping of this file reads as uninitialised, and uses memory only where it is written.
int get_pattern_file() {
  static const int descriptor = [] {
    const int file = memfd_create("lanecheck-uninitialised", MFD_CLOEXEC);
    std::vector<uint64_t> words(kPatternBytes / sizeof(uint64_t), emulator::kUninitialisedPattern);
    require_api(file >= 0 && write(file, words.data(), kPatternBytes) == ssize_t{kPatternBytes},
                Error::MemoryAllocation);
    return file;
  }();
  return descriptor;
}

void mark_uninitialised(std::byte* data, size_t bytes) {
  for (; bytes >= kPatternBytes; data += kPatternBytes, bytes -= kPatternBytes) {
    require_api(mmap(data, kPatternBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
                     get_pattern_file(), 0) != MAP_FAILED,
                Error::MemoryAllocation);
  }
  emulator::fill_uninitialised(data, bytes);
}

uint64_t get_free_bytes(Runtime& runtime) {
  uint64_t free_bytes = get_device_model(runtime.get_target()).memory_bytes;
  for (const auto& [address, allocation] : runtime.allocations.get_allocations()) {
    if (allocation.type == MemoryType::device) free_bytes -= allocation.bytes;
  }
  return free_bytes;
}

Error allocate_memory(const char* function, void** pointer, size_t bytes, MemoryType type) {
  return run_api_call([&](Runtime& runtime) {
    runtime.get_host().require_own_resources(function);
    require_api(pointer != nullptr);
    *pointer = nullptr;
    if (bytes == 0) return;
    require_api(bytes <= get_free_bytes(runtime), Error::MemoryAllocation);
    void* data = mmap(nullptr, bytes + kGapBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require_api(data != MAP_FAILED, Error::MemoryAllocation);
    if (type == MemoryType::device) mark_uninitialised(static_cast<std::byte*>(data), bytes);
    runtime.allocations.add_allocation(data, bytes, type);
    *pointer = data;
  });
}

void unmap_allocation(Runtime& runtime, Allocation allocation) {
  if (allocation.type != MemoryType::unregistered) munmap(allocation.data, allocation.bytes + kGapBytes);
  runtime.allocations.remove_allocation(allocation.data);
}

// A graph that captures the call keeps its memory, so that it can run again.
Error free_memory(const char* function, void* pointer, bool is_host_memory, StreamHandle stream = nullptr) {
  return run_api_call([&](Runtime& runtime) {
    if (pointer == nullptr || runtime.get_stream(stream).get_capture_status() != CaptureStatus::none) return;
    const Allocation* allocation = runtime.allocations.find_allocation(pointer);
    if (allocation == nullptr || allocation->data != pointer ||
        allocation->type == MemoryType::unregistered ||
        (allocation->type == MemoryType::host) != is_host_memory) {
      throw_api_finding(
          fmt::format("{}: {} is not the start of a live {} allocation", format_function_name(function),
                      pointer, is_host_memory ? "host" : "device"),
          Error::InvalidValue);
    }
    unmap_allocation(runtime, *allocation);
  });
}

std::span<std::byte> get_symbol_bytes(Runtime& runtime, const void* symbol) {
  if (!runtime.get_host().uses_registered_modules())
    throw InvalidInputError(runtime.get_host().format_resource_refusal("a device variable"));
  const auto entry = runtime.code.variables.find(symbol);
  require_api(entry != runtime.code.variables.end(), Error::InvalidSymbol);
  return runtime.get_module(entry->second.binary).get_variable(entry->second.name);
}

// The variables whose addresses the program has. Copies may use them as device memory.
std::map<const std::byte*, size_t> exposed_variables;

// Ordinary host memory cannot be checked.
void check_range(const Runtime& runtime, const char* function, const char* role, const std::byte* start,
                 size_t bytes, bool is_on_device) {
  const Allocation* allocation = runtime.allocations.find_allocation(start);
  if (allocation != nullptr && allocation->type != MemoryType::unregistered) {
    const auto offset = static_cast<size_t>(start - allocation->data);
    if (bytes <= allocation->bytes - offset) return;
    throw_api_finding(fmt::format("{}: the {} is {} bytes at {}[{}], but the allocation has {} bytes",
                                  format_function_name(function), role, bytes, allocation->format_name(),
                                  offset, allocation->bytes),
                      Error::InvalidValue);
  }
  const auto contains_range = [&](const auto& variable) {
    return start >= variable.first && start + bytes <= variable.first + variable.second;
  };
  if (is_on_device && allocation == nullptr && std::ranges::none_of(exposed_variables, contains_range)) {
    throw_api_finding(fmt::format("{}: the {} {} is not in device memory", format_function_name(function),
                                  role, fmt::ptr(start)),
                      Error::InvalidValue);
  }
}

Error transfer_memory(const char* function, const Transfer& transfer, CopyKind kind, StreamHandle stream,
                      bool is_fill = false) {
  return run_api_call([&](Runtime& runtime) {
    using enum CopyKind;
    require_api(kind >= host_to_host && kind <= inferred, Error::InvalidMemcpyDirection);
    if (transfer.row_bytes == 0 || transfer.row_count == 0) return;
    require_api(transfer.destination != nullptr && (is_fill || transfer.source != nullptr));
    require_api(transfer.row_bytes <= transfer.destination_pitch &&
                    (is_fill || transfer.row_bytes <= transfer.source_pitch),
                Error::InvalidPitchValue);
    Host& host = runtime.get_host();
    if (kind != device_to_device) host.require_own_resources(function);
    const auto get_extent = [&](size_t pitch) {
      return (transfer.row_count - 1) * pitch + transfer.row_bytes;
    };
    if (host.owns_memory()) {
      check_range(runtime, function, "destination", transfer.destination,
                  get_extent(transfer.destination_pitch), kind == host_to_device || kind == device_to_device);
      if (!is_fill) {
        check_range(runtime, function, "source", transfer.source, get_extent(transfer.source_pitch),
                    kind == device_to_host || kind == device_to_device);
      }
    }
    host.enqueue_transfer(transfer, stream);
  });
}

Error copy_memory(const char* function, void* destination, size_t destination_pitch, const void* source,
                  size_t source_pitch, size_t row_bytes, size_t row_count, CopyKind kind,
                  StreamHandle stream) {
  return transfer_memory(function,
                         {static_cast<std::byte*>(destination), destination_pitch,
                          static_cast<const std::byte*>(source), source_pitch, row_bytes, row_count},
                         kind, stream);
}

Error fill_memory(const char* function, void* destination, size_t pitch, int value, size_t row_bytes,
                  size_t row_count, StreamHandle stream) {
  return transfer_memory(function,
                         {static_cast<std::byte*>(destination), pitch, nullptr, 0, row_bytes, row_count,
                          static_cast<uint8_t>(value)},
                         CopyKind::device_to_device, stream, /*is_fill=*/true);
}

// One of `destination` and `source` is null, and stands for the symbol.
Error copy_symbol(const char* function, const void* symbol, size_t offset, size_t bytes, void* destination,
                  const void* source, StreamHandle stream) {
  return run_api_call([&](Runtime& runtime) {
    const std::span<std::byte> variable = get_symbol_bytes(runtime, symbol);
    if (offset > variable.size() || bytes > variable.size() - offset) {
      throw_api_finding(fmt::format("{}: {} bytes at offset {} exceed a variable of {} bytes",
                                    format_function_name(function), bytes, offset, variable.size()),
                        Error::InvalidValue);
    }
    if (bytes == 0) return;
    const void* buffer = destination != nullptr ? destination : source;
    require_api(buffer != nullptr);
    check_range(runtime, function, "buffer", static_cast<const std::byte*>(buffer), bytes,
                /*is_on_device=*/false);
    if (!runtime.get_host().owns_memory()) runtime.get_host().check_synchronization(function);
    runtime.enqueue_operation(stream, [=] {
      std::memcpy(destination != nullptr ? destination : &variable[offset],
                  source != nullptr ? source : &variable[offset], bytes);
    });
  });
}

}  // namespace

LANECHECK_CUDA_API Error cudaMalloc(void** pointer, size_t bytes) {
  return allocate_memory(__func__, pointer, bytes, MemoryType::device);
}
LANECHECK_CUDA_API Error cudaMallocAsync(void** pointer, size_t bytes, StreamHandle /*stream*/) {
  return allocate_memory(__func__, pointer, bytes, MemoryType::device);
}
LANECHECK_CUDA_API Error cudaMallocManaged(void** pointer, size_t bytes, unsigned /*flags*/) {
  return allocate_memory(__func__, pointer, bytes, MemoryType::managed);
}
LANECHECK_CUDA_API Error cudaMallocHost(void** pointer, size_t bytes) {
  return allocate_memory(__func__, pointer, bytes, MemoryType::host);
}
LANECHECK_CUDA_API Error cudaHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) {
  return allocate_memory(__func__, pointer, bytes, MemoryType::host);
}
LANECHECK_CUDA_API Error cudaMallocPitch(void** pointer, size_t* pitch, size_t row_bytes, size_t row_count) {
  constexpr size_t kPitchAlignment = 512;
  *pitch = (row_bytes + kPitchAlignment - 1) / kPitchAlignment * kPitchAlignment;
  size_t bytes = 0;
  if (__builtin_mul_overflow(*pitch, row_count, &bytes)) bytes = SIZE_MAX;
  return allocate_memory(__func__, pointer, bytes, MemoryType::device);
}

LANECHECK_CUDA_API Error cudaFree(void* pointer) { return free_memory(__func__, pointer, false); }
LANECHECK_CUDA_API Error cudaFreeHost(void* pointer) { return free_memory(__func__, pointer, true); }
LANECHECK_CUDA_API Error cudaFreeAsync(void* pointer, StreamHandle stream) {
  return free_memory(__func__, pointer, false, stream);
}

// Registered memory has the type `unregistered` in the table, since the program owns it.
LANECHECK_CUDA_API Error cudaHostRegister(void* pointer, size_t bytes, unsigned /*flags*/) {
  return run_api_call([&](Runtime& runtime) {
    runtime.get_host().require_own_resources("cudaHostRegister");
    require_api(pointer != nullptr && bytes > 0);
    require_api(runtime.allocations.find_allocation(pointer) == nullptr, Error::HostMemoryAlreadyRegistered);
    runtime.allocations.add_allocation(pointer, bytes, MemoryType::unregistered);
  });
}

LANECHECK_CUDA_API Error cudaHostUnregister(void* pointer) {
  return run_api_call([&](Runtime& runtime) {
    const Allocation* allocation = runtime.allocations.find_allocation(pointer);
    require_api(allocation != nullptr && allocation->type == MemoryType::unregistered,
                Error::HostMemoryNotRegistered);
    unmap_allocation(runtime, *allocation);
  });
}

LANECHECK_CUDA_API Error cudaHostGetDevicePointer(void** device_pointer, void* pointer, unsigned /*flags*/) {
  return run_api_call([&](const Runtime& runtime) {
    require_api(device_pointer != nullptr && runtime.allocations.find_allocation(pointer) != nullptr);
    *device_pointer = pointer;
  });
}

LANECHECK_CUDA_API Error cudaPointerGetAttributes(PointerAttributes* attributes, void* pointer) {
  return run_api_call([&](Runtime& runtime) {
    runtime.get_host().require_own_resources("cudaPointerGetAttributes");
    require_api(attributes != nullptr);
    constexpr int kNoDevice = -2;
    *attributes = {MemoryType::unregistered, kNoDevice, nullptr, pointer, {}};
    const Allocation* allocation = runtime.allocations.find_allocation(pointer);
    if (allocation == nullptr) return;
    const MemoryType type =
        allocation->type == MemoryType::unregistered ? MemoryType::host : allocation->type;
    *attributes = {type, 0, pointer, type == MemoryType::device ? nullptr : pointer, {}};
  });
}

LANECHECK_CUDA_API Error cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  return run_api_call([&](Runtime& runtime) {
    if (free_bytes != nullptr) *free_bytes = get_free_bytes(runtime);
    if (total_bytes != nullptr) *total_bytes = get_device_model(runtime.get_target()).memory_bytes;
  });
}

LANECHECK_CUDA_API Error cudaDeviceReset() {
  return run_api_call([](Runtime& runtime) {
    runtime.get_host().require_own_resources("cudaDeviceReset");
    const auto& allocations = runtime.allocations.get_allocations();
    while (!allocations.empty()) unmap_allocation(runtime, allocations.begin()->second);
    runtime.sticky_error = Error::Success;
  });
}

LANECHECK_CUDA_API Error cudaMemcpy(void* destination, const void* source, size_t bytes, CopyKind kind) {
  return copy_memory(__func__, destination, bytes, source, bytes, bytes, 1, kind, nullptr);
}
LANECHECK_CUDA_API Error cudaMemcpyAsync(void* destination, const void* source, size_t bytes, CopyKind kind,
                                         StreamHandle stream) {
  return copy_memory(__func__, destination, bytes, source, bytes, bytes, 1, kind, stream);
}
LANECHECK_CUDA_API Error cudaMemcpy2D(void* destination, size_t destination_pitch, const void* source,
                                      size_t source_pitch, size_t row_bytes, size_t row_count,
                                      CopyKind kind) {
  return copy_memory(__func__, destination, destination_pitch, source, source_pitch, row_bytes, row_count,
                     kind, nullptr);
}
LANECHECK_CUDA_API Error cudaMemcpy2DAsync(void* destination, size_t destination_pitch, const void* source,
                                           size_t source_pitch, size_t row_bytes, size_t row_count,
                                           CopyKind kind, StreamHandle stream) {
  return copy_memory(__func__, destination, destination_pitch, source, source_pitch, row_bytes, row_count,
                     kind, stream);
}

LANECHECK_CUDA_API Error cudaMemset(void* destination, int value, size_t bytes) {
  return fill_memory(__func__, destination, bytes, value, bytes, 1, nullptr);
}
LANECHECK_CUDA_API Error cudaMemsetAsync(void* destination, int value, size_t bytes, StreamHandle stream) {
  return fill_memory(__func__, destination, bytes, value, bytes, 1, stream);
}
LANECHECK_CUDA_API Error cudaMemset2D(void* destination, size_t pitch, int value, size_t row_bytes,
                                      size_t row_count) {
  return fill_memory(__func__, destination, pitch, value, row_bytes, row_count, nullptr);
}
LANECHECK_CUDA_API Error cudaMemset2DAsync(void* destination, size_t pitch, int value, size_t row_bytes,
                                           size_t row_count, StreamHandle stream) {
  return fill_memory(__func__, destination, pitch, value, row_bytes, row_count, stream);
}

LANECHECK_CUDA_API Error cudaMemcpyToSymbol(const void* symbol, const void* source, size_t bytes,
                                            size_t offset, CopyKind /*kind*/) {
  return copy_symbol(__func__, symbol, offset, bytes, nullptr, source, nullptr);
}
LANECHECK_CUDA_API Error cudaMemcpyToSymbolAsync(const void* symbol, const void* source, size_t bytes,
                                                 size_t offset, CopyKind /*kind*/, StreamHandle stream) {
  return copy_symbol(__func__, symbol, offset, bytes, nullptr, source, stream);
}
LANECHECK_CUDA_API Error cudaMemcpyFromSymbol(void* destination, const void* symbol, size_t bytes,
                                              size_t offset, CopyKind /*kind*/) {
  return copy_symbol(__func__, symbol, offset, bytes, destination, nullptr, nullptr);
}
LANECHECK_CUDA_API Error cudaMemcpyFromSymbolAsync(void* destination, const void* symbol, size_t bytes,
                                                   size_t offset, CopyKind /*kind*/, StreamHandle stream) {
  return copy_symbol(__func__, symbol, offset, bytes, destination, nullptr, stream);
}

LANECHECK_CUDA_API Error cudaGetSymbolAddress(void** pointer, const void* symbol) {
  return run_api_call([&](Runtime& runtime) {
    require_api(pointer != nullptr);
    const std::span<std::byte> variable = get_symbol_bytes(runtime, symbol);
    exposed_variables[variable.data()] = variable.size();
    *pointer = variable.data();
  });
}

LANECHECK_CUDA_API Error cudaGetSymbolSize(size_t* bytes, const void* symbol) {
  return run_api_call([&](Runtime& runtime) {
    require_api(bytes != nullptr);
    *bytes = get_symbol_bytes(runtime, symbol).size();
  });
}

// These only tune performance.
LANECHECK_CUDA_API Error cudaMemAdvise() { return Error::Success; }
LANECHECK_CUDA_API Error cudaMemPrefetchAsync() { return Error::Success; }
LANECHECK_CUDA_API Error cudaStreamAttachMemAsync() { return Error::Success; }

LANECHECK_CUDA_ALIAS(cudaMallocAsync, _ptsz);
LANECHECK_CUDA_ALIAS(cudaFreeAsync, _ptsz);
LANECHECK_CUDA_ALIAS(cudaMemcpy, _ptds);
LANECHECK_CUDA_ALIAS(cudaMemcpyAsync, _ptsz);
LANECHECK_CUDA_ALIAS(cudaMemcpy2D, _ptds);
LANECHECK_CUDA_ALIAS(cudaMemcpy2DAsync, _ptsz);
LANECHECK_CUDA_ALIAS(cudaMemset, _ptds);
LANECHECK_CUDA_ALIAS(cudaMemsetAsync, _ptsz);
LANECHECK_CUDA_ALIAS(cudaMemset2D, _ptds);
LANECHECK_CUDA_ALIAS(cudaMemset2DAsync, _ptsz);
LANECHECK_CUDA_ALIAS(cudaMemcpyToSymbol, _ptds);
LANECHECK_CUDA_ALIAS(cudaMemcpyToSymbolAsync, _ptsz);
LANECHECK_CUDA_ALIAS(cudaMemcpyFromSymbol, _ptds);
LANECHECK_CUDA_ALIAS(cudaMemcpyFromSymbolAsync, _ptsz);
LANECHECK_CUDA_ALIAS(cudaMemPrefetchAsync, _ptsz);
LANECHECK_CUDA_ALIAS(cudaStreamAttachMemAsync, _ptsz);

}  // namespace lanecheck::interpose
