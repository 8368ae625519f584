#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace lanecheck {

// The public types have the values of lc_dtype in kernels/plugin.h.
enum class DType { f16, bf16, f32, e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, int8, uint8, int32, int64, e2m1, e8m0 };

// The types that calls, case files, plugins and Python accept. A Tensor can also store the bits of the
// others.
inline constexpr std::array kPublicDTypes{DType::f16,   DType::bf16,     DType::f32,      DType::e4m3fn,
                                          DType::e5m2,  DType::e4m3fnuz, DType::e5m2fnuz, DType::int8,
                                          DType::uint8, DType::int32,    DType::int64};

struct DTypeTraits {
  DType type;
  std::string_view name;
  int bit_width;
  bool is_float;
  bool is_quantized;  // its elements are codes that a scale multiplies, and a store saturates
};

inline constexpr std::array<DTypeTraits, 13> kDTypeTraits{{
    {DType::f16, "f16", 16, true, false},
    {DType::bf16, "bf16", 16, true, false},
    {DType::f32, "f32", 32, true, false},
    {DType::e4m3fn, "e4m3fn", 8, true, true},
    {DType::e5m2, "e5m2", 8, true, true},
    {DType::e4m3fnuz, "e4m3fnuz", 8, true, true},
    {DType::e5m2fnuz, "e5m2fnuz", 8, true, true},
    {DType::int8, "int8", 8, false, true},
    {DType::uint8, "uint8", 8, false, false},
    {DType::int32, "int32", 32, false, false},
    {DType::int64, "int64", 64, false, false},
    {DType::e2m1, "e2m1", 4, true, true},
    {DType::e8m0, "e8m0", 8, true, false},
}};

constexpr const DTypeTraits& get_traits(DType type) { return kDTypeTraits.at(static_cast<size_t>(type)); }

constexpr std::string_view get_name(DType type) { return get_traits(type).name; }
constexpr bool is_float(DType type) { return get_traits(type).is_float; }
constexpr bool is_quantized(DType type) { return get_traits(type).is_quantized; }
constexpr bool is_fp8(DType type) {
  return is_float(type) && is_quantized(type) && get_traits(type).bit_width == 8;
}

// Finds a public type.
std::optional<DType> find_dtype(std::string_view name);

// The size of `element_count` packed elements, rounded up to bytes.
constexpr int64_t count_storage_bytes(DType type, int64_t element_count) {
  return (element_count * get_traits(type).bit_width + 7) / 8;
}

// Throws std::logic_error for a type that is narrower than a byte.
int64_t get_element_bytes(DType type);

}  // namespace lanecheck
