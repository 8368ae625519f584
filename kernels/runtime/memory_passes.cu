#include "kernels/runtime/memory_passes.h"

#include "kernels/common/divisor.h"
#include "kernels/device/device.h"

namespace lanecheck::runtime {
namespace {

constexpr int kThreadCount = 256;
constexpr int64_t kVectorBytes = sizeof(uint4);
// Several loads in flight per thread hide the memory's latency.
constexpr int kDeepVectorsPerThread = 4;
// Below this, spreading the work over more multiprocessors matters more.
constexpr int64_t kDeepPassBytes = 4 << 20;

// Keeps the compiler from removing the loads as dead code.
constexpr uint32_t kUnlikelyDigest = 0x9e3779b9;
__device__ volatile uint32_t digest_sink;

device::LaunchShape make_launch_shape(int64_t bytes, int vectors_per_thread, void* stream) {
  const int64_t block_bytes = kVectorBytes * kThreadCount * vectors_per_thread;
  const int64_t block_count = bytes > 0 ? kernels::ceil_div(bytes, block_bytes) : 1;
  return {.grid = dim3(block_count), .block = dim3(kThreadCount), .stream = stream};
}

template <int VectorsPerThread>
__device__ __forceinline__ int64_t get_vector_index(int step) {
  return (int64_t{blockIdx.x} * VectorsPerThread + step) * kThreadCount + threadIdx.x;
}

uint32_t repeat_pattern(uint16_t pattern) { return pattern * 0x00010001U; }

__global__ void __launch_bounds__(kThreadCount) fill(uint4* memory, int64_t vector_count, uint32_t word) {
#pragma unroll
  for (int step = 0; step < kDeepVectorsPerThread; ++step) {
    const int64_t i = get_vector_index<kDeepVectorsPerThread>(step);
    if (i < vector_count) memory[i] = make_uint4(word, word, word, word);
  }
}

__global__ void __launch_bounds__(kThreadCount)
    scan(const uint4* memory, int64_t vector_count, uint32_t word, unsigned long long* first_change) {
#pragma unroll
  for (int step = 0; step < kDeepVectorsPerThread; ++step) {
    const int64_t i = get_vector_index<kDeepVectorsPerThread>(step);
    if (i >= vector_count) return;
    const uint4 actual = memory[i];
    const uint32_t changes[] = {actual.x ^ word, actual.y ^ word, actual.z ^ word, actual.w ^ word};
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      if (changes[part] == 0) continue;
      const int byte_in_word = (changes[part] & 0xffff) != 0 ? 0 : 2;
      const unsigned long long offset = i * kVectorBytes + 4 * part + byte_in_word;
      atomicMin(first_change, offset);
      return;
    }
  }
}

template <int VectorsPerThread>
__global__ void __launch_bounds__(kThreadCount)
    stream_vectors(const uint4* source, int64_t read_count, uint4* destination, int64_t write_count) {
  uint4 loaded[VectorsPerThread];
#pragma unroll
  for (int step = 0; step < VectorsPerThread; ++step) {
    const int64_t i = get_vector_index<VectorsPerThread>(step);
    loaded[step] = i < read_count ? __ldg(source + i) : make_uint4(0, 0, 0, 0);
  }
  uint32_t digest = 0;
#pragma unroll
  for (int step = 0; step < VectorsPerThread; ++step) {
    const int64_t i = get_vector_index<VectorsPerThread>(step);
    if (i < write_count) destination[i] = loaded[step];
    digest ^= loaded[step].x ^ loaded[step].y ^ loaded[step].z ^ loaded[step].w;
  }
  if (digest == kUnlikelyDigest) digest_sink = digest;
}

}  // namespace

void enqueue_fill(void* memory, int64_t bytes, uint16_t pattern, void* stream) {
  device::launch(fill, make_launch_shape(bytes, kDeepVectorsPerThread, stream), static_cast<uint4*>(memory),
                 bytes / kVectorBytes, repeat_pattern(pattern));
}

void enqueue_scan(const void* memory, int64_t bytes, uint16_t pattern, unsigned long long* first_change,
                  void* stream) {
  device::launch(scan, make_launch_shape(bytes, kDeepVectorsPerThread, stream),
                 static_cast<const uint4*>(memory), bytes / kVectorBytes, repeat_pattern(pattern),
                 first_change);
}

void enqueue_stream_bytes(const void* source, int64_t read_bytes, void* destination, int64_t write_bytes,
                          void* stream) {
  const int64_t bytes = max(read_bytes, write_bytes);
  const bool is_deep_pass = bytes >= kDeepPassBytes;
  device::launch(is_deep_pass ? stream_vectors<kDeepVectorsPerThread> : stream_vectors<1>,
                 make_launch_shape(bytes, is_deep_pass ? kDeepVectorsPerThread : 1, stream),
                 static_cast<const uint4*>(source), read_bytes / kVectorBytes,
                 static_cast<uint4*>(destination), write_bytes / kVectorBytes);
}

}  // namespace lanecheck::runtime
