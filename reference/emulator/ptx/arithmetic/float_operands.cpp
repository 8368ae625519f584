#include "reference/emulator/ptx/arithmetic/float_operands.h"

#include "reference/emulator/ptx/arithmetic/nan_check.h"

namespace lanecheck::emulator::ptx::arithmetic {
namespace {

FloatFormat get_element_format(std::string_view type_name) {
  if (type_name.starts_with("f16")) return F16::kFormat;
  if (type_name.starts_with("bf16")) return BF16::kFormat;
  if (type_name.starts_with("e4m3")) return E4M3FN::kFormat;
  return type_name.starts_with("e5m2") ? E5M2::kFormat : kF32Format;
}

}  // namespace

FloatType::FloatType(Type type)
    : is_f64(type == "f64"),
      format(get_element_format(type.name)),
      element_count(type.name.ends_with("x2") ? 2 : 1),
      element_bits(type.bits / element_count) {}

double FloatType::read_element(uint64_t word, int index, bool flushes) const {
  if (is_f64) return std::bit_cast<double>(word);
  const float value = widen_code(format, static_cast<uint32_t>(word >> (index * element_bits)));
  return flushes ? flush_subnormal(value, format) : value;
}

uint64_t FloatType::encode_element(double value, const ResultMode& mode) const {
  if (mode.saturates) value = clamp_to_unit_interval(value);
  if (mode.has_relu && value <= 0) value = 0;
  if (is_f64) return std::bit_cast<uint64_t>(value);
  if (mode.flushes) {
    const float doubled = widen_code(format, round_to_code(format, 2 * value, Overflow::ieee, mode.rounding));
    value = flush_tiny_result<double>(value, doubled, format);
  }
  return round_to_code(format, value, mode.overflow, mode.rounding);
}

bool emit_float_function(Decoder& decoder, const Operands& operands, Type type, const ResultMode& mode,
                         ElementFunction function, bool checks_narrow_nan) {
  const FloatType real(type);
  const auto compute_elements = [real, mode, function = std::move(function)](Lane& lane) {
    uint64_t packed = 0;
    for (int index = 0; index < real.element_count; ++index) {
      const double result = function(real.read_element(lane.a, index, mode.flushes),
                                     real.read_element(lane.b, index, mode.flushes),
                                     real.read_element(lane.c, index, mode.flushes));
      packed |= real.encode_element(result, mode) << (index * real.element_bits);
    }
    return packed;
  };
  return emit_scalar(
      decoder, operands, compute_elements,
      real.is_f64 || checks_narrow_nan ? get_nan_checking_handler(real.element_bits) : execute_lane_function);
}

double propagate_f64_nan(double result, std::initializer_list<double> operands) {
  if (!std::isnan(result)) return result;
  constexpr uint64_t kQuietBit = uint64_t{1} << 51;
  for (const double operand : operands) {
    if (std::isnan(operand)) return std::bit_cast<double>(std::bit_cast<uint64_t>(operand) | kQuietBit);
  }
  return std::bit_cast<double>(0xfff8000000000000);
}

Type take_float_type(Decoder& decoder) {
  return take_type_among(decoder, {"f16", "f16x2", "bf16", "bf16x2", "f32", "f64"});
}

std::optional<Rounding> take_rounding(Decoder& decoder) {
  return decoder.take_choice({"rn", "rz", "rm", "rp"}).transform([](size_t index) {
    return static_cast<Rounding>(index);
  });
}

bool take_flush(Decoder& decoder, Type type) {
  return (type == "f32" || type.name.starts_with("f16")) && decoder.take_modifier("ftz");
}

}  // namespace lanecheck::emulator::ptx::arithmetic
