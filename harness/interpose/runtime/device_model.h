// The product whose properties the substitute reports for a target. Host code chooses grids from them, so
// they can change a program's bits.
#pragma once

#include <cstdint>

#include "reference/targets/target.h"

namespace lanecheck::interpose {

constexpr int kMaxBlockThreads = 1024;

struct DeviceModel {
  const char* product;
  int multiprocessor_count;  // HIP counts RDNA's workgroup processors.
  int max_multiprocessor_threads;
  int max_multiprocessor_blocks;
  int l2_cache_bytes;
  uint64_t memory_bytes;
  int clock_khz;
  int memory_clock_khz;
  int memory_bus_bits;
};

inline DeviceModel get_device_model(const Target& target) {
  constexpr uint64_t kGiB = uint64_t{1} << 30;
  if (target.vendor == Vendor::amd) {
    if (target.generation >= 0x1200)
      return {"AMD Radeon AI PRO R9700", 32, 2048, 32, 8 << 20, 32 * kGiB, 2'350'000, 1'258'000, 256};
    if (target.generation >= 0x1000)
      return {"AMD Radeon 8060S", 20, 2048, 32, 2 << 20, 96 * kGiB, 2'900'000, 1'000'000, 256};
    if (target.generation >= 0x950)
      return {"AMD Instinct MI355X", 256, 2048, 32, 4 << 20, 288 * kGiB, 2'400'000, 2'000'000, 8192};
    return {"AMD Instinct MI300X", 304, 2048, 32, 4 << 20, 192 * kGiB, 2'100'000, 1'300'000, 8192};
  }
  if (target.generation >= 90)
    return {"NVIDIA H100", 132, 2048, 32, 50 << 20, 80 * kGiB, 1'980'000, 2'619'000, 5120};
  if (target.generation == 89)
    return {"NVIDIA L40S", 142, 1536, 24, 96 << 20, 48 * kGiB, 2'520'000, 9'001'000, 384};
  return {"NVIDIA A100", 108, 2048, 32, 40 << 20, 80 * kGiB, 1'410'000, 1'593'000, 5120};
}

// What a block may use without opting in.
inline int get_default_shared_bytes(const Target& target) {
  return target.vendor == Vendor::amd ? static_cast<int>(target.shared_memory_bytes) : 48 << 10;
}

// What the driver adds to each block.
inline int get_reserved_shared_bytes(const Target& target) {
  return target.vendor == Vendor::amd ? 0 : 1 << 10;
}

}  // namespace lanecheck::interpose
