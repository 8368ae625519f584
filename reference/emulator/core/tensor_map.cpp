#include "reference/emulator/core/tensor_map.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

namespace lanecheck::emulator {

namespace {

int64_t divide_rounding_down(int64_t dividend, int64_t divisor) {
  return dividend / divisor - (dividend % divisor < 0 ? 1 : 0);
}

}  // namespace

MappedTensor::MappedTensor(DeviceTensor tensor)
    : DeviceTensor(std::move(tensor)),
      contiguous_bytes_(element_bytes),
      end_address_(address + element_bytes) {
  int64_t element_count = 1;
  for (size_t axis = shape.size(); axis-- > 0; element_count *= shape[axis]) {
    if (shape[axis] <= 1 || strides[axis] == 0) continue;
    axes_.push_back({shape[axis], strides[axis] * element_bytes, element_count});
    end_address_ += (shape[axis] - 1) * axes_.back().stride_bytes;
  }
  if (element_count == 0) end_address_ = address;
  std::ranges::sort(axes_, std::greater(), &Axis::stride_bytes);
  uint64_t item_bytes = contiguous_bytes_;
  for (size_t index = axes_.size(); index-- > 0;) {
    const auto size = static_cast<uint64_t>(axes_[index].size);
    const auto stride_bytes = static_cast<uint64_t>(axes_[index].stride_bytes);
    if (strided_axes_.empty() && stride_bytes <= contiguous_bytes_) {
      contiguous_bytes_ += (size - 1) * stride_bytes;
    } else {
      strided_axes_.insert(strided_axes_.begin(), {size, stride_bytes, item_bytes});
    }
    item_bytes += (size - 1) * stride_bytes;
  }
}

Region MappedTensor::search_axes(Address byte_address, Address base, size_t first_axis) const {
  if (first_axis == strided_axes_.size()) return {base, contiguous_bytes_};
  const StridedAxis& axis = strided_axes_[first_axis];
  for (uint64_t coordinate = std::min((byte_address - base) / axis.stride_bytes + 1, axis.size);
       coordinate-- > 0;) {
    const Address item_address = base + coordinate * axis.stride_bytes;
    if (byte_address - item_address >= axis.item_bytes) break;
    const Region region = search_axes(byte_address, item_address, first_axis + 1);
    if (region.bytes != 0) return region;
  }
  return {};
}

int64_t MappedTensor::get_element_index(Address byte_address) const {
  auto offset = static_cast<int64_t>(byte_address - address);
  int64_t index = 0;
  for (const Axis& axis : axes_) {
    const int64_t coordinate = std::min(offset / axis.stride_bytes, axis.size - 1);
    index += coordinate * axis.index_stride;
    offset -= coordinate * axis.stride_bytes;
  }
  return index;
}

Address MappedTensor::get_element_address(int64_t index) const {
  Address element_address = address;
  for (const Axis& axis : axes_) element_address += index / axis.index_stride % axis.size * axis.stride_bytes;
  return element_address;
}

std::vector<int64_t> MappedTensor::get_coordinates(int64_t index) const {
  std::vector<int64_t> coordinates(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; index /= shape[axis]) coordinates[axis] = index % shape[axis];
  return coordinates;
}

std::string MappedTensor::format_element(int64_t index) const {
  return fmt::format("{}[{}]", name, fmt::join(get_coordinates(index), ","));
}

TensorElement MappedTensor::locate_element(Address byte_address) const {
  const int64_t offset = divide_rounding_down(static_cast<int64_t>(byte_address - address), element_bytes);
  if (find_contiguous_region(byte_address).bytes != 0)
    return {name, offset, get_coordinates(get_element_index(byte_address))};
  std::vector<size_t> axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::stable_sort(axes, std::greater(), [&](size_t axis) { return strides[axis]; });
  std::vector<int64_t> index(shape.size());
  int64_t remainder = offset;
  for (const size_t axis : axes) {
    if (strides[axis] <= 0 || (shape[axis] == 1 && axis != axes.back())) continue;
    index[axis] = divide_rounding_down(remainder, strides[axis]);
    remainder = (remainder % strides[axis] + strides[axis]) % strides[axis];
  }
  return {name, offset, index};
}

uint64_t MappedTensor::compute_distance(Address byte_address) const {
  if (byte_address < address) return address - byte_address;
  if (byte_address >= end_address_) return byte_address - end_address_;
  return byte_address - get_element_address(get_element_index(byte_address)) - element_bytes;
}

std::string MappedTensor::format_position(Address byte_address) const {
  if (byte_address >= address && byte_address < end_address_)
    return "in the gap after " + format_element(get_element_index(byte_address));
  return fmt::format("{} bytes {} of {}", compute_distance(byte_address),
                     byte_address < address ? "before the start" : "past the end", name);
}

template <class Predicate>
const MappedTensor* TensorMap::find_tensor(bool prefer_writable, Predicate is_match) const {
  const MappedTensor* fallback = nullptr;
  for (const MappedTensor& tensor : tensors_) {
    if (!is_match(tensor)) continue;
    if (tensor.is_writable == prefer_writable) return &tensor;
    fallback = &tensor;
  }
  return fallback;
}

const MappedTensor* TensorMap::find_by_address(Address address, bool prefer_writable) const {
  return find_tensor(prefer_writable, [&](const MappedTensor& tensor) {
    return tensor.find_contiguous_region(address).bytes != 0;
  });
}

const MappedTensor* TensorMap::find_by_name(std::string_view name, bool prefer_writable) const {
  return find_tensor(prefer_writable, [&](const MappedTensor& tensor) { return tensor.name == name; });
}

const MappedTensor* TensorMap::find_nearest(Address address) const {
  const auto nearest = std::ranges::min_element(
      tensors_, {}, [&](const MappedTensor& tensor) { return tensor.compute_distance(address); });
  return nearest != tensors_.end() ? &*nearest : nullptr;
}

}  // namespace lanecheck::emulator
