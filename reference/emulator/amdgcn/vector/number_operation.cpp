#include "reference/emulator/amdgcn/vector/number_operation.h"

#include <algorithm>
#include <limits>

namespace lanecheck::emulator::amdgcn {
namespace {

bool is_integer(NumberType type) { return type >= NumberType::i16; }
bool is_f16(NumberType type) { return type == NumberType::f16 || type == NumberType::f16x2; }
bool is_narrow_float(NumberType type) { return type < NumberType::f32; }
int count_elements(NumberType type) { return type == NumberType::f16x2 ? 2 : 1; }

// How a scalar handler reads or writes one type.
struct NumberCodec {
  NumberType type;
  bool flushes;

  FloatFormat get_format() const {
    return is_f16(type) ? F16::kFormat : type == NumberType::bf16 ? BF16::kFormat : kF32Format;
  }
  int get_integer_bits() const { return type >= NumberType::i32 ? 32 : 16; }
  bool is_signed() const { return type == NumberType::i16 || type == NumberType::i32; }

  double flush_value(double value) const {
    if (type != NumberType::f64) return flush_subnormal(value, get_format());
    return std::abs(value) < std::numeric_limits<double>::min() ? std::copysign(0.0, value) : value;
  }

  double read_element(uint64_t word, int index) const {
    if (is_integer(type))
      return static_cast<double>(extract_integer(word, 0, get_integer_bits(), is_signed()));
    const double value = type == NumberType::f64
                             ? std::bit_cast<double>(word)
                             : widen_code(get_format(), static_cast<uint32_t>(word >> (16 * index)));
    return flushes ? flush_value(value) : value;
  }
};

struct ResultRule {
  NumberCodec codec;
  Rounding rounding = Rounding::nearest_even;
  bool saturates = false;  // FP16_OVFL, which keeps infinities.
  double output_scale = 1;
  bool is_clamped = false;
  bool clamps_nan = false;

  double round_value(double value) const {
    if (codec.type == NumberType::f64 || !std::isfinite(value)) return value;
    const FloatFormat format = codec.get_format();
    return widen_code(
        format, round_to_code(format, value, saturates ? Overflow::saturate : Overflow::ieee, rounding));
  }

