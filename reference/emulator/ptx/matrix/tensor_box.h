// The box of a tensor that one tensor copy moves.
#pragma once

#include "reference/emulator/ptx/matrix/bulk_transfer.h"
#include "reference/emulator/ptx/matrix/tensor_map.h"

namespace lanecheck::emulator::ptx {

// A box's data is its rows, along dimension 0, without gaps.
class TensorBox {
 public:
  // `description` is valid and has one dimension for each coordinate.
  TensorBox(const TensorMapDescription& description, std::span<const int64_t> coordinates, bool is_load);

  uint32_t count_bytes() const { return row_count_ * row_bytes_; }

  // Elements outside the tensor are filled on a read, and skipped on a write.
  std::vector<std::byte> read_global(const BulkTransfer& transfer) const;
  void write_global(const BulkTransfer& transfer, std::vector<std::byte> data, AsyncId async_id,
                    const std::optional<BulkReduction>& reduction) const;

  std::vector<std::byte> read_shared(const BulkTransfer& transfer, Address address, AsyncId async_id) const;
  void write_shared(const BulkTransfer& transfer, Address address, std::vector<std::byte> data,
                    AsyncId async_id) const;

 private:
  // A row that is narrower than the swizzle pattern is padded to it.
  bool has_padded_rows() const { return row_bytes_ < swizzle_bytes_; }
  // Reports an overrun that leaves the tensors, since the bounds checker cannot name its cause.
  void check_overrun(const BulkTransfer& transfer) const;
  std::vector<Address> list_shared_chunks(Address address) const;
  // Converts between the data and its image at `address`, in either direction. The rows have no padding.
  void swizzle_data(Address address, std::span<std::byte> data) const;

  const TensorMapDescription& description_;
  uint32_t row_bytes_;
  uint32_t row_count_ = 1;
  uint32_t swizzle_bytes_;

  // The parts of rows that are inside the tensor.
  uint32_t segment_bytes_ = 0;
  uint32_t overrun_bytes_ = 0;  // Those of a store's segment that are past the end of the row.
  std::vector<Address> segment_addresses_;
  std::vector<uint32_t> segment_offsets_;  // In the data.
};

}  // namespace lanecheck::emulator::ptx
