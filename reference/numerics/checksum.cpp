#include "reference/numerics/checksum.h"

#include <array>
#include <bit>

#include "reference/error.h"
#include "reference/numerics/convert.h"
#include "reference/numerics/rows.h"
#include "reference/numerics/special_functions.h"

namespace lanecheck {
namespace {

using BitFunction = uint32_t (*)(uint32_t);

template <float (*Function)(float)>
uint32_t apply_to_f32(uint32_t bits) {
  return std::bit_cast<uint32_t>(Function(std::bit_cast<float>(bits)));
}

template <uint32_t (*Function)(FloatFormat, uint32_t), class Format>
uint32_t apply_to_upper_half(uint32_t bits) {
  return Function(Format::kFormat, bits >> 16);
}

struct UnitDescription {
  DType result_type;
  BitFunction function = nullptr;  // Null for a conversion.
  std::string_view function_name = {};
  int required_generation = 0;

  Overflow get_overflow() const { return is_fp8(result_type) ? Overflow::saturate : Overflow::ieee; }
};

// In the order of UnaryUnit.
constexpr auto kUnits = std::to_array<UnitDescription>({
    {DType::f32, apply_to_f32<approximate_ex2>, "ex2"},
    {DType::f32, apply_to_f32<approximate_rcp>, "rcp"},
    {DType::f32, apply_to_f32<approximate_rsqrt>, "rsqrt"},
    {DType::e4m3fn},
    {DType::e5m2},
    {DType::f16},
    {DType::bf16},
    {DType::e4m3fnuz},
    {DType::e5m2fnuz},
    {DType::f32, apply_to_f32<approximate_sqrt>, "sqrt", 75},
    {DType::f32, apply_to_f32<approximate_lg2>, "lg2", 75},
    {DType::f32, apply_to_f32<approximate_sin>, "sin", 75},
    {DType::f32, apply_to_f32<approximate_cos>, "cos", 75},
    {DType::f32, apply_to_f32<approximate_tanh>, "tanh", 75},
    {DType::f16, apply_to_upper_half<approximate_ex2_code, F16>, "ex2_f16", 75},
    {DType::bf16, apply_to_upper_half<approximate_ex2_code, BF16>, "ex2_bf16", 90},
    {DType::f16, apply_to_upper_half<approximate_tanh_code, F16>, "tanh_f16", 75},
    {DType::bf16, apply_to_upper_half<approximate_tanh_code, BF16>, "tanh_bf16", 90},
});

const UnitDescription& get_description(UnaryUnit unit) { return kUnits.at(static_cast<size_t>(unit)); }

uint64_t compute_function_checksum(BitFunction function, uint32_t first_input, uint32_t input_step) {
  uint64_t sum = 0;
  for (uint32_t fraction = 0; fraction < kBucketSize; fraction += input_step) {
    sum += uint64_t{function(first_input + fraction)} * (2 * fraction + 1);
  }
  return sum;
}

template <class Code>
uint64_t compute_conversion_checksum(const UnitDescription& unit, uint32_t first_input) {
  // Short enough for a row's sums to fit 32 bits, which the compiler vectorises.
  constexpr uint32_t kRowLength = 256;
  std::array<float, kRowLength> inputs;
  std::array<Code, kRowLength> codes;
  uint64_t sum = 0;
  for (uint32_t start = 0; start < kBucketSize; start += kRowLength) {
    for (uint32_t i = 0; i < kRowLength; ++i) inputs[i] = std::bit_cast<float>(first_input + start + i);
    narrow_row(unit.result_type, inputs.data(), codes.data(), kRowLength, unit.get_overflow());
    uint32_t code_sum = 0;
    uint32_t weighted_sum = 0;
    for (uint32_t i = 0; i < kRowLength; ++i) {
      code_sum += codes[i];
      weighted_sum += codes[i] * i;
    }
    sum += uint64_t{code_sum} * (2 * start + 1) + 2 * uint64_t{weighted_sum};
  }
  return sum;
}

}  // namespace

std::string_view get_name(UnaryUnit unit) {
  const UnitDescription& description = get_description(unit);
  return description.function ? description.function_name : get_name(description.result_type);
}

std::span<const UnaryUnit> get_all_unary_units() {
  static constexpr auto kAllUnits = [] {
    std::array<UnaryUnit, kUnits.size()> units{};
    for (size_t i = 0; i < units.size(); ++i) units[i] = static_cast<UnaryUnit>(i);
    return units;
  }();
  return kAllUnits;
}

uint32_t get_input_step(UnaryUnit unit) {
  const UnitDescription& description = get_description(unit);
  return description.function && description.result_type != DType::f32 ? 1U << 16 : 1;
}

int get_required_generation(UnaryUnit unit) { return get_description(unit).required_generation; }

uint32_t apply_unary_unit(UnaryUnit unit, uint32_t input_bits) {
  const UnitDescription& description = get_description(unit);
  if (description.function) return description.function(input_bits);
  return narrow_bits(description.result_type, std::bit_cast<float>(input_bits), description.get_overflow());
}

uint64_t compute_bucket_checksum(UnaryUnit unit, int bucket) {
  require(bucket >= 0 && bucket < kBucketCount, "bucket {} is outside 0 to {}", bucket, kBucketCount - 1);
  const UnitDescription& description = get_description(unit);
  const uint32_t first_input = bucket * kBucketSize;
  if (description.function)
    return compute_function_checksum(description.function, first_input, get_input_step(unit));
  return is_fp8(description.result_type) ? compute_conversion_checksum<uint8_t>(description, first_input)
                                         : compute_conversion_checksum<uint16_t>(description, first_input);
}

}  // namespace lanecheck