  uint64_t encode_element(double value) const {
    if (is_integer(codec.type)) {
      const auto integer = static_cast<int64_t>(std::isnan(value) ? 0 : std::clamp(value, -0x1p32, 0x1p32));
      return encode_integer(integer, codec.get_integer_bits(), codec.is_signed(), true);
    }
    value = round_value(value);
    if (output_scale != 1)
      value = codec.flush_value(round_value(codec.flush_value(value) * output_scale)) + 0.0;
    if (codec.flushes) value = codec.flush_value(value);
    if (is_clamped && (clamps_nan || !std::isnan(value))) value = clamp_to_unit_interval(value);
    if (codec.type == NumberType::f64) return std::bit_cast<uint64_t>(value);
    if (codec.type == NumberType::f32) return std::bit_cast<uint32_t>(static_cast<float>(value));
    return round_to_code(codec.get_format(), value, Overflow::ieee, Rounding::nearest_even);
  }
};

bool select_flush_mode(NumberType type, bool flushes_f32, bool flushes_f16_f64) {
  return type == NumberType::f32 ? flushes_f32 : (is_f16(type) || type == NumberType::f64) && flushes_f16_f64;
}

ResultRule take_result_rule(Decoder& decoder, const NumberOperation& operation, const FloatMode& mode,
                            bool is_final) {
  const NumberType type = operation.result_type;
  ResultRule rule{{type, operation.always_flushes || select_flush_mode(type, mode.flushes_f32_results,
                                                                       mode.flushes_f16_f64_results)}};
  if (is_integer(type)) return rule;
  rule.rounding =
      operation.rounding.value_or(type == NumberType::f32 ? mode.f32_rounding : mode.f16_f64_rounding);
  rule.saturates = is_f16(type) && mode.saturates_f16;
  if (!is_final) return rule;
  rule.is_clamped = decoder.take_flag("clamp");
  rule.clamps_nan = mode.has_dx10_clamp;
  const double scale = static_cast<double>(decoder.take_integer("mul").value_or(1)) /
                       static_cast<double>(decoder.take_integer("div").value_or(1));
  if (!mode.is_ieee && (rule.codec.flushes || decoder.get_target().generation >= 0x1200))
    rule.output_scale = scale;
  return rule;
}

DataFlow describe_flow(const NumberOperation& operation, const ResultRule& rule) {
  const std::vector<NumberType>& types = operation.source_types;
  if (!is_narrow_float(operation.result_type) && std::ranges::none_of(types, is_narrow_float)) {
    if (types[0] != NumberType::f32) return {};
    DataFlow flow =
        make_f32_flow(operation.result_type == NumberType::f32 ? operation.operation : FloatOperation::other);
    for (size_t index = 0; index < types.size(); ++index)
      flow.control_sources |= is_integer(types[index]) ? 1U << index : 0;
    return flow;
  }
  if (operation.operation == FloatOperation::other || rule.output_scale != 1)
    return {FlowKind::opaque_rounding};

  const auto describe_operand = [](size_t index, NumberType type, int element) {
    const DType dtype = is_f16(type)               ? DType::f16
                        : type == NumberType::bf16 ? DType::bf16
                        : type == NumberType::f32  ? DType::f32
                                                   : DType::int32;
    return FloatOperand{static_cast<uint8_t>(index), dtype, static_cast<uint8_t>(2 * element)};
  };
  NarrowOperation narrow{.operation = operation.operation, .elements = {}, .rounding = rule.rounding};
  for (int element = 0; element < count_elements(operation.result_type); ++element) {
    auto& [result, sources] = narrow.elements.emplace_back();
    result = describe_operand(0, operation.result_type, element);
    for (const NumberType type : types) sources.push_back(describe_operand(sources.size(), type, element));
    if (operation.negates_second_source) sources[1].is_negated = true;
  }
  narrow.saturates = rule.saturates;
  if (rule.is_clamped) std::tie(narrow.minimum, narrow.maximum) = std::pair(0.0F, 1.0F);
  return make_narrow_flow(std::move(narrow));
}

Handler find_vector_handler(const NumberOperation& operation, std::span<const NumberCodec> source_codecs,
                            const ResultRule& rule) {
  if (rule.is_clamped || rule.saturates || rule.output_scale != 1 ||
      rule.rounding != operation.rounding.value_or(Rounding::nearest_even)) {
    return nullptr;
  }
  const auto are_all_codecs = [&](auto predicate) {
    return predicate(rule.codec) && std::ranges::all_of(source_codecs, predicate);
  };
  if (are_all_codecs([](NumberCodec codec) { return !codec.flushes; })) return operation.handlers.plain;
  if (are_all_codecs([](NumberCodec codec) { return codec.flushes == (codec.type == NumberType::f32); }))
    return operation.handlers.flushing;
  return nullptr;
}

}  // namespace

OperandType get_operand_type(NumberType type) {
  using enum OperandType;
  return std::array{f16, f16x2, bf16, f32, f64, b16, b16, b32, b32}.at(std::to_underlying(type));
}

void NumberOperation::operator()(Decoder& decoder) const {
  std::vector<OperandType> types(source_types.size());
  std::ranges::transform(source_types, types.begin(), get_operand_type);
  const std::vector<Register> sources = decode_sources(decoder, types);
  emit_operation(decoder, decoder.decode_destination(0, get_operand_type(result_type)), sources);
}

void NumberOperation::emit_operation(Decoder& decoder, Register destination,
                                     const std::vector<Register>& sources, bool is_final) const {
  const FloatMode mode = decoder.get_float_mode();
  const ResultRule rule = take_result_rule(decoder, *this, mode, is_final);
  std::array<NumberCodec, 3> codecs{};
  std::ranges::transform(source_types, codecs.begin(), [&](NumberType type) {
    return NumberCodec{type, always_flushes || select_flush_mode(type, mode.flushes_f32_inputs,
                                                                 mode.flushes_f16_f64_inputs)};
  });
  const DataFlow flow = describe_flow(*this, rule);
  if (const Handler handler =
          find_vector_handler(*this, std::span(codecs).first(source_types.size()), rule)) {
    decoder.emit_instruction(handler, {destination}, sources, flow);
    return;
  }
  const auto compute_lane = [codecs, rule, compute = function](Lane& lane) {
    uint64_t packed = 0;
    for (int index = 0; index < count_elements(rule.codec.type); ++index) {
      const double result =
          compute(codecs[0].read_element(lane.a, index), codecs[1].read_element(lane.b, index),
                  codecs[2].read_element(lane.c, index), rule.rounding);
      packed |= rule.encode_element(result) << (16 * index);
    }
    return packed;
  };
  emit_lane_function(decoder, destination, sources, compute_lane, flow);
}

Register NumberOperation::emit_intermediate(Decoder& decoder, const std::vector<Register>& sources) const {
  const Register result = decoder.allocate_temporary(result_type == NumberType::f64 ? 64 : 32);
  emit_operation(decoder, result, sources, false);
  return result;
}

}  // namespace lanecheck::emulator::amdgcn
