#include "reference/emulator/engine/shadow/unrounded_rows.h"

#include <cmath>

#include "reference/error.h"
#include "reference/numerics/visit_type.h"

namespace lanecheck::emulator::engine {
namespace {

constexpr uint32_t kSignBit = 1U << 31;

// A zero of some FP8 formats has no sign, so the last bit of an FP8 tag says whether the sign differs.
constexpr uint32_t get_sign_flag(FloatFormat format) { return format.get_width() == 8 ? 1 : 0; }

template <FloatFormat Format>
[[gnu::always_inline]] inline WarpMask decode_codes(const Row<uint32_t>& codes, const Row<Tag>& tags,
                                                    Row<float>& values) {
  constexpr float kRelativeUlp = 1.0F / (1 << Format.fraction_bits);
  constexpr float kMinValue = widen_code(Format, 1);
  constexpr float kMaxValue = widen_code(Format, Format.get_max_code());
  Tag combined = 0;
  for (int lane = 0; lane < kLaneCount; ++lane) {
    values[lane] = widen_code(Format, codes[lane]);
    combined |= tags[lane];
  }
  if (combined == 0) return 0;
  WarpMask rejected_lanes = 0;
  for (uint32_t lane = 0; lane < kLaneCount; ++lane) {
    const float rounded = values[lane];
    const uint32_t sign_flag = tags[lane] & get_sign_flag(Format);
    const auto magnitude = std::bit_cast<float>(tags[lane] - sign_flag);
    const float ulp = std::max(std::abs(rounded) * kRelativeUlp, kMinValue);
    const bool is_finite = std::abs(rounded) <= kMaxValue;
    const bool is_close = (is_finite & (std::abs(magnitude - std::abs(rounded)) <= ulp)) |
                          (!is_finite & (magnitude > kMaxValue));
    const uint32_t sign = (std::bit_cast<uint32_t>(rounded) & kSignBit) ^ sign_flag << 31;
    const bool has_tag = tags[lane] != 0;
    values[lane] = (has_tag & is_close) ? std::bit_cast<float>((tags[lane] - sign_flag) | sign) : rounded;
    rejected_lanes |= static_cast<WarpMask>(has_tag & !is_close) << lane;
  }
  return rejected_lanes;
}

template <FloatFormat Format>
[[gnu::always_inline]] inline TaggedRow encode_values(const Row<float>& values, Rounding rounding,
                                                      WarpMask lanes, RoundingCounts& counts) {
  constexpr float kMaxValue = widen_code(Format, Format.get_max_code());
  TaggedRow row;
  for (int lane = 0; lane < kLaneCount; ++lane)
    row.codes[lane] = round_to_code<Format>(values[lane], Overflow::ieee);
  if (rounding != Rounding::nearest_even) [[unlikely]] {
#pragma GCC novector
    for (int lane = 0; lane < kLaneCount; ++lane)
      row.codes[lane] = round_to_code(Format, values[lane], Overflow::ieee, rounding);
  }
  uint32_t inexact_count = 0;
  uint32_t overflow_count = 0;
  uint32_t underflow_count = 0;
  for (uint32_t lane = 0; lane < kLaneCount; ++lane) {
    const float rounded = widen_code(Format, row.codes[lane]);
    const auto bits = std::bit_cast<uint32_t>(values[lane]);
    const uint32_t sign_flag = (bits ^ std::bit_cast<uint32_t>(rounded)) >> 31 & get_sign_flag(Format);
    const Tag tag = (bits & ~kSignBit & ~get_sign_flag(Format)) | sign_flag;
    const uint32_t is_inexact =
        (lanes >> lane) & uint32_t{rounded != values[lane]} & uint32_t{tag < kF32Format.get_exponent_mask()};
    row.tags[lane] = (is_inexact & uint32_t{is_tag(tag)}) != 0 ? tag : 0;
    inexact_count += is_inexact;
    overflow_count += is_inexact & uint32_t{!(std::abs(rounded) <= kMaxValue)};
    underflow_count += is_inexact & uint32_t{rounded == 0};
  }
  counts.add_counts({inexact_count, overflow_count, underflow_count});
  return row;
}

template <class T>
concept NarrowFloat = requires { T::kFormat; };

}  // namespace

LANECHECK_SIMD [[gnu::flatten]] WarpMask decode_tagged_row(DType type, const TaggedRow& row,
                                                           Row<float>& values) {
  if (type == DType::int32) {
    WarpMask tagged_lanes = 0;
    for (uint32_t lane = 0; lane < kLaneCount; ++lane) {
      values[lane] = static_cast<float>(static_cast<int32_t>(row.codes[lane]));
      tagged_lanes |= WarpMask{row.tags[lane] != 0} << lane;
    }
    return tagged_lanes;
  }
  if (type == DType::f32) {
    Row<uint32_t> upper_halves;
    Tag combined = 0;
    for (int lane = 0; lane < kLaneCount; ++lane) {
      upper_halves[lane] = row.codes[lane] >> 16;
      combined |= row.tags[lane];
    }
    if (combined == 0) {
      values = std::bit_cast<Row<float>>(row.codes);
      return 0;
    }
    WarpMask rejected_lanes = decode_codes<BF16::kFormat>(upper_halves, row.tags, values);
    for (uint32_t lane = 0; lane < kLaneCount; ++lane) {
      const bool is_widened = (row.codes[lane] & 0xffff) == 0;
      values[lane] = is_widened ? values[lane] : std::bit_cast<float>(row.codes[lane]);
      rejected_lanes |= static_cast<WarpMask>(!is_widened & (row.tags[lane] != 0)) << lane;
    }
    return rejected_lanes;
  }
  return visit_type(type, [&]<class T>(T) -> WarpMask {
    if constexpr (NarrowFloat<T>) return decode_codes<T::kFormat>(row.codes, row.tags, values);
    throw_unsupported_conversion(type);
  });
}

LANECHECK_SIMD [[gnu::flatten]] TaggedRow encode_tagged_row(DType type, const Row<float>& values,
                                                            Rounding rounding, WarpMask lanes,
                                                            RoundingCounts& counts) {
  if (type == DType::f32) return {std::bit_cast<Row<uint32_t>>(values), {}};
  return visit_type(type, [&]<class T>(T) -> TaggedRow {
    if constexpr (NarrowFloat<T>) return encode_values<T::kFormat>(values, rounding, lanes, counts);
    throw_unsupported_conversion(type);
  });
}

void UnroundedRun::read_values(const void* memory, DType type, std::span<float> values,
                               std::span<bool> is_unrounded) {
  require(is_float(type), "unrounded values need a floating-point type, not {}", get_name(type));
  const auto element_bytes = static_cast<size_t>(get_element_bytes(type));
  TagStore::Cursor cursor(global_tags);
  std::array<Tag, sizeof(Row<uint32_t>)> byte_tags{};
  for (size_t first = 0; first < values.size(); first += kLaneCount) {
    const size_t count = std::min<size_t>(kLaneCount, values.size() - first);
    const std::byte* bytes = static_cast<const std::byte*>(memory) + first * element_bytes;
    cursor.read_tags(bytes, std::span(byte_tags).first(count * element_bytes));
    TaggedRow row{};
    for (size_t i = 0; i < count; ++i) {
      std::memcpy(&row.codes[i], bytes + i * element_bytes, element_bytes);
      row.tags[i] = byte_tags[(i + 1) * element_bytes - 1];
    }
    Row<float> decoded;
    const WarpMask rejected_lanes = decode_tagged_row(type, row, decoded);
    for (size_t i = 0; i < count; ++i) {
      values[first + i] = decoded[i];
      is_unrounded[first + i] = row.tags[i] != 0 && (rejected_lanes >> i & 1) == 0;
    }
  }
}

void UnroundedRun::write_values(void* memory, DType type, std::span<const float> values) {
  require(is_float(type), "unrounded values need a floating-point type, not {}", get_name(type));
  const auto element_bytes = static_cast<size_t>(get_element_bytes(type));
  TagStore::Cursor cursor(global_tags);
  std::array<Tag, sizeof(Row<uint32_t>)> byte_tags{};
  RoundingCounts counts;
  for (size_t first = 0; first < values.size(); first += kLaneCount) {
    const size_t count = std::min<size_t>(kLaneCount, values.size() - first);
    std::byte* bytes = static_cast<std::byte*>(memory) + first * element_bytes;
    Row<float> row_values{};
    std::copy_n(&values[first], count, row_values.begin());
    const TaggedRow row = encode_tagged_row(type, row_values, Rounding::nearest_even, kFullMask, counts);
    for (size_t i = 0; i < count; ++i) {
      std::memcpy(bytes + i * element_bytes, &row.codes[i], element_bytes);
      std::fill_n(&byte_tags[i * element_bytes], element_bytes, row.tags[i]);
    }
    cursor.write_tags(bytes, std::span(byte_tags).first(count * element_bytes));
  }
}

}  // namespace lanecheck::emulator::engine
