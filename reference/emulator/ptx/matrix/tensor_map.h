// The 128-byte tensor maps of sm90, in the hardware's layout, so a map that a GPU's driver encoded works too.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace lanecheck::emulator::ptx {

constexpr size_t kMaxTensorRank = 5;
// The shared memory of a multiprocessor, which no copy can exceed.
constexpr uint64_t kMaxBulkBytes = uint64_t{228} << 10;

using EncodedTensorMap = std::array<std::byte, 128>;

// The values of CUtensorMapDataType.
enum class TensorElementType : uint32_t {
  u8,
  u16,
  u32,
  s32,
  u64,
  s64,
  f16,
  f32,
  f64,
  bf16,
  f32_ftz,
  tf32,
  tf32_ftz
};

// The arguments of cuTensorMapEncodeTiled, with the driver's enumerator values. Dimension 0 is the innermost.
struct TensorMapDescription {
  TensorElementType element_type = TensorElementType::u8;
  uint32_t rank = 1;
  uint64_t address = 0;
  std::array<uint64_t, kMaxTensorRank> sizes{};
  std::array<uint64_t, kMaxTensorRank - 1> strides{};  // In bytes, from dimension 1 on.
  std::array<uint32_t, kMaxTensorRank> box_sizes{};
  std::array<uint32_t, kMaxTensorRank> element_strides{1, 1, 1, 1, 1};
  uint32_t interleave = 0;  // Only 0 is supported.
  uint32_t swizzle = 0;     // 1, 2 and 3 are the 32-, 64- and 128-byte patterns.
  uint32_t l2_promotion = 0;
  uint32_t out_of_bounds_fill = 0;  // 0 is zero, and 1 is NaN.

  // element_type must be valid.
  uint32_t get_element_bytes() const;
  // The number that a copy moves along `dimension`, whose element stride must be valid.
  uint32_t count_box_elements(size_t dimension) const;
  // The first argument that is invalid or unsupported, and why.
  std::optional<std::string> find_error() const;
};

// Throws InvalidInputError with the text of find_error().
EncodedTensorMap encode_tensor_map(const TensorMapDescription& description);
// Accepts any bytes. The result may have an error.
TensorMapDescription decode_tensor_map(const EncodedTensorMap& map);

}  // namespace lanecheck::emulator::ptx
