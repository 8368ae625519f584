// The state that the warps of one block, and the blocks of one cluster, share.
#pragma once

#include <array>
#include <vector>

#include "reference/emulator/engine/warp.h"

namespace lanecheck::emulator::engine {

constexpr int kBarrierCount = 16;

struct NamedBarrier {
  int arrived_warp_count = 0;
  int expected_warp_count = 0;  // 0 for all that have not exited.
  std::vector<Warp*> waiting_warps{};
  // For bar.red.
  uint32_t thread_count = 0;
  uint32_t true_count = 0;
};

struct Cluster {
  std::vector<Block*> blocks{};  // By rank.
  int arrived_warp_count = 0;
  uint32_t phase = 0;
};

struct Block {
  int group_rank = 0;
  unsigned cluster_rank = 0;
  Cluster* cluster = nullptr;
  std::vector<std::byte> shared_memory{};
  int live_warp_count = 0;
  std::array<NamedBarrier, kBarrierCount> barriers{};
};

}  // namespace lanecheck::emulator::engine
