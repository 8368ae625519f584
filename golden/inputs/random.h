#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

namespace lanecheck {

// A named stream of Philox bits. It is counter-based, so any part can be drawn on any thread.
class Random {
 public:
  using Block = std::array<uint64_t, 4>;

  Random(uint64_t seed, std::string_view stream);

  Block generate_block(uint64_t index) const;

  int64_t draw_below(int64_t limit);
  // `count` distinct integers below `limit`, in random order.
  std::vector<int64_t> draw_sample(int64_t limit, int64_t count);
  void skip_draws(int64_t count) { draw_count_ += count; }

 private:
  uint64_t seed_;
  uint64_t stream_;
  uint64_t draw_count_ = 0;
};

}  // namespace lanecheck
