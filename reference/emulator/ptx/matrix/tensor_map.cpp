#include "reference/emulator/ptx/matrix/tensor_map.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "reference/emulator/ptx/matrix/tensor_map_fields.h"
#include "reference/error.h"

namespace lanecheck::emulator::ptx {
namespace {

// A field of at most 32 bits, within one word of the map.
struct BitField {
  size_t first_bit;
  size_t bit_count;

  // The field of a dimension, in an array of fields.
  constexpr BitField operator[](size_t dimension) const {
    return {first_bit + dimension * bit_count, bit_count};
  }
  constexpr uint32_t get_mask() const { return ~uint32_t{0} >> (32 - bit_count) << first_bit % 32; }

  uint32_t read_word(const EncodedTensorMap& map) const {
    uint32_t word = 0;
    std::memcpy(&word, &map[first_bit / 32 * 4], sizeof word);
    return word;
  }
  uint32_t read_value(const EncodedTensorMap& map) const {
    return (read_word(map) & get_mask()) >> first_bit % 32;
  }
  void write_value(EncodedTensorMap& map, uint64_t value) const {
    const uint32_t word = (read_word(map) & ~get_mask()) | (value << first_bit % 32 & get_mask());
    std::memcpy(&map[first_bit / 32 * 4], &word, sizeof word);
  }
};

// Sizes and element strides are stored minus 1, and strides in units of kTensorAlignment.
constexpr BitField kAddressWords{0, 32};
constexpr BitField kRankField{68, 3};
constexpr BitField kElementTypeField{71, 4};
constexpr BitField kInterleaveField{75, 2};
constexpr BitField kSwizzleField{77, 2};
constexpr BitField kFillField{79, 1};
constexpr BitField kRoundsToTf32Field{80, 1};
constexpr BitField kL2PromotionField{81, 2};
constexpr BitField kWideSwizzleField{86, 1};  // Of later architectures.
constexpr BitField kStrideLowFields{96, 32};
constexpr BitField kStrideHighFields{224, 4};
constexpr BitField kSizeFields{256, 32};
constexpr BitField kElementStrideFields{416, 3};
constexpr BitField kBoxSizeFields{440, 8};
// Only the driver writes these two, and copies do not depend on them.
constexpr BitField kBoxBytesField{512, 32};
constexpr BitField kSwizzlePeriodField{576, 32};

constexpr uint64_t kTensorAlignment = 16;

// By their values in tensormap.replace. Those of tf32 are stored as f32's, with kRoundsToTf32Field.
constexpr auto kEncodedElementTypes = [] {
  using enum TensorElementType;
  return std::array{u8, u16, u32, s32, u64, s64, f16, f32, f32_ftz, f64, bf16, tf32, tf32_ftz};
}();

constexpr uint32_t kF32TypeCode = 7;
constexpr uint32_t kTf32TypeCode = 11;

std::optional<std::string> find_dimension_error(const TensorMapDescription& description, size_t dimension) {
  const auto check_range = [&](std::string_view name, uint64_t value,
                               uint64_t maximum) -> std::optional<std::string> {
    if (value >= 1 && value <= maximum) return std::nullopt;
    return fmt::format("the {} of dimension {} is {}, but must be from 1 to {}", name, dimension, value,
                       maximum);
  };
  if (auto error = check_range("size", description.sizes[dimension], uint64_t{1} << 32)) return error;
  if (auto error = check_range("box size", description.box_sizes[dimension], 256)) return error;
  if (auto error = check_range("element stride", description.element_strides[dimension], 8)) return error;
  const uint64_t stride = dimension == 0 ? 0 : description.strides[dimension - 1];
  if (stride % kTensorAlignment == 0 && stride >> 40 == 0) return std::nullopt;
  return fmt::format("the stride of dimension {} is {} bytes, but must be a multiple of {} below 2^40",
                     dimension, stride, kTensorAlignment);
}

}  // namespace

uint32_t TensorMapDescription::get_element_bytes() const {
  constexpr std::array<uint32_t, kEncodedElementTypes.size()> kBytes{1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  return kBytes.at(std::to_underlying(element_type));
}

uint32_t TensorMapDescription::count_box_elements(size_t dimension) const {
  // The hardware ignores the element stride of dimension 0.
  const uint32_t stride = dimension == 0 ? 1 : element_strides[dimension];
  return (box_sizes[dimension] + stride - 1) / stride;
}

std::optional<std::string> TensorMapDescription::find_error() const {
  if (element_type > TensorElementType::tf32_ftz)
    return fmt::format("element type {} does not exist on sm90", std::to_underlying(element_type));
  if (rank < 1 || rank > kMaxTensorRank)
    return fmt::format("the rank is {}, but must be from 1 to {}", rank, kMaxTensorRank);
  if (address % kTensorAlignment != 0)
    return fmt::format("the address {:#x} is not a multiple of {}", address, kTensorAlignment);
  for (size_t dimension = 0; dimension < rank; ++dimension) {
    if (auto error = find_dimension_error(*this, dimension)) return error;
  }
  if (interleave != 0) return fmt::format("interleave mode {} is not supported", interleave);
  if (swizzle > 3) return fmt::format("swizzle mode {} does not exist on sm90", swizzle);
  if (l2_promotion > 3) return fmt::format("L2 promotion mode {} does not exist", l2_promotion);
  if (out_of_bounds_fill > 1) return fmt::format("fill mode {} does not exist", out_of_bounds_fill);
  if (out_of_bounds_fill == 1 && element_type < TensorElementType::f16)
    return "the NaN fill mode requires a floating-point element type";
  const uint32_t row_bytes = box_sizes[0] * get_element_bytes();
  if (row_bytes % kTensorAlignment != 0)
    return fmt::format("dimension 0 of the box has {} bytes, which is not a multiple of 16", row_bytes);
  if (swizzle != 0 && row_bytes > kTensorAlignment << swizzle) {
    return fmt::format("dimension 0 of the box has {} bytes, which exceeds the swizzle's {}", row_bytes,
                       kTensorAlignment << swizzle);
  }
  uint64_t box_bytes = get_element_bytes();
  for (size_t dimension = 0; dimension < rank; ++dimension) box_bytes *= count_box_elements(dimension);
  if (box_bytes > kMaxBulkBytes)
    return fmt::format("the box has {} bytes, which exceeds the {} of shared memory", box_bytes,
                       kMaxBulkBytes);
  return std::nullopt;
}

void replace_tensor_map_field(EncodedTensorMap& map, TensorMapField field, size_t dimension, uint64_t value) {
  switch (field) {
    case TensorMapField::address:
      kAddressWords[0].write_value(map, value);
      return kAddressWords[1].write_value(map, value >> 32);
    case TensorMapField::rank:
      return kRankField.write_value(map, value);
    case TensorMapField::box_size:
      return kBoxSizeFields[dimension].write_value(map, value - 1);
    case TensorMapField::size:
      return kSizeFields[dimension].write_value(map, value - 1);
    case TensorMapField::stride:
      kStrideLowFields[dimension].write_value(map, value / kTensorAlignment);
      return kStrideHighFields[dimension].write_value(map, value / kTensorAlignment >> 32);
    case TensorMapField::element_stride:
      return kElementStrideFields[dimension].write_value(map, value - 1);
    case TensorMapField::element_type:
      if (value < kTf32TypeCode || value >= kEncodedElementTypes.size())
        return kElementTypeField.write_value(map, value);
      kRoundsToTf32Field.write_value(map, 1);
      return kElementTypeField.write_value(map, value - kTf32TypeCode + kF32TypeCode);
    case TensorMapField::interleave:
      return kInterleaveField.write_value(map, value);
    case TensorMapField::swizzle:
      kWideSwizzleField.write_value(map, 0);
      return kSwizzleField.write_value(map, value);
    case TensorMapField::out_of_bounds_fill:
      return kFillField.write_value(map, value);
  }
}

EncodedTensorMap encode_tensor_map(const TensorMapDescription& description) {
  if (const auto error = description.find_error()) throw_invalid_input("invalid tensor map: {}", *error);
  using enum TensorMapField;
  EncodedTensorMap map{};
  replace_tensor_map_field(map, address, 0, description.address);
  kRankField.write_value(map, description.rank - 1);
  replace_tensor_map_field(
      map, element_type, 0,
      std::ranges::find(kEncodedElementTypes, description.element_type) - kEncodedElementTypes.begin());
  kSwizzleField.write_value(map, description.swizzle);
  kFillField.write_value(map, description.out_of_bounds_fill);
  kL2PromotionField.write_value(map, description.l2_promotion);
  kSwizzlePeriodField.write_value(map,
                                  description.swizzle == 0 ? kTensorAlignment : 128 << description.swizzle);
  uint64_t box_bytes = description.get_element_bytes();
  for (size_t dimension = 0; dimension < description.rank; ++dimension) {
    box_bytes *= description.box_sizes[dimension] / description.element_strides[dimension];
    replace_tensor_map_field(map, size, dimension, description.sizes[dimension]);
    replace_tensor_map_field(map, box_size, dimension, description.box_sizes[dimension]);
    replace_tensor_map_field(map, element_stride, dimension, description.element_strides[dimension]);
    if (dimension > 0)
      replace_tensor_map_field(map, stride, dimension - 1, description.strides[dimension - 1]);
  }
  kBoxBytesField.write_value(map, box_bytes);
  return map;
}

TensorMapDescription decode_tensor_map(const EncodedTensorMap& map) {
  const auto read_wide_value = [&](BitField low, BitField high) {
    return uint64_t{high.read_value(map)} << 32 | low.read_value(map);
  };
  uint32_t type_code = kElementTypeField.read_value(map);
  if (kRoundsToTf32Field.read_value(map) != 0 && type_code - kF32TypeCode < 2)
    type_code += kTf32TypeCode - kF32TypeCode;
  TensorMapDescription description{.element_type = type_code < kEncodedElementTypes.size()
                                                       ? kEncodedElementTypes[type_code]
                                                       : TensorElementType{type_code},
                                   .rank = kRankField.read_value(map) + 1,
                                   .address = read_wide_value(kAddressWords[0], kAddressWords[1]),
                                   .interleave = kInterleaveField.read_value(map),
                                   .swizzle = kSwizzleField.read_value(map),
                                   .l2_promotion = kL2PromotionField.read_value(map),
                                   .out_of_bounds_fill = kFillField.read_value(map)};
  for (size_t i = 0; i < kMaxTensorRank; ++i) {
    description.sizes[i] = uint64_t{kSizeFields[i].read_value(map)} + 1;
    description.box_sizes[i] = kBoxSizeFields[i].read_value(map) + 1;
    description.element_strides[i] = kElementStrideFields[i].read_value(map) + 1;
  }
  for (size_t i = 0; i < description.strides.size(); ++i)
    description.strides[i] = read_wide_value(kStrideLowFields[i], kStrideHighFields[i]) * kTensorAlignment;
  return description;
}

}  // namespace lanecheck::emulator::ptx
