#pragma once

#include "reference/tensor/tensor.h"

namespace lanecheck {

// The elements of a tensor that a call writes: those at flat index row offset + column offset, for every row
// and column. Every cache layout has this form, with one row per token. Models and oracles therefore produce
// a compact (rows, columns) array, and need neither to know the layout nor to copy a cache.
class Footprint {
 public:
  Footprint() = default;
  Footprint(std::vector<int64_t> row_offsets, const std::vector<int64_t>& columns);
  Footprint(std::vector<int64_t> row_offsets, std::vector<Range> column_runs);

  // Every element of a tensor, with a row per entry of its first axis.
  static Footprint make_full_footprint(const Shape& shape);

  const std::vector<int64_t>& get_row_offsets() const { return row_offsets_; }
  Shape get_shape() const { return {std::ssize(row_offsets_), column_count_}; }
  int64_t size() const { return std::ssize(row_offsets_) * column_count_; }

  // The flat index in the tensor of an element of the compact array.
  int64_t get_flat_index(int64_t compact_index) const;

  // Calls visit(compact index, flat index, count) for each segment that is contiguous in both.
  template <class Visit>
  void for_each_run(Visit visit) const {
    int64_t compact_offset = 0;
    for (const int64_t row : row_offsets_) {
      for (const Range& run : runs_) {
        visit(compact_offset, row + run.begin, run.size());
        compact_offset += run.size();
      }
    }
  }

  Tensor gather_elements(const Tensor& tensor) const;
  void scatter_elements(const Tensor& values, const Tensor& tensor) const;

 private:
  std::vector<int64_t> row_offsets_;
  std::vector<Range> runs_;
  int64_t column_count_ = 0;
};

}  // namespace lanecheck
