// Maps global addresses to the elements of tensors.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lanecheck::emulator {

// A virtual address in global memory, or an offset in a block's shared memory.
using Address = uint64_t;

struct Region {
  Address begin = 0;
  uint64_t bytes = 0;

  bool contains(Address address, uint64_t byte_count) const {
    return address - begin < bytes && byte_count <= bytes - (address - begin);
  }
};

// An element of a tensor, or the position outside it that an invalid access addresses.
struct TensorElement {
  std::string tensor;
  int64_t offset;              // In elements from the tensor's first; negative before it.
  std::vector<int64_t> index;  // Outside the tensor, a coordinate is out of its range.
};

struct DeviceTensor {
  std::string name;
  Address address;
  int64_t element_bytes;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // In elements.
  bool is_writable;
  std::byte* host_data = nullptr;     // Where `address` lies on the host. Null if it is a host address.
  bool may_be_uninitialised = false;  // The host called fill_uninitialised when it allocated the memory.
};

class MappedTensor : public DeviceTensor {
 public:
  explicit MappedTensor(DeviceTensor tensor);

  // The bytes around `byte_address` that have no gap. Empty if it is not in the tensor.
  Region find_contiguous_region(Address byte_address) const {
    if (byte_address - address >= end_address_ - address) return {};
    return strided_axes_.empty() ? Region{address, contiguous_bytes_} : search_axes(byte_address, address, 0);
  }
  // The row-major index of the element that contains `byte_address`, or of the last one before it.
  int64_t get_element_index(Address byte_address) const;
  Address get_element_address(int64_t index) const;
  std::vector<int64_t> get_coordinates(int64_t index) const;
  // "q[0,1,16]"
  std::string format_element(int64_t index) const;
  // For any address.
  TensorElement locate_element(Address byte_address) const;
  // These two are for an address outside the tensor: "in the gap after q[0,0,95]", "8 bytes past the end of
  // q".
  std::string format_position(Address byte_address) const;
  uint64_t compute_distance(Address byte_address) const;

  Address get_end_address() const { return end_address_; }
  std::byte* get_host_pointer(Address byte_address) const {
    return host_data != nullptr ? host_data + (byte_address - address)
                                : std::bit_cast<std::byte*>(byte_address);
  }

 private:
  struct Axis {
    int64_t size;
    int64_t stride_bytes;
    int64_t index_stride;
  };

  struct StridedAxis {
    uint64_t size;
    uint64_t stride_bytes;
    uint64_t item_bytes;  // The span of one index along it. Items overlap if it exceeds the stride.
  };

  Region search_axes(Address byte_address, Address base, size_t first_axis) const;

  // Both are in descending order of stride. The second omits the axes that contiguous_bytes_ covers.
  std::vector<Axis> axes_;
  std::vector<StridedAxis> strided_axes_;
  uint64_t contiguous_bytes_;
  Address end_address_;
};

class TensorMap {
 public:
  // The tensors may overlap.
  explicit TensorMap(const std::vector<DeviceTensor>& tensors) : tensors_(tensors.begin(), tensors.end()) {}

  // In the order of declaration.
  std::span<const MappedTensor> list_tensors() const { return tensors_; }
  // Null if there is none. `prefer_writable` selects between an input and an output that both match.
  const MappedTensor* find_by_address(Address address, bool prefer_writable) const;
  const MappedTensor* find_by_name(std::string_view name, bool prefer_writable) const;
  // For an address in no tensor. Null if there are no tensors.
  const MappedTensor* find_nearest(Address address) const;

 private:
  template <class Predicate>
  const MappedTensor* find_tensor(bool prefer_writable, Predicate is_match) const;

  std::vector<MappedTensor> tensors_;
};

}  // namespace lanecheck::emulator
