// Records what each thread of a launch's block (0, 0, 0) loads, stores and receives from other threads.
#pragma once

#include <unordered_map>
#include <vector>

#include "reference/emulator/core/events.h"

namespace lanecheck::emulator {

// Consecutive elements along a tensor's last axis.
struct ElementRun {
  const MappedTensor* tensor;
  int64_t first_index;  // Row-major.
  int64_t count;
  LocationId location;
};

struct LoggedThread {
  std::vector<ElementRun> loads;
  std::vector<ElementRun> stores;
  // Distinct threads, in the order of first use.
  std::vector<int> shuffle_sources;
  std::vector<int> shared_memory_sources;
};

struct LoggedLaunch {
  LocationId location;
  LaunchConfig config;
  std::vector<LoggedThread> threads;
};

class LaneLog final : public Observer {
 public:
  const std::vector<LoggedLaunch>& get_launches() const { return launches_; }

 private:
  bool observes_accesses(AddressSpace /*space*/, bool /*is_writable*/) const override { return true; }
  void handle_block_begin(BlockContext& block) override;
  void handle_access(BlockContext& block, const MemoryAccess& access) override;
  void handle_collective(BlockContext& block, const Collective& collective) override;

  void log_shared_access(const MemoryAccess& access, Address address, int thread);
  void log_global_access(const TensorMap& tensors, const MemoryAccess& access, Address address, int thread);

  bool is_block_logged_ = false;
  std::vector<LoggedLaunch> launches_;
  std::unordered_map<Address, int> shared_writers_;  // By byte.
};

}  // namespace lanecheck::emulator
