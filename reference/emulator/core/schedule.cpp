#include "reference/emulator/core/schedule.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "reference/emulator/core/geometry.h"
#include "reference/emulator/core/hash.h"

namespace lanecheck::emulator {
namespace {

// std::shuffle's result differs between standard libraries.
std::vector<int> make_permutation(std::mt19937_64& random_engine, int size) {
  std::vector<int> order(size);
  for (int i = 0; i < size; ++i) {
    order[i] = i;
    std::swap(order[i], order[random_engine() % (i + 1)]);
  }
  return order;
}

// SplitMix64, which unlike mt19937_64 is cheap to seed for each block.
uint64_t draw_random_bits(uint64_t& state) { return mix_bits(state += kGoldenRatio); }

// The limits are those of an H100.
bool can_be_resident(const LaunchConfig& config, uint64_t threads_per_block) {
  constexpr uint64_t kMultiprocessorCount = 132;
  constexpr uint64_t kMaxResidentBlocks = 32;
  constexpr uint64_t kMaxResidentThreads = 2048;
  constexpr uint64_t kSharedBytes = uint64_t{228} << 10;
  const uint64_t blocks_per_multiprocessor =
      std::min({kMaxResidentBlocks, kMaxResidentThreads / threads_per_block,
                kSharedBytes / std::max<uint64_t>(config.dynamic_shared_bytes, 1)});
  const uint64_t block_count = count_elements(config.grid);
  return block_count <= kMultiprocessorCount * blocks_per_multiprocessor &&
         block_count * threads_per_block <= kMaxGroupThreads;
}

}  // namespace

void BlockSchedule::reorder() {
  if (draw_random_bits(random_state) % 2 != 0) return;
  std::ranges::reverse(wave_order);
  std::ranges::reverse(lane_order);
}

GridSchedule::GridSchedule(std::mt19937_64& random_engine, const LaunchConfig& config, int wave_size)
    : group_size_(config.cluster),
      grid_{config.grid.x / group_size_.x, config.grid.y / group_size_.y, config.grid.z / group_size_.z},
      group_count_(count_elements(grid_)) {
  initial_schedule_.wave_order =
      make_permutation(random_engine, (count_elements(config.block) + wave_size - 1) / wave_size);
  fits_on_device_ = can_be_resident(config, initial_schedule_.wave_order.size() * wave_size);
  initial_schedule_.lane_order = make_permutation(random_engine, wave_size);
  // A stride that is coprime with the count visits every block once.
  group_stride_ = random_engine() % group_count_;
  while (std::gcd(group_stride_, group_count_) != 1) ++group_stride_;
  first_group_ = random_engine() % group_count_;
  initial_schedule_.random_state = random_engine();
}

Index3 GridSchedule::get_first_block(uint64_t sequence) const {
  const Index3 group =
      unflatten_index(grid_, (__uint128_t{sequence} * group_stride_ + first_group_) % group_count_);
  return {group.x * group_size_.x, group.y * group_size_.y, group.z * group_size_.z};
}

bool GridSchedule::has_fallback_order() const {
  return group_count_ > 1 && (!is_ascending_ || fits_on_device_);
}

void GridSchedule::select_fallback_order() {
  group_stride_ = 1;
  first_group_ = 0;
  if (!std::exchange(is_ascending_, true)) return;
  group_size_ = {grid_.x * group_size_.x, grid_.y * group_size_.y, grid_.z * group_size_.z};
  grid_ = {1, 1, 1};
  group_count_ = 1;
}

void GridSchedule::reset_block_schedule(uint64_t sequence, BlockSchedule& schedule) const {
  schedule = initial_schedule_;
  schedule.random_state += sequence;
}

std::optional<uint64_t> BlockQueue::start_block() {
  const std::scoped_lock lock(mutex_);
  if (next_ == end_) return std::nullopt;
  return running_.emplace_back(next_++);
}

void BlockQueue::finish_block(uint64_t sequence) {
  const std::scoped_lock lock(mutex_);
  std::erase(running_, sequence);
  block_finished_.notify_all();
}

void BlockQueue::wait_for_earlier_blocks(uint64_t sequence) {
  std::unique_lock lock(mutex_);
  block_finished_.wait(lock, [&] { return running_.front() == sequence; });
}

void BlockQueue::cancel() {
  const std::scoped_lock lock(mutex_);
  end_ = next_;
}

}  // namespace lanecheck::emulator
