#include "harness/replay/captured_launch.h"

#include <algorithm>
#include <set>

#include "reference/error.h"

namespace lanecheck {
namespace {

constexpr uint64_t kMaxAddress = uint64_t{1} << 62;
constexpr int64_t kMaxSpanBytes = int64_t{1} << 38;  // More than any GPU has.
constexpr size_t kMaxTensorRank = 16;
constexpr int64_t kMaxElementBytes = 16;

}  // namespace

uint64_t CapturedTensor::get_span_bytes() const {
  require(shape.size() == strides.size() && shape.size() <= kMaxTensorRank && element_bytes >= 1 &&
              element_bytes <= kMaxElementBytes,
          "tensor {:?} has an invalid rank or element size", name);
  const int64_t max_elements = kMaxSpanBytes / element_bytes;
  int64_t element_count = 1;
  int64_t last_offset = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t size = std::max<int64_t>(shape[axis], 1);
    require(shape[axis] >= 0 && strides[axis] >= 0 && size <= max_elements / element_count &&
                strides[axis] <= (max_elements - last_offset) / std::max<int64_t>(size - 1, 1),
            "tensor {:?} has a negative or excessive size or stride on axis {}", name, axis);
    element_count *= size;
    last_offset += (size - 1) * strides[axis];
  }
  return std::ranges::contains(shape, 0) ? 0 : (last_offset + 1) * element_bytes;
}

void validate_launch(const CapturedLaunch& launch) {
  std::set<std::string> names;
  uint64_t total_bytes = 0;
  for (const CapturedTensor& tensor : launch.tensors) {
    require(!tensor.name.empty() && names.insert(tensor.name).second, "tensor name {:?} is empty or repeated",
            tensor.name);
    total_bytes += tensor.get_span_bytes();
    require(tensor.address < kMaxAddress && total_bytes <= 16 * kMaxSpanBytes,
            "tensor {:?} is outside the address space", tensor.name);
  }
  const auto has_consistent_sizes = [](const CapturedBytes& bytes) {
    return bytes.after.empty() || bytes.after.size() == bytes.before.size();
  };
  uint64_t previous_end = 0;
  for (const auto& [address, bytes] : launch.memory) {
    require(address >= previous_end && address < kMaxAddress && has_consistent_sizes(bytes),
            "the memory at {:#x} overlaps another range, or has an invalid address or size", address);
    previous_end = address + bytes.before.size();
  }
  for (const auto& [name, bytes] : launch.variables)
    require(has_consistent_sizes(bytes), "variable {:?} has two sizes", name);
}

}  // namespace lanecheck
