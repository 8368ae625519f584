#include "reference/emulator/ptx/matrix/tensor_box.h"

#include <algorithm>

#include "reference/emulator/engine/group_executor.h"
#include "reference/numerics/minifloat.h"

namespace lanecheck::emulator::ptx {
namespace {

// The NaN fill mode repeats these two bytes, whatever the type.
constexpr std::array kNanFillBytes{std::byte{0xf7}, std::byte{0x7f}};

// To nearest even.
void round_to_tf32(std::span<std::byte> data) {
  constexpr uint32_t kUnit = ~kTf32Mask + 1;
  for (size_t offset = 0; offset < data.size(); offset += sizeof(uint32_t)) {
    uint32_t bits = 0;
    std::memcpy(&bits, &data[offset], sizeof bits);
    bits = (kF32Format.is_nan(bits) ? kF32Format.get_nan_code() : bits + kUnit / 2 - 1 + bits / kUnit % 2) &
           kTf32Mask;
    std::memcpy(&data[offset], &bits, sizeof bits);
  }
}

}  // namespace

TensorBox::TensorBox(const TensorMapDescription& description, std::span<const int64_t> coordinates,
                     bool is_load)
    : description_(description),
      row_bytes_(description.box_sizes[0] * description.get_element_bytes()),
      swizzle_bytes_(kBulkAlignment << description.swizzle) {
  const int64_t element_bytes = description.get_element_bytes();
  const int64_t first = std::max<int64_t>(coordinates[0], 0);
  // A store writes whole chunks of 16 bytes, even past the end of a row of the tensor.
  const int64_t granule = is_load ? 1 : kBulkAlignment / element_bytes;
  const int64_t size = (static_cast<int64_t>(description.sizes[0]) + granule - 1) / granule * granule;
  const int64_t end = std::min(coordinates[0] + description.box_sizes[0], size);
  if (first < end) {
    segment_bytes_ = static_cast<uint32_t>((end - first) * element_bytes);
    overrun_bytes_ = static_cast<uint32_t>(
        std::max<int64_t>(end - static_cast<int64_t>(description.sizes[0]), 0) * element_bytes);
    segment_addresses_ = {description.address + first * element_bytes};
    segment_offsets_ = {static_cast<uint32_t>((first - coordinates[0]) * element_bytes)};
  }
  // Each dimension repeats the segments of those before it.
  for (size_t dimension = 1; dimension < coordinates.size(); ++dimension) {
    const std::vector<Address> addresses = std::exchange(segment_addresses_, {});
    const std::vector<uint32_t> offsets = std::exchange(segment_offsets_, {});
    const uint32_t count = description.count_box_elements(dimension);
    segment_addresses_.reserve(count * addresses.size());
    segment_offsets_.reserve(count * addresses.size());
    for (uint32_t i = 0; i < count; ++i) {
      const auto coordinate =
          static_cast<uint64_t>(coordinates[dimension] + int64_t{i} * description.element_strides[dimension]);
      if (coordinate >= description.sizes[dimension]) continue;
      for (const Address address : addresses)
        segment_addresses_.push_back(address + coordinate * description.strides[dimension - 1]);
      for (const uint32_t offset : offsets) segment_offsets_.push_back(offset + i * count_bytes());
    }
    row_count_ *= count;
  }
}

std::vector<std::byte> TensorBox::read_global(const BulkTransfer& transfer) const {
  std::vector<std::byte> segments(segment_addresses_.size() * segment_bytes_);
  transfer.read_ranges({StateSpace::global, segment_addresses_, segment_bytes_}, segments.data());
  if (description_.element_type >= TensorElementType::tf32) round_to_tf32(segments);
  if (segments.size() == count_bytes()) return segments;
  std::vector<std::byte> data(count_bytes());
  if (description_.out_of_bounds_fill != 0) {
    for (size_t i = 0; i < data.size(); ++i) data[i] = kNanFillBytes[i % 2];
  }
  for (size_t i = 0; i < segment_offsets_.size(); ++i)
    std::memcpy(&data[segment_offsets_[i]], &segments[i * segment_bytes_], segment_bytes_);
  return data;
}

void TensorBox::write_global(const BulkTransfer& transfer, std::vector<std::byte> data, AsyncId async_id,
                             const std::optional<BulkReduction>& reduction) const {
  check_overrun(transfer);
  for (size_t i = 0; i < segment_offsets_.size(); ++i)
    std::memmove(&data[i * segment_bytes_], &data[segment_offsets_[i]], segment_bytes_);
  transfer.write_ranges({StateSpace::global, segment_addresses_, segment_bytes_}, data.data(), async_id,
                        reduction);
}

std::vector<std::byte> TensorBox::read_shared(const BulkTransfer& transfer, Address address,
                                              AsyncId async_id) const {
  std::vector<std::byte> data(count_bytes());
  if (has_padded_rows()) {
    transfer.read_ranges({StateSpace::shared, list_shared_chunks(address), kBulkAlignment}, data.data(),
                         async_id);
  } else {
    transfer.read_ranges({StateSpace::shared, {&address, 1}, count_bytes()}, data.data(), async_id);
    swizzle_data(address, data);
  }
  return data;
}

void TensorBox::write_shared(const BulkTransfer& transfer, Address address, std::vector<std::byte> data,
                             AsyncId async_id) const {
  if (has_padded_rows())
    return transfer.write_ranges({StateSpace::shared, list_shared_chunks(address), kBulkAlignment},
                                 data.data(), async_id);
  swizzle_data(address, data);
  transfer.write_ranges({StateSpace::shared, {&address, 1}, count_bytes()}, data.data(), async_id);
}

void TensorBox::check_overrun(const BulkTransfer& transfer) const {
  if (overrun_bytes_ == 0 || segment_addresses_.empty()) return;
  const BlockContext& context = transfer.warp.executor.context;
  const Address address = segment_addresses_[0] + segment_bytes_ - overrun_bytes_;
  if (context.get_launch().memory.get_tensors().find_by_address(address, true) != nullptr) return;
  transfer.warp.report_violation(
      transfer.instruction, FindingKind::out_of_bounds, WarpMask{1} << transfer.lane,
      fmt::format("a tensor store writes whole 16-byte chunks, so with rows of {} elements it overwrites {} "
                  "bytes after each, first after {}",
                  description_.sizes[0], overrun_bytes_,
                  context.format_address(AddressSpace::global, address - 1, AccessKind::store)));
}

std::vector<Address> TensorBox::list_shared_chunks(Address address) const {
  std::vector<Address> addresses;
  for (Address row = 0; row < row_count_; ++row) {
    for (Address offset = 0; offset < row_bytes_; offset += kBulkAlignment)
      addresses.push_back(swizzle_address(address + row * swizzle_bytes_ + offset, swizzle_bytes_));
  }
  return addresses;
}

void TensorBox::swizzle_data(Address address, std::span<std::byte> data) const {
  if (description_.swizzle == 0) return;
  std::array<std::byte, 128> row;
  for (size_t start = 0; start < data.size(); start += row_bytes_) {
    std::memcpy(row.data(), &data[start], row_bytes_);
    for (size_t offset = 0; offset < row_bytes_; offset += kBulkAlignment)
      std::memcpy(&data[swizzle_address(address + start + offset, row_bytes_) - address], &row[offset],
                  kBulkAlignment);
  }
}

}  // namespace lanecheck::emulator::ptx
