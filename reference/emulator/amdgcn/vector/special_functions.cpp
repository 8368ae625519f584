// The approximate functions, and the instructions that turn a reciprocal into a correctly rounded division.
#include "reference/emulator/amdgcn/vector/idioms.h"
#include "reference/emulator/amdgcn/vector/number_operation.h"
#include "reference/numerics/amd_arithmetic.h"

namespace lanecheck::emulator::amdgcn {
namespace {

using namespace amd_arithmetic;

struct SpecialFunction {
  FloatOperation operation;
  ElementFunction function;
  Handler f32_handler = nullptr;  // It flushes subnormals.
  // Whether later statements make the kernel's results independent of the estimate's last bits.
  bool (*is_corrected)(const Decoder& decoder) = nullptr;
  bool flushes_f32 = true;
};

template <class Function>
Handler vectorise_special_function(Function function) {
  return vectorise_flushing<Function>(+function);
}

// The manuals give only an error bound, so the result is the correctly rounded one, and assumed.
void add_special_function(OpcodeTable& table, const std::string& name, const SpecialFunction& special) {
  using enum NumberType;
  for (const auto& [suffix, type] : {std::pair{"_f16", f16}, {"_f32", f32}, {"_f64", f64}}) {
    const NumberOperation operation{type,
                                    {type},
                                    special.operation,
                                    special.function,
                                    {nullptr, type == f32 ? special.f32_handler : nullptr},
                                    Rounding::nearest_even,
                                    type == f32 && special.flushes_f32};
    add_opcodes(table, {name + suffix}, [operation, is_corrected = special.is_corrected](Decoder& decoder) {
      if (is_corrected == nullptr || !is_corrected(decoder)) decoder.lower_evidence(Evidence::assumed);
      operation(decoder);
    });
  }
}

FloatMode get_division_mode(Decoder& decoder, bool is_f64) {
  const FloatMode mode = decoder.get_float_mode();
  decoder.require_supported((is_f64 ? mode.f16_f64_rounding : mode.f32_rounding) == Rounding::nearest_even,
                            "it is implemented only for rounding to nearest");
  return mode;
}

template <class Real>
double compute_scaled_operand(double operand, double divisor, double dividend, Rounding /*rounding*/) {
  return scale_division_operand(static_cast<Real>(operand), static_cast<Real>(divisor),
                                static_cast<Real>(dividend));
}

template <class Real>
double compute_fixed_quotient(double quotient, double divisor, double dividend, Rounding /*rounding*/) {
  return fix_up_quotient(static_cast<Real>(quotient), static_cast<Real>(divisor),
                         static_cast<Real>(dividend));
}

template <class Real>
DecodeFunction make_scale_decoder(NumberType type, NumberHandlers handlers) {
  const NumberOperation operation{
      type, {type, type, type}, FloatOperation::other, compute_scaled_operand<Real>, handlers};
  return [=](Decoder& decoder) {
    get_division_mode(decoder, type == NumberType::f64);
    const std::vector<Register> sources = decode_sources(decoder, std::vector(3, get_operand_type(type)));
    if (decoder.get_destination(1).kind != Operand::Kind::none) {
      const Handler handler = vectorise(
          [](Real divisor, Real dividend) -> uint32_t { return is_quotient_scaled(divisor, dividend); });
      decoder.emit_instruction(handler, {decoder.decode_mask_destination(1)}, {sources[1], sources[2]});
    }
    operation.emit_operation(decoder, decoder.decode_destination(0, get_operand_type(type)), sources);
  };
}

// (a * b + c) * scale, rounded once. Rounding twice could only differ at a tie between subnormals.
double multiply_add_and_scale(double a, double b, double c, double scale) {
  const double sum = std::fma(a, b, c);
  const double error = std::fma(a, b, c - sum);
  const double half_spacing = std::numeric_limits<double>::denorm_min() / scale / 2;
  const bool is_tie = scale < 1 && error != 0 && std::abs(sum - sum * scale / scale) == half_spacing;
  return (is_tie ? sum + std::copysign(half_spacing, error) : sum) * scale;
}

// The immediate is 1 to flush a subnormal result. Sources are never flushed.
template <class Real>
void decode_scaled_multiply_add(Decoder& decoder) {
  constexpr bool kIsF64 = std::is_same_v<Real, double>;
  const OperandType type = kIsF64 ? OperandType::f64 : OperandType::f32;
  const FloatMode mode = get_division_mode(decoder, kIsF64);
  std::vector<Register> sources = decode_sources(decoder, std::vector(3, type));
  sources.insert(sources.end(), {decoder.decode_mask_source(3), decoder.get_lane_bits()});
  const Handler handler =
      vectorise([](Real a, Real b, Real c, uint32_t mask, uint32_t lane_bit, Immediate flushes) {
        const Real scale = (mask & lane_bit) != 0 ? get_quotient_scale(c) : 1;
        Real result = 0;
        if constexpr (kIsF64) {
          result = multiply_add_and_scale(a, b, c, scale);
        } else {
          result = static_cast<float>(add_rounding_to_odd(double{a} * b, c, Rounding::nearest_even) * scale);
        }
        const Real limit = flushes.value != 0 ? std::numeric_limits<Real>::min() : 0;
        return std::abs(result) < limit ? std::copysign(Real{0}, result) : result;
      });
  const DataFlow flow = kIsF64 ? DataFlow{} : DataFlow{.kind = FlowKind::f32, .control_sources = 0b11000};
  decoder.emit_instruction(handler, {decoder.decode_destination(0, type)}, sources, flow,
                           (kIsF64 ? mode.flushes_f16_f64_results : mode.flushes_f32_results) ? 1 : 0);
}

DecodeFunction make_fixup_decoder(NumberType type, ElementFunction function, NumberHandlers handlers = {}) {
  return [operation = NumberOperation{type, {type, type, type}, FloatOperation::other, function, handlers}](
             Decoder& decoder) {
    get_division_mode(decoder, operation.result_type != NumberType::f32);
    operation(decoder);
  };
}

void add_division_opcodes(OpcodeTable& table) {
  using enum NumberType;
  const NumberHandlers scale_handlers = vectorise_f32([](float operand, float divisor, float dividend) {
    return scale_division_operand(operand, divisor, dividend);
  });
  const NumberHandlers fixup_handlers = vectorise_f32([](float quotient, float divisor, float dividend) {
    return fix_up_quotient(quotient, divisor, dividend);
  });
  add_opcodes(table, {"div_scale_f32"}, make_scale_decoder<float>(f32, scale_handlers));
  add_opcodes(table, {"div_scale_f64"}, make_scale_decoder<double>(f64, {}));
  add_opcodes(table, {"div_fmas_f32"}, decode_scaled_multiply_add<float>);
  add_opcodes(table, {"div_fmas_f64"}, decode_scaled_multiply_add<double>);
  add_opcodes(table, {"div_fixup_f16"}, make_fixup_decoder(f16, compute_fixed_quotient<float>));
  add_opcodes(table, {"div_fixup_f32"},
              make_fixup_decoder(f32, compute_fixed_quotient<float>, fixup_handlers));
  add_opcodes(table, {"div_fixup_f64"}, make_fixup_decoder(f64, compute_fixed_quotient<double>));
}

}  // namespace

void add_special_function_opcodes(OpcodeTable& table) {
  using enum FloatOperation;
  const SpecialFunction reciprocal_function{
      reciprocal, [](double x, double, double, Rounding) { return 1 / x; },
      vectorise_special_function([](float x) { return 1 / x; }), is_reciprocal_corrected};
  add_special_function(table, "rcp", reciprocal_function);
  add_special_function(table, "rcp_iflag", reciprocal_function);
  add_special_function(
      table, "sqrt",
      {square_root, [](double x, double, double, Rounding) { return std::sqrt(x); },
       vectorise_special_function([](float x) { return std::sqrt(x); }), is_square_root_corrected});
  add_special_function(
      table, "rsq",
      {reciprocal_square_root, [](double x, double, double, Rounding) { return 1 / std::sqrt(x); },
       vectorise_special_function([](float x) { return static_cast<float>(1 / std::sqrt(double{x})); })});
  add_special_function(
      table, "exp",
      {exp2, [](double x, double, double, Rounding) { return compute_exp2(x); },
       vectorise_special_function([](float x) { return static_cast<float>(compute_exp2(x)); })});
  add_special_function(table, "log", {log2, [](double x, double, double, Rounding) { return std::log2(x); }});
  add_special_function(
      table, "sin",
      {.operation = other,
       .function = [](double x, double, double, Rounding) { return compute_sine_of_turns(x); },
       .flushes_f32 = false});
  add_special_function(
      table, "cos", {other, [](double x, double, double, Rounding) { return compute_cosine_of_turns(x); }});
  add_division_opcodes(table);
}

}  // namespace lanecheck::emulator::amdgcn
