#include "reference/tensor/strided_layout.h"

#include <cstring>

namespace lanecheck {

Shape make_dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

StridedLayout::StridedLayout(Shape shape, Shape strides)
    : shape_(std::move(shape)), strides_(std::move(strides)), outer_axis_count_(shape_.size()) {
  while (outer_axis_count_ > 0 &&
         (strides_[outer_axis_count_ - 1] == run_length_ || shape_[outer_axis_count_ - 1] == 1))
    run_length_ *= shape_[--outer_axis_count_];
}

int64_t StridedLayout::get_offset(int64_t index) const {
  int64_t offset = index % run_length_;
  index /= run_length_;
  for (size_t axis = outer_axis_count_; axis-- > 0; index /= shape_[axis])
    offset += index % shape_[axis] * strides_[axis];
  return offset;
}

int64_t StridedLayout::get_extent() const {
  const int64_t count = count_elements(shape_);
  return count == 0 ? 0 : get_offset(count - 1) + 1;
}

void StridedLayout::store_tensor(const Tensor& source, std::byte* memory) const {
  const int64_t element_bytes = source.get_element_size();
  for (const Range& range : source.get_resident_ranges()) {
    for_each_run(range, [&](int64_t index, int64_t offset, int64_t count) {
      std::memcpy(memory + offset * element_bytes, source.get_address(index), count * element_bytes);
    });
  }
}

void StridedLayout::load_tensor(const std::byte* memory, const Tensor& destination) const {
  const int64_t element_bytes = destination.get_element_size();
  for (const Range& range : destination.get_resident_ranges()) {
    for_each_run(range, [&](int64_t index, int64_t offset, int64_t count) {
      std::memcpy(destination.get_address(index), memory + offset * element_bytes, count * element_bytes);
    });
  }
}

Tensor StridedLayout::view_or_copy_tensor(DType dtype, std::byte* memory) const {
  if (is_dense() && count_elements(shape_) > 0)
    return Tensor::wrap_storage(dtype, shape_, {std::shared_ptr<void>(), memory});
  Tensor tensor(dtype, shape_);
  load_tensor(memory, tensor);
  return tensor;
}

}  // namespace lanecheck
