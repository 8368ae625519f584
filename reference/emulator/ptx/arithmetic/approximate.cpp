// The approximate functions and divisions, as ptxas expands them around the special function unit.
#include "reference/emulator/ptx/arithmetic/float_operands.h"
#include "reference/numerics/special_function_unit.h"
#include "reference/numerics/special_functions.h"

namespace lanecheck::emulator::ptx::arithmetic {
namespace {

namespace unit = special_function_unit;

std::optional<float> find_float_constant(Decoder& decoder, size_t index, Type type) {
  return decoder.find_constant(decoder.get_operand(index), type).transform([](uint64_t bits) {
    return std::bit_cast<float>(static_cast<uint32_t>(bits));
  });
}

Register make_float_constant(Decoder& decoder, float value) {
  return decoder.make_constant(std::bit_cast<uint32_t>(value), 32);
}

// A division scales both operands, so that the divisor and its reciprocal are normal.
struct DivisionScales {
  float subnormal_scale;
  float large_scale;

  float select_scale(float divisor) const {
    return unit::is_below_normal(divisor) ? subnormal_scale : std::abs(divisor) > 0x1p126F ? large_scale : 1;
  }
};

// div.approx, div.full or rcp.approx on f32, whose result is the rounded product of two factors.
class Quotient {
 public:
  // Its operands start at `first_source`.
  Quotient(Decoder& decoder, bool is_reciprocal, size_t first_source) : decoder_(decoder) {
    const Type type = take_type_among(decoder, {"f32"});
    const bool is_full = decoder.take_required_choice({"approx", "full"}) == 1;
    decoder.require_supported(!is_reciprocal || !is_full, ".full applies to div only");
    flushes_ = decoder.take_modifier("ftz");
    scales_ = {flushes_ ? 1 : unit::kSubnormalScale, is_full || (is_reciprocal && !flushes_) ? 0.25F : 1};
    const size_t divisor_index = is_reciprocal ? first_source : first_source + 1;
    dividend_ = is_reciprocal ? make_float_constant(decoder, 1) : decoder.decode_source(first_source, type);
    divisor_ = decoder.decode_source(divisor_index, type);
    constant_divisor_ = find_float_constant(decoder, divisor_index, type);
    if (!constant_divisor_) decoder.lower_evidence(decoder.get_target().special_functions);
  }

  // Returns the reciprocal of the scaled divisor, and the scaled dividend.
  std::vector<Register> emit_factors() {
    if (constant_divisor_) return emit_constant_factors(*constant_divisor_);
    const Register reciprocal = decoder_.allocate_temporary(32);
    const Handler handler = vectorise([](float divisor, Immediate scales) {
      return unit::evaluate_rcp(divisor * std::bit_cast<DivisionScales>(scales.value).select_scale(divisor));
    });
    emit_vector(decoder_, {{reciprocal}, {divisor_}}, handler, std::bit_cast<uint64_t>(scales_));
    return {reciprocal, emit_scaled_dividend()};
  }

  bool is_flushing() const { return flushes_; }

 private:
  // ptxas rounds a constant's reciprocal correctly, but flushes it as the unit would.
  std::vector<Register> emit_constant_factors(float divisor) {
    const float scale = scales_.select_scale(divisor);
    const float reciprocal = flush_subnormal(1 / flush_subnormal(divisor * scale));
    return {make_float_constant(decoder_, reciprocal), scale == 1 ? dividend_ : emit_scaled_dividend()};
  }

  Register emit_scaled_dividend() {
    if (scales_.subnormal_scale == 1 && scales_.large_scale == 1) return dividend_;
    const Register scaled = decoder_.allocate_temporary(32);
    const Handler handler = visit_flush_mode(flushes_, []<class Access>(Access) {
      return vectorise([](float dividend, float divisor, Immediate scales) {
        return Access::finish(dividend * std::bit_cast<DivisionScales>(scales.value).select_scale(divisor));
      });
    });
    emit_vector(decoder_, {{scaled}, {dividend_, divisor_}}, handler, std::bit_cast<uint64_t>(scales_));
    return scaled;
  }

