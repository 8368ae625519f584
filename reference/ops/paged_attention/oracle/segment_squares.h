#pragma once

#include <vector>

#include "reference/ops/paged_attention/oracle/matrix.h"

namespace lanecheck::attention_oracle {

// Σ (sum of a segment)², maximised over segment lengths of 1, 2, 4, ... tiles.
class SegmentSquares {
 public:
  explicit SegmentSquares(Matrix zeros) : zeros_(std::move(zeros)) {}

  // An empty `sum` stands for zeros, here and in Level::unpaired.
  void add_tile(Matrix sum) {
    for (size_t level = 0;; ++level) {
      if (level == levels_.size()) levels_.push_back({zeros_, {}});
      Matrix& unpaired = levels_[level].unpaired;
      if (sum.size() > 0) levels_[level].squares += sum.square();
      if ((tile_count_ >> level) % 2 == 0) {
        unpaired = std::move(sum);
        break;
      }
      if (sum.size() == 0) {
        sum = std::move(unpaired);
      } else if (unpaired.size() > 0) {
        sum += unpaired;
      }
    }
    ++tile_count_;
  }
  void add_zero_tile() { add_tile({}); }

  const Matrix& get_single_tile_squares() const { return levels_.empty() ? zeros_ : levels_.front().squares; }

  Matrix compute_maximum() const {
    Matrix maximum = zeros_;
    Matrix remainder = zeros_;  // the last segment, which is incomplete
    for (size_t level = 0; level < levels_.size(); ++level) {
      maximum = maximum.max(levels_[level].squares + remainder.square());
      if ((tile_count_ >> level) % 2 != 0 && levels_[level].unpaired.size() > 0)
        remainder += levels_[level].unpaired;
    }
    return maximum.max(remainder.square());
  }

 private:
  struct Level {
    Matrix squares;
    Matrix unpaired;
  };

  Matrix zeros_;
  std::vector<Level> levels_;
  int64_t tile_count_ = 0;
};

}  // namespace lanecheck::attention_oracle
