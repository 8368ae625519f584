#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "reference/numerics/dtype.h"

namespace lanecheck {

using Shape = std::vector<int64_t>;

int64_t count_elements(const Shape& shape);
std::string format_shape(const Shape& shape);  // "(2, 3)"
Shape unravel_index(int64_t index, const Shape& shape);

struct Range {
  int64_t begin;
  int64_t end;
  int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// Sorted, with ranges that touch or overlap joined.
std::vector<Range> merge_ranges(std::vector<Range> ranges);

// A dense row-major array, addressed by flat element index. Copies share their storage. Elements that are
// narrower than a byte are packed, starting at the low bits.
class Tensor {
 public:
  Tensor() = default;
  Tensor(DType dtype, Shape shape);  // zeroed

  // Only the elements in `resident_ranges` are allocated. The rest is reserved address space, so a cache can
  // span gigabytes.
  static Tensor make_sparse(DType dtype, Shape shape, std::vector<Range> resident_ranges);
  // Shares ownership of `storage`, such as a file mapping. Every element is resident.
  static Tensor wrap_storage(DType dtype, Shape shape, std::shared_ptr<std::byte> storage);
  static Tensor make_from_integers(DType dtype, Shape shape, const std::vector<int64_t>& values);
  static Tensor make_from_floats(DType dtype, Shape shape, const std::vector<float>& values);

  // The same elements in memory that the caller keeps alive.
  Tensor view_memory(std::byte* memory) const;
  Tensor make_zeros_like(DType dtype) const;
  Tensor make_copy() const;
  Tensor view_with_shape(Shape shape) const;
  Tensor view_with_dtype(DType new_dtype) const;

  DType get_dtype() const { return dtype_; }
  const Shape& get_shape() const { return shape_; }
  int get_rank() const { return static_cast<int>(shape_.size()); }
  int64_t get_dim(int axis) const { return shape_.at(axis < 0 ? get_rank() + axis : axis); }
  int64_t size() const { return size_; }
  // In bytes. Throws std::logic_error for a type that is narrower than a byte.
  int64_t get_element_size() const {
    return element_bits_ % 8 == 0 ? element_bits_ / 8 : get_element_bytes(dtype_);
  }
  int64_t get_byte_count() const { return count_storage_bytes(dtype_, size_); }
  const std::vector<Range>& get_resident_ranges() const { return resident_ranges_; }
  explicit operator bool() const { return data_ != nullptr; }

  // The byte that contains the first bit of the element.
  std::byte* get_address(int64_t index) const { return data_.get() + (index * element_bits_ >> 3); }
  template <class T>
  T* get_data() const {
    return reinterpret_cast<T*>(data_.get());
  }

  uint64_t get_bits(int64_t index) const;
  void set_bits(int64_t index, uint64_t bits) const;
  int64_t get_integer(int64_t index) const;  // of an int32 or int64 tensor
  double get_value(int64_t index) const;

 private:
  Tensor(DType dtype, Shape shape, std::vector<Range> resident_ranges);

  DType dtype_ = DType::f32;
  Shape shape_;
  int64_t size_ = 0;
  int64_t element_bits_ = 0;
  std::vector<Range> resident_ranges_;
  std::shared_ptr<std::byte> data_;
};

// For a written element: −0 differs from +0, and any NaN equals any other.
bool is_as_expected(const Tensor& actual, const Tensor& expected, int64_t index);

using Tensors = std::map<std::string, Tensor>;

}  // namespace lanecheck
