#include "reference/tensor/tensor.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "reference/error.h"
#include "reference/numerics/convert.h"
#include "reference/numerics/rows.h"
#include "reference/parallel.h"
#include "reference/tensor/storage.h"

namespace lanecheck {

int64_t count_elements(const Shape& shape) {
  constexpr int64_t kMaxElementCount = int64_t{1} << 40;
  int64_t count = 1;
  for (const int64_t dim : shape) {
    if (dim < 0 || __builtin_mul_overflow(count, dim, &count) || count > kMaxElementCount) {
      throw_invalid_input("a tensor of shape {} is beyond the limit of 2^40 elements", format_shape(shape));
    }
  }
  return count;
}

std::string format_shape(const Shape& shape) { return fmt::format("({})", fmt::join(shape, ", ")); }

Shape unravel_index(int64_t index, const Shape& shape) {
  Shape coordinates(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) coordinates[axis] = index % shape[axis];
  return coordinates;
}

std::vector<Range> merge_ranges(std::vector<Range> ranges) {
  std::ranges::sort(ranges, {}, &Range::begin);
  std::vector<Range> result;
  for (const Range& range : ranges) {
    if (range.size() == 0) continue;
    if (result.empty() || range.begin > result.back().end) result.push_back(range);
    result.back().end = std::max(result.back().end, range.end);
  }
  return result;
}

Tensor::Tensor(DType dtype, Shape shape, std::vector<Range> resident_ranges)
    : dtype_(dtype),
      shape_(std::move(shape)),
      size_(count_elements(shape_)),
      element_bits_(get_traits(dtype).bit_width),
      resident_ranges_(merge_ranges(std::move(resident_ranges))),
      data_(allocate_storage(get_byte_count(),
                             resident_ranges_.empty() || resident_ranges_.front().size() != size_)) {}

Tensor::Tensor(DType dtype, Shape shape) {
  const Range full_range{0, count_elements(shape)};
  *this = Tensor(dtype, std::move(shape), {full_range});
}

Tensor Tensor::make_sparse(DType dtype, Shape shape, std::vector<Range> resident_ranges) {
  return {dtype, std::move(shape), std::move(resident_ranges)};
}

Tensor Tensor::wrap_storage(DType dtype, Shape shape, std::shared_ptr<std::byte> storage) {
  Tensor tensor;
  tensor.dtype_ = dtype;
  tensor.size_ = count_elements(shape);
  tensor.shape_ = std::move(shape);
  tensor.element_bits_ = get_traits(dtype).bit_width;
  tensor.resident_ranges_ = merge_ranges({{0, tensor.size_}});
  tensor.data_ = std::move(storage);
  return tensor;
}

Tensor Tensor::make_from_integers(DType dtype, Shape shape, const std::vector<int64_t>& values) {
  Tensor tensor(dtype, std::move(shape));
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.set_bits(i, values.at(i));
  return tensor;
}

Tensor Tensor::make_from_floats(DType dtype, Shape shape, const std::vector<float>& values) {
  Tensor tensor(dtype, std::move(shape));
  if (std::ssize(values) != tensor.size()) throw std::logic_error("values do not fill the shape");
  narrow_row(dtype, values.data(), tensor.get_address(0), tensor.size());
  return tensor;
}

Tensor Tensor::view_memory(std::byte* memory) const {
  Tensor view = *this;
  view.data_ = {std::shared_ptr<void>(), memory};
  return view;
}

Tensor Tensor::make_zeros_like(DType dtype) const {
  // Below this size, huge pages save more time than sparse storage saves memory.
  constexpr int64_t kMinSparseBytes = 8 * kMinPoolBytes;
  if (get_byte_count() < kMinSparseBytes) return {dtype, shape_, resident_ranges_};
  Tensor zeros =
      wrap_storage(dtype, shape_, allocate_storage(count_storage_bytes(dtype, size_), /*is_sparse=*/true));
  zeros.resident_ranges_ = resident_ranges_;
  return zeros;
}

Tensor Tensor::make_copy() const {
  constexpr int64_t kBlockElements = 1 << 24;
  Tensor copy = make_zeros_like(dtype_);
  for (const Range& range : resident_ranges_) {
    for (int64_t begin = range.begin; begin < range.end; begin += kBlockElements) {
      if (begin != range.begin) throw_if_cancelled();
      const int64_t end_offset = count_storage_bytes(dtype_, std::min(begin + kBlockElements, range.end));
      copy_nonzero_pages(copy.get_address(begin), get_address(begin),
                         data_.get() + end_offset - get_address(begin));
    }
  }
  return copy;
}

Tensor Tensor::view_with_shape(Shape shape) const {
  if (count_elements(shape) != size_) throw std::logic_error("reshaping changes the element count");
  Tensor view = *this;
  view.shape_ = std::move(shape);
  return view;
}

Tensor Tensor::view_with_dtype(DType new_dtype) const {
  Tensor view = *this;
  view.dtype_ = new_dtype;
  view.element_bits_ = get_traits(new_dtype).bit_width;
  if (view.element_bits_ == element_bits_) return view;

  // Between bytes and the pairs of 4-bit codes that they hold, the last axis changes.
  const auto convert_count = [&](int64_t count) { return count * element_bits_ / view.element_bits_; };
  if (std::max(element_bits_, view.element_bits_) != 8 || shape_.empty() ||
      shape_.back() * element_bits_ % 8 != 0)
    throw std::logic_error("the view changes the element size");
  view.shape_.back() = convert_count(shape_.back());
  view.size_ = convert_count(size_);
  for (Range& range : view.resident_ranges_) range = {convert_count(range.begin), convert_count(range.end)};
  return view;
}

uint64_t Tensor::get_bits(int64_t index) const {
  switch (element_bits_) {
    case 4:
      return get_data<uint8_t>()[index / 2] >> (index % 2 * 4) & 0xf;
    case 8:
      return get_data<uint8_t>()[index];
    case 16:
      return get_data<uint16_t>()[index];
    case 32:
      return get_data<uint32_t>()[index];
    default:
      return get_data<uint64_t>()[index];
  }
}

void Tensor::set_bits(int64_t index, uint64_t bits) const {
  switch (element_bits_) {
    case 4: {
      uint8_t& pair = get_data<uint8_t>()[index / 2];
      pair = index % 2 == 0 ? (pair & 0xf0) | (bits & 0xf) : (pair & 0xf) | bits << 4;
      break;
    }
    case 8:
      get_data<uint8_t>()[index] = bits;
      break;
    case 16:
      get_data<uint16_t>()[index] = bits;
      break;
    case 32:
      get_data<uint32_t>()[index] = bits;
      break;
    default:
      get_data<uint64_t>()[index] = bits;
  }
}

int64_t Tensor::get_integer(int64_t index) const {
  return dtype_ == DType::int32 ? get_data<int32_t>()[index] : get_data<int64_t>()[index];
}

double Tensor::get_value(int64_t index) const {
  if (dtype_ == DType::int32 || dtype_ == DType::int64) return static_cast<double>(get_integer(index));
  if (dtype_ == DType::uint8) return static_cast<double>(get_bits(index));
  return widen_bits(dtype_, get_bits(index));
}

bool is_as_expected(const Tensor& actual, const Tensor& expected, int64_t index) {
  return actual.get_bits(index) == expected.get_bits(index) ||
         (std::isnan(actual.get_value(index)) && std::isnan(expected.get_value(index)));
}

}  // namespace lanecheck
