// Correctly rounded floating-point arithmetic.
#include "reference/emulator/ptx/arithmetic/float_operands.h"
#include "reference/emulator/ptx/arithmetic/integer_format.h"
#include "reference/emulator/ptx/arithmetic/nan_check.h"

namespace lanecheck::emulator::ptx::arithmetic {
namespace {

enum class FloatOperation { add, subtract, multiply, multiply_add, divide, reciprocal, square_root };

size_t count_sources(FloatOperation operation) {
  if (operation == FloatOperation::multiply_add) return 3;
  return operation == FloatOperation::reciprocal || operation == FloatOperation::square_root ? 1 : 2;
}

// For formats up to f32. Their products are exact in f64, and a quotient or root in f64 is a tie or a value
// of such a format only if it is exact.
double compute_for_narrow_format(FloatOperation operation, Rounding rounding, double a, double b, double c) {
  switch (operation) {
    case FloatOperation::add:
      return add_rounding_to_odd(a, b, rounding);
    case FloatOperation::subtract:
      return add_rounding_to_odd(a, -b, rounding);
    case FloatOperation::multiply:
      return a * b;
    case FloatOperation::multiply_add:
      return add_rounding_to_odd(a * b, c, rounding);
    case FloatOperation::divide:
      return a / b;
    case FloatOperation::reciprocal:
      return 1 / a;
    default:
      return std::sqrt(a);
  }
}

double compute_f64(FloatOperation operation, Rounding rounding, double a, double b, double c) {
  switch (operation) {
    case FloatOperation::add:
      return propagate_f64_nan(multiply_add_f64(a, 1, b, rounding), {b, a});
    case FloatOperation::subtract:
      return propagate_f64_nan(multiply_add_f64(a, 1, -b, rounding), {b, a});
    case FloatOperation::multiply:
      return propagate_f64_nan(multiply_f64(a, b, rounding), {b, a});
    case FloatOperation::multiply_add:
      return propagate_f64_nan(multiply_add_f64(a, b, c, rounding), {b, c, a});
    case FloatOperation::divide:
      return propagate_f64_nan(divide_f64(a, b, rounding), {a, b});
    case FloatOperation::reciprocal:
      return propagate_f64_nan(divide_f64(1, a, rounding), {a});
    default:
      return propagate_f64_nan(compute_sqrt_f64(a, rounding), {a});
  }
}

template <class Access>
Handler get_f32_handler(FloatOperation operation) {
  switch (operation) {
    case FloatOperation::add:
      return vectorise([](float a, float b) { return Access::finish(Access::read(a) + Access::read(b)); });
    case FloatOperation::subtract:
      return vectorise([](float a, float b) { return Access::finish(Access::read(a) - Access::read(b)); });
    case FloatOperation::multiply:
      return vectorise([](float a, float b) {
        return Access::finish(Access::read(a) * Access::read(b), 2 * Access::read(a) * Access::read(b));
      });
    case FloatOperation::multiply_add:
      return vectorise([](float a, float b, float c) {
        const float x = Access::read(a);
        const float y = Access::read(b);
        const float z = Access::read(c);
        return Access::finish(std::fma(x, y, z), std::fma(2 * x, y, 2 * z));
      });
    case FloatOperation::divide:
      return vectorise([](float a, float b) {
        return Access::finish(Access::read(a) / Access::read(b), 2 * Access::read(a) / Access::read(b));
      });
    case FloatOperation::reciprocal:
      return vectorise([](float a) { return Access::finish(1 / Access::read(a)); });
    default:
      return vectorise([](float a) { return Access::finish(std::sqrt(Access::read(a))); });
  }
}

// A scalar f16 form uses the pair's handler, since a register's upper bits are unspecified.
template <class Function, class... Words>
Handler get_half_handler(Type type) {
  if (type == "bf16")
    return vectorise([](Words... words) { return narrow_to_bf16(Function{}(widen_bf16(words)...)); });
  if (type == "bf16x2") {
    return vectorise([](Words... words) {
      return narrow_to_bf16(Function{}(widen_bf16(words)...)) |
             narrow_to_bf16(Function{}(widen_bf16(words >> 16)...)) << 16;
    });
  }
  return vectorise([](std::conditional_t<true, F16Pair, Words>... pairs) {
    return F16Pair{Function{}(pairs.low...), Function{}(pairs.high...)};
  });
}

struct HalfMultiplyAdd {
  float operator()(float a, float b, float c) const { return multiply_add_rounding_to_odd(a, b, c); }
};

// f32 has more than twice the precision of these formats, so sums and products may round to it first.
Handler get_half_handler(FloatOperation operation, Type type) {
  switch (operation) {
    case FloatOperation::add:
      return get_half_handler<std::plus<>, uint32_t, uint32_t>(type);
    case FloatOperation::subtract:
      return get_half_handler<std::minus<>, uint32_t, uint32_t>(type);
    case FloatOperation::multiply:
      return get_half_handler<std::multiplies<>, uint32_t, uint32_t>(type);
    default:
      return get_half_handler<HalfMultiplyAdd, uint32_t, uint32_t, uint32_t>(type);
  }
}

Handler find_float_handler(FloatOperation operation, Type type, const ResultMode& mode) {
  if (type == "f64" || !mode.is_unclamped()) return nullptr;
  if (type != "f32") return mode.flushes ? nullptr : get_half_handler(operation, type);
  if (mode.rounding == Rounding::nearest_even) {
    return visit_flush_mode(mode.flushes,
                            [=]<class Access>(Access) { return get_f32_handler<Access>(operation); });
  }
  // CUDA's expf has this one.
  if (operation != FloatOperation::multiply_add || mode.rounding != Rounding::down || mode.flushes)
    return nullptr;
  return vectorise([](float a, float b, float c) {
    const double sum = add_rounding_to_odd(double{a} * b, c, Rounding::down);
    return round_to_code(kF32Format, sum, Overflow::ieee, Rounding::down);
  });
}

bool decode_float_operation(Decoder& decoder, FloatOperation operation) {
  const Statement& statement = decoder.get_statement();
  if (!has_float_type(statement) || statement.has_modifier("approx") || statement.has_modifier("full")) {
    return false;
  }
  const Type type = take_float_type(decoder);
  const bool is_half = type != "f32" && type != "f64";
  const std::optional<Rounding> rounding = take_rounding(decoder);
  const bool is_multiply_add = operation == FloatOperation::multiply_add;
  const bool is_basic = operation <= FloatOperation::multiply_add;
  decoder.require_supported(rounding || operation < FloatOperation::multiply_add, "it needs a rounding mode");
  ResultMode mode{.rounding = rounding.value_or(Rounding::nearest_even),
                  .flushes = take_flush(decoder, type)};
  decoder.require_supported(!is_half || (is_basic && mode.rounding == Rounding::nearest_even),
                            "it does not apply to a 16-bit format");
  mode.saturates = is_basic && type != "f64" && decoder.take_modifier("sat");
  mode.has_relu = is_multiply_add && is_half && decoder.take_modifier("relu");

  const Operands operands = decode_operands(decoder, type, count_sources(operation));
  if (const Handler handler = find_float_handler(operation, type, mode)) {
    return emit_vector(decoder, operands, handler);
  }
  const auto compute = type == "f64" ? compute_f64 : compute_for_narrow_format;
  return emit_float_function(decoder, operands, type, mode, [=](double a, double b, double c) {
    return compute(operation, mode.rounding, a, b, c);
  });
}

template <FloatOperation Operation>
bool decode_float_arithmetic(Decoder& decoder) {
  return decode_float_operation(decoder, Operation);
}

// neg and abs are additions of -0 in the hardware, so they treat NaN as arithmetic does.
bool decode_float_sign_change(Decoder& decoder) {
  if (!has_float_type(decoder.get_statement())) return false;
  const bool is_negation = decoder.get_statement().mnemonic == "neg";
  const Type type = take_float_type(decoder);
  const bool flushes = take_flush(decoder, type);
  const Operands operands = decode_operands(decoder, type, 1);
  if (type == "f32") {
    return emit_vector(
        decoder, operands, visit_flush_mode(flushes, [=]<class Access>(Access) {
          return is_negation
                     ? vectorise_with_nan_check<32>([](float a) { return Access::finish(-a); })
                     : vectorise_with_nan_check<32>([](float a) { return Access::finish(std::abs(a)); });
        }));
  }
  if (type == "f64" || flushes) {
    const auto change_sign = [=](double a, double, double) {
      return propagate_f64_nan(is_negation ? -a : std::abs(a), {a});
    };
    return emit_float_function(decoder, operands, type, {.flushes = flushes}, change_sign,
                               /*checks_narrow_nan=*/true);
  }
  // The immediate is the code of infinity.
  constexpr auto change_signs = [](uint32_t signed_word, uint32_t infinity) {
    const auto finish = [=](uint32_t code) { return (code & 0x7fff) > infinity ? 0x7fff : code; };
    return finish(signed_word & 0xffff) | finish(signed_word >> 16) << 16;
  };
  using ChangeSigns = decltype(change_signs);
  const Handler handler = is_negation ? vectorise_with_nan_check<16>([](uint32_t a, Immediate infinity) {
    return ChangeSigns{}(a ^ 0x80008000, infinity.value);
  })
                                      : vectorise_with_nan_check<16>([](uint32_t a, Immediate infinity) {
                                          return ChangeSigns{}(a & 0x7fff7fff, infinity.value);
                                        });
  return emit_vector(decoder, operands, handler, FloatType(type).format.get_exponent_mask());
}

template <class Access>
Handler get_f32_extremum_handler(bool is_minimum) {
  return is_minimum ? vectorise_with_nan_check<32>(
                          [](float a, float b) { return Access::finish(select_minimum(a, b)); })
                    : vectorise_with_nan_check<32>(
                          [](float a, float b) { return Access::finish(select_maximum(a, b)); });
}

bool decode_float_extremum(Decoder& decoder) {
  if (!has_float_type(decoder.get_statement())) return false;
  const bool is_minimum = decoder.get_statement().mnemonic == "min";
  const Type type = take_float_type(decoder);
  const bool flushes = take_flush(decoder, type);
  const bool propagates_nan = type != "f64" && decoder.take_modifier("NaN");
  const bool has_xor_sign = type != "f64" && decoder.take_modifier("xorsign");
  if (has_xor_sign) decoder.take_required_choice({"abs"});
  const Operands operands = decode_operands(decoder, type, 2);

  if (type == "f32" && !propagates_nan && !has_xor_sign) {
    return emit_vector(decoder, operands, visit_flush_mode(flushes, [=]<class Access>(Access) {
                         return get_f32_extremum_handler<Access>(is_minimum);
                       }));
  }
  const FloatType real(type);
  const auto select_elements = [=](Lane& lane) {
    uint64_t packed = 0;
    for (int index = 0; index < real.element_count; ++index) {
      const int shift = index * real.element_bits;
      double a = real.read_element(lane.a, index, flushes);
      double b = real.read_element(lane.b, index, flushes);
      if (has_xor_sign) std::tie(a, b) = std::pair(std::abs(a), std::abs(b));
      double result = is_minimum ? select_minimum(a, b) : select_maximum(a, b);
      // A NaN that is ignored still contributes its sign.
      if (has_xor_sign && ((lane.a ^ lane.b) >> (shift + real.element_bits - 1) & 1) != 0) result = -result;
      if (propagates_nan && std::isunordered(a, b)) result = kCanonicalNan;
      packed |= real.encode_element(propagate_f64_nan(result, {b}), {}) << shift;
    }
    return packed;
  };
  return emit_scalar(decoder, operands, select_elements, get_nan_checking_handler(real.element_bits));
}

bool decode_copysign(Decoder& decoder) {
  const Type type = take_type_among(decoder, {"f32", "f64"});
  return emit_vector(decoder, decode_operands(decoder, type, 2), visit_word_type(type, []<class T>(T) {
                       return vectorise([](T sign, T magnitude) {
                         constexpr T kMagnitudeMask = ~T{0} >> 1;
                         return (sign & ~kMagnitudeMask) | (magnitude & kMagnitudeMask);
                       });
                     }));
}

}  // namespace

Handler get_f32_product_handler(bool flushes) {
  return visit_flush_mode(
      flushes, []<class Access>(Access) { return get_f32_handler<Access>(FloatOperation::multiply); });
}

void add_float_opcodes(OpcodeTable& table) {
  table.insert({{"add", decode_float_arithmetic<FloatOperation::add>},
                {"sub", decode_float_arithmetic<FloatOperation::subtract>},
                {"mul", decode_float_arithmetic<FloatOperation::multiply>},
                {"mad", decode_float_arithmetic<FloatOperation::multiply_add>},
                {"fma", decode_float_arithmetic<FloatOperation::multiply_add>},
                {"div", decode_float_arithmetic<FloatOperation::divide>},
                {"rcp", decode_float_arithmetic<FloatOperation::reciprocal>},
                {"sqrt", decode_float_arithmetic<FloatOperation::square_root>},
                {"neg", decode_float_sign_change},
                {"abs", decode_float_sign_change},
                {"min", decode_float_extremum},
                {"max", decode_float_extremum},
                {"copysign", decode_copysign}});
}

}  // namespace lanecheck::emulator::ptx::arithmetic
