// The vocabulary that the emulator shares with kernels compiled for the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace lanecheck::emulator {

using LaneMask = uint64_t;

constexpr LaneMask kAllLanes = ~LaneMask{0};
// The result of an invalid operation. Repeated, it is NaN in f64, f32, f16, bf16 and the OCP FP8 formats.
constexpr unsigned char kPoisonByte = 0xff;

// What a host stores in memory that it allocates without initialising: see fill_uninitialised. It is NaN in
// f64, f32, f16 and bf16, and long enough that 8-bit data does not contain it by chance.
constexpr uint64_t kUninitialisedPattern = 0xfff5'7fa3'ffc9'7fb7;

// The pattern's byte at a host address.
inline std::byte get_uninitialised_byte(const std::byte* pointer) {
  return static_cast<std::byte>(kUninitialisedPattern >> reinterpret_cast<uintptr_t>(pointer) % 8 * 8);
}

inline void fill_uninitialised(void* memory, size_t bytes) {
  auto* next = static_cast<std::byte*>(memory);
  std::byte* const end = next + bytes;
  for (; next != end && reinterpret_cast<uintptr_t>(next) % 8 != 0; ++next)
    *next = get_uninitialised_byte(next);
  for (; end - next >= 8; next += 8) std::memcpy(next, &kUninitialisedPattern, 8);
  for (; next != end; ++next) *next = get_uninitialised_byte(next);
}

struct Index3 {
  unsigned x, y, z;
};

struct LaunchConfig {
  Index3 grid{1, 1, 1};
  Index3 block{1, 1, 1};
  size_t dynamic_shared_bytes = 0;
  bool shared_opt_in = false;  // Without it, NVIDIA's GPUs limit a block to 48 KiB.
  Index3 cluster{1, 1, 1};     // In blocks. It divides `grid`.
};

enum class FenceScope { block, device };
enum class ShuffleMode { index, butterfly, up, down };

}  // namespace lanecheck::emulator
