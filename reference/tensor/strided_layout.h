#pragma once

#include <algorithm>

#include "reference/tensor/tensor.h"

namespace lanecheck {

Shape make_dense_strides(const Shape& shape);

// The memory layout of a tensor that may have padding. Strides are in elements.
class StridedLayout {
 public:
  StridedLayout(Shape shape, Shape strides);

  const Shape& get_shape() const { return shape_; }
  const Shape& get_strides() const { return strides_; }
  bool is_dense() const { return outer_axis_count_ == 0; }
  int64_t get_offset(int64_t index) const;
  int64_t get_extent() const;  // one past the last element's offset

  // Calls visit(index, offset, count) for each segment of `range` that is contiguous in memory.
  template <class Visit>
  void for_each_run(Range range, Visit visit) const {
    for (int64_t index = range.begin; index < range.end;) {
      const int64_t count = std::min(run_length_ - index % run_length_, range.end - index);
      visit(index, get_offset(index), count);
      index += count;
    }
  }

  void store_tensor(const Tensor& source, std::byte* memory) const;
  void load_tensor(const std::byte* memory, const Tensor& destination) const;

  // The tensor in `memory`, which is used in place if it is dense and must then outlive the result.
  Tensor view_or_copy_tensor(DType dtype, std::byte* memory) const;

 private:
  Shape shape_;
  Shape strides_;
  size_t outer_axis_count_;  // the axes after these are dense
  int64_t run_length_ = 1;
};

}  // namespace lanecheck
