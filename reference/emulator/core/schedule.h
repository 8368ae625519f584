// The pseudo-random order of blocks, waves and lanes. A block's order does not depend on the other blocks.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <random>
#include <vector>

#include "reference/emulator/core/types.h"

namespace lanecheck::emulator {

class BlockSchedule {
 public:
  std::vector<int> wave_order;
  std::vector<int> lane_order;
  uint64_t random_state = 0;

  // Reverses both orders at random, so that any two threads run in both orders within one launch.
  void reorder();
};

class GridSchedule {
 public:
  GridSchedule(std::mt19937_64& random_engine, const LaunchConfig& config, int wave_size);

  Index3 get_group_size() const { return group_size_; }
  uint64_t get_group_count() const { return group_count_; }
  Index3 get_first_block(uint64_t sequence) const;
  void reset_block_schedule(uint64_t sequence, BlockSchedule& schedule) const;

  // For blocks that wait for each other. After the pseudo-random order comes the ascending one, in which GPUs
  // start blocks, and then one group of all blocks, if they could be resident on a GPU together.
  bool has_fallback_order() const;
  void select_fallback_order();

 private:
  Index3 group_size_;
  Index3 grid_;  // In groups.
  uint64_t group_count_;
  uint64_t group_stride_;
  uint64_t first_group_;
  bool is_ascending_ = false;
  bool fits_on_device_;
  BlockSchedule initial_schedule_;
};

// Hands the sequence numbers of blocks to threads in ascending order.
class BlockQueue {
 public:
  explicit BlockQueue(uint64_t block_count) : block_count_(block_count), end_(block_count) {}

  uint64_t get_block_count() const { return block_count_; }
  std::optional<uint64_t> start_block();
  void finish_block(uint64_t sequence);
  void wait_for_earlier_blocks(uint64_t sequence);
  // Starts no further block.
  void cancel();

 private:
  std::mutex mutex_;
  std::condition_variable block_finished_;
  std::vector<uint64_t> running_;  // Ascending.
  const uint64_t block_count_;
  uint64_t next_ = 0;
  uint64_t end_;
};

}  // namespace lanecheck::emulator
