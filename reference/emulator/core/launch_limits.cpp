#include "reference/emulator/core/launch_limits.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "reference/emulator/core/geometry.h"

namespace lanecheck::emulator {
namespace {

constexpr uint64_t kMaxGridX = INT32_MAX;
constexpr uint64_t kMaxGridYz = 65535;
constexpr uint64_t kMaxClusterBlocks = 16;  // With the non-portable opt-in.
constexpr uint64_t kNvidiaMaxBlockZ = 64;
constexpr uint64_t kNvidiaDefaultSharedBytes = 48 * 1024;
constexpr uint64_t kAmdMaxGridThreadsX = UINT32_MAX;
constexpr uint64_t kUnlimited = UINT64_MAX;

struct Limit {
  const char* quantity;
  uint64_t requested;
  uint64_t maximum;
};

}  // namespace

std::optional<std::string> find_exceeded_limit(const LaunchConfig& config, const Target& target,
                                               uint64_t static_shared_bytes) {
  const uint64_t shared_bytes = config.dynamic_shared_bytes + static_shared_bytes;
  const Index3 grid = config.grid;
  const Index3 block = config.block;
  if (std::min({grid.x, grid.y, grid.z, block.x, block.y, block.z}) == 0) {
    return fmt::format("a grid of {} x {} x {} blocks of {} x {} x {} threads is empty", grid.x, grid.y,
                       grid.z, block.x, block.y, block.z);
  }
  const Index3 cluster = config.cluster;
  if (count_elements(cluster) == 0 || grid.x % cluster.x != 0 || grid.y % cluster.y != 0 ||
      grid.z % cluster.z != 0) {
    return fmt::format("a cluster of {} x {} x {} blocks does not divide the grid of {} x {} x {}", cluster.x,
                       cluster.y, cluster.z, grid.x, grid.y, grid.z);
  }
  const bool is_nvidia = target.vendor == Vendor::nvidia;
  const auto limits = std::to_array<Limit>({
      {"blocks along x", grid.x, kMaxGridX},
      {"blocks along y", grid.y, kMaxGridYz},
      {"blocks along z", grid.z, kMaxGridYz},
      {"blocks per cluster", count_elements(cluster), kMaxClusterBlocks},
      {"threads along z", block.z, is_nvidia ? kNvidiaMaxBlockZ : kMaxBlockThreads},
      {"threads along x or y of a block", std::max(block.x, block.y), kMaxBlockThreads},
      {"threads per block", count_elements(block), kMaxBlockThreads},
      {"threads along x of the grid", uint64_t{grid.x} * block.x,
       is_nvidia ? kUnlimited : kAmdMaxGridThreadsX},
      {"bytes of shared memory", shared_bytes, static_cast<uint64_t>(target.shared_memory_bytes)},
      {"bytes of shared memory without opting in", shared_bytes,
       is_nvidia && !config.shared_opt_in ? kNvidiaDefaultSharedBytes : kUnlimited},
      {"bytes of static shared memory", static_shared_bytes,
       is_nvidia ? kNvidiaDefaultSharedBytes : kUnlimited},
  });
  for (const Limit& limit : limits) {
    if (limit.requested > limit.maximum) {
      return fmt::format("the launch requests {} {}; the limit on {} is {}", limit.requested, limit.quantity,
                         target.name, limit.maximum);
    }
  }
  return std::nullopt;
}

}  // namespace lanecheck::emulator