  Decoder& decoder_;
  bool flushes_;
  DivisionScales scales_;
  Register dividend_;
  Register divisor_;
  std::optional<float> constant_divisor_;
};

bool is_approximate(const Statement& statement) {
  return statement.has_modifier("approx") || statement.has_modifier("full");
}

bool decode_quotient(Decoder& decoder) {
  const Statement& statement = decoder.get_statement();
  if (!is_approximate(statement) || statement.has_modifier("f64")) return false;
  Quotient quotient(decoder, statement.mnemonic == "rcp", 1);
  const std::vector<Register> factors = quotient.emit_factors();
  return emit_vector(decoder, {{decoder.decode_destination(0, kB32Type)}, factors},
                     get_f32_product_handler(quotient.is_flushing()));
}

// lanecheck_factors.div.MODIFIERS x, y, a, b and lanecheck_factors.rcp.MODIFIERS x, y, a, which the fusion
// pass writes. x and y must be new registers.
bool decode_factors(Decoder& decoder) {
  Quotient quotient(decoder, decoder.take_required_choice({"div", "rcp"}) == 1, 2);
  const std::vector<Register> factors = quotient.emit_factors();
  for (size_t index = 0; index < factors.size(); ++index) {
    emit_vector(decoder, {{decoder.decode_destination(index, kB32Type)}, {factors[index]}},
                get_move_handler(32));
  }
  return true;
}

// rsqrt.approx.f64 refines the unit's result by one third-order step.
double compute_refined_rsqrt(double x) {
  if (!(x > 0) || std::isinf(x)) return propagate_f64_nan(1 / std::sqrt(x), {x});
  if (!std::isnormal(x)) return compute_refined_rsqrt(x * 0x1p54) * 0x1p27;
  const double estimate = approximate_rsqrt_f64(x);
  const double error = std::fma(x, -(estimate * estimate), 1);
  return std::fma(std::fma(error, 0.375, 0.5), estimate * error, estimate);
}

bool decode_f64_function(Decoder& decoder, const Operands& operands, bool flushes) {
  const std::string_view mnemonic = decoder.get_statement().mnemonic;
  decoder.require_supported(mnemonic == "rsqrt" || (mnemonic == "rcp" && flushes),
                            "it does not apply to f64");
  const auto function = mnemonic == "rcp" ? approximate_rcp_f64
                        : flushes         ? approximate_rsqrt_f64
                                          : compute_refined_rsqrt;
  return emit_scalar(decoder, operands, [=](Lane& lane) {
    return std::bit_cast<uint64_t>(function(std::bit_cast<double>(lane.a)));
  });
}

// The 16-bit forms truncate the f32 result.
bool decode_half_function(Decoder& decoder, const Operands& operands, Type type, bool flushes) {
  const std::string_view mnemonic = decoder.get_statement().mnemonic;
  decoder.require_supported((mnemonic == "ex2" || mnemonic == "tanh") &&
                                flushes == (mnemonic == "ex2" && type.name.starts_with("bf16")),
                            "it does not apply to this 16-bit format");
  const auto function = mnemonic == "ex2" ? approximate_ex2_code : approximate_tanh_code;
  return emit_scalar(decoder, operands, [=, real = FloatType(type)](Lane& lane) {
    const uint32_t low = function(real.format, lane.a);
    return real.element_count == 1 ? low : low | function(real.format, lane.a >> 16) << 16;
  });
}

// ptxas replaces a function of a constant by the correctly rounded value, except for tanh.
std::optional<float> fold_constant(std::string_view mnemonic, float constant, bool flushes) {
  if (mnemonic == "tanh") return std::nullopt;
  const double x = flushes || mnemonic == "sin" ? flush_subnormal(constant) : constant;
  const auto result = static_cast<float>(mnemonic == "ex2"    ? std::exp2(x)
                                         : mnemonic == "lg2"  ? std::log2(x)
                                         : mnemonic == "sin"  ? std::sin(x)
                                         : mnemonic == "cos"  ? std::cos(x)
                                         : mnemonic == "sqrt" ? std::sqrt(x)
                                                              : 1 / std::sqrt(x));
  return canonicalise_nan(flushes ? flush_subnormal(result) : result);
}

template <float (*Function)(float)>
Handler get_function_handler() {
  return vectorise([](float x) { return Function(x); });
}

Handler get_f32_function_handler(std::string_view mnemonic, bool flushes) {
  if (mnemonic == "sin") return get_function_handler<unit::evaluate_sin>();
  if (mnemonic == "cos") return get_function_handler<unit::evaluate_cos>();
  if (mnemonic == "tanh") return get_function_handler<unit::evaluate_tanh>();
  if (mnemonic == "ex2") {
    return flushes ? get_function_handler<unit::evaluate_ex2<>>()
                   : get_function_handler<unit::evaluate_ex2_with_subnormals>();
  }
  if (mnemonic == "lg2") {
    return flushes ? get_function_handler<approximate_lg2>()
                   : get_function_handler<approximate_lg2_with_subnormals>();
  }
  if (mnemonic == "sqrt") {
    return flushes ? get_function_handler<approximate_sqrt>()
                   : get_function_handler<approximate_sqrt_with_subnormals>();
  }
  return flushes ? get_function_handler<unit::evaluate_rsqrt>()
                 : get_function_handler<unit::evaluate_rsqrt_with_subnormals>();
}

bool decode_special_function(Decoder& decoder) {
  if (!decoder.take_modifier("approx")) return false;
  const std::string_view mnemonic = decoder.get_statement().mnemonic;
  const Type type = take_float_type(decoder);
  const bool flushes = mnemonic != "tanh" && decoder.take_modifier("ftz");
  const Operands operands = decode_operands(decoder, type, 1);
  if (const std::optional<float> constant = find_float_constant(decoder, 1, type)) {
    if (type != "f32") {
      decoder.lower_evidence(Evidence::assumed);  // How ptxas folds these is not measured.
    } else if (const std::optional<float> result = fold_constant(mnemonic, *constant, flushes)) {
      return emit_vector(decoder, {operands.destinations, {make_float_constant(decoder, *result)}},
                         get_move_handler(32));
    }
  }
  decoder.lower_evidence(decoder.get_target().special_functions);
  if (type == "f64") return decode_f64_function(decoder, operands, flushes);
  if (type != "f32") return decode_half_function(decoder, operands, type, flushes);
  return emit_vector(decoder, operands, get_f32_function_handler(mnemonic, flushes));
}

}  // namespace

void add_approximate_opcodes(OpcodeTable& table) {
  table.insert({{"div", decode_quotient}, {"rcp", decode_quotient}, {"lanecheck_factors", decode_factors}});
  for (const char* mnemonic : {"ex2", "lg2", "rcp", "rsqrt", "sqrt", "sin", "cos", "tanh"}) {
    table.emplace(mnemonic, decode_special_function);
  }
}

}  // namespace lanecheck::emulator::ptx::arithmetic
