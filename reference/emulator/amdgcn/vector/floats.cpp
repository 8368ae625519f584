// Correctly rounded floating-point arithmetic.
#include <limits>

#include "reference/emulator/amdgcn/vector/number_operation.h"

namespace lanecheck::emulator::amdgcn {
namespace {

// One operation in every floating-point type.
struct FloatFamily {
  size_t source_count;
  FloatOperation operation;
  ElementFunction function;
  NumberHandlers f32_handlers{};
  NumberHandlers f16_handlers{};
  ElementFunction f64_function = function;
  bool negates_second_source = false;

  NumberOperation make_operation(NumberType type) const {
    const bool is_f64 = type == NumberType::f64;
    return {.result_type = type,
            .source_types = std::vector(source_count, type),
            .operation = operation,
            .function = is_f64 ? f64_function : function,
            .handlers = is_f64                    ? NumberHandlers{}
                        : type == NumberType::f32 ? f32_handlers
                                                  : f16_handlers,
            .negates_second_source = negates_second_source};
  }
};

// Calls `add(prefix, suffix, type)` for f16, packed f16, f32 and f64.
void for_each_float_type(const std::function<void(const std::string&, const std::string&, NumberType)>& add) {
  add("", "_f16", NumberType::f16);
  add("pk_", "_f16", NumberType::f16x2);
  add("", "_f32", NumberType::f32);
  add("", "_f64", NumberType::f64);
}

void add_family(OpcodeTable& table, const std::vector<std::string>& names, const FloatFamily& family) {
  for_each_float_type([&](const std::string& prefix, const std::string& suffix, NumberType type) {
    for (const std::string& name : names)
      add_opcodes(table, {fmt::format("{}{}{}", prefix, name, suffix)}, family.make_operation(type));
  });
}

// `select_sources` rearranges or extends the statement's sources.
void add_variant(OpcodeTable& table, const std::string& name, const FloatFamily& family,
                 void (*select_sources)(Decoder& decoder, OperandType type, std::vector<Register>& sources)) {
  for_each_float_type([&](const std::string& prefix, const std::string& suffix, NumberType type) {
    add_opcodes(table, {fmt::format("{}{}{}", prefix, name, suffix)},
                [=, operation = family.make_operation(type)](Decoder& decoder) {
                  const OperandType operand_type = get_operand_type(type);
                  std::vector<Register> sources = decode_sources(decoder, {operand_type, operand_type});
                  select_sources(decoder, operand_type, sources);
                  operation.emit_operation(decoder, decoder.decode_destination(0, operand_type), sources);
                });
  });
}

void add_packed_f32(OpcodeTable& table, const std::string& name, const FloatFamily& family) {
  add_opcodes(table, {"pk_" + name + "_f32"},
              [operation = family.make_operation(NumberType::f32)](Decoder& decoder) {
                for (int element = 0; element < 2; ++element) {
                  std::vector<Register> sources;
                  while (sources.size() < operation.source_types.size())
                    sources.push_back(decoder.decode_f32_element(sources.size(), element));
                  operation.emit_operation(decoder, decoder.decode_raw_destination(0, element), sources);
                }
              });
}

// op_sel_hi marks the sources that are f16. An f16 result is rounded to f32 first.
void add_mixed_opcodes(OpcodeTable& table, const NumberOperation& multiply_add) {
  using enum NumberType;
  add_opcodes(table, {"fma_mix_f32", "fma_mixlo_f16", "fma_mixhi_f16"}, [=](Decoder& decoder) {
    const uint32_t f16_sources = take_bit_list(decoder, "op_sel_hi");
    decoder.take_integer("op_sel");
    std::vector<Register> sources;
    for (size_t index = 0; index < 3; ++index) {
      const NumberType type = (f16_sources >> index & 1) != 0 ? f16 : f32;
      const Register source = decoder.decode_source(index, get_operand_type(type));
      sources.push_back(type == f32 ? source
                                    : make_conversion(f32, f16).emit_intermediate(decoder, {source}));
    }
    const std::string& mnemonic = decoder.get_statement().mnemonic;
    if (mnemonic == "v_fma_mix_f32")
      return multiply_add.emit_operation(decoder, decoder.decode_raw_destination(0), sources);
    const Register half = decoder.allocate_temporary();
    make_conversion(f16, f32).emit_operation(decoder, half,
                                             {multiply_add.emit_intermediate(decoder, sources)});
    emit_partial_write(decoder, half, mnemonic == "v_fma_mixhi_f16" ? 2 : 0, 2);
  });
}

// f32 has more than twice the precision of f16, so sums and products of f16 may round to it first.
void add_basic_opcodes(OpcodeTable& table) {
  constexpr auto add = [](float a, float b) { return a + b; };
  constexpr auto subtract = [](float a, float b) { return a - b; };
  constexpr auto multiply = [](float a, float b) { return a * b; };
  const FloatFamily sum{
      2,
      FloatOperation::add,
      [](double a, double b, double, Rounding rounding) { return add_rounding_to_odd(a, b, rounding); },
      vectorise_f32(add),
      vectorise_f16(add),
      [](double a, double b, double, Rounding rounding) { return multiply_add_f64(a, 1, b, rounding); }};
  const FloatFamily difference{
      2,
      FloatOperation::add,
      [](double a, double b, double, Rounding rounding) { return add_rounding_to_odd(a, -b, rounding); },
      vectorise_f32(subtract),
      vectorise_f16(subtract),
      [](double a, double b, double, Rounding rounding) { return multiply_add_f64(a, 1, -b, rounding); },
      true};
  const FloatFamily product{
      2, FloatOperation::multiply,
      [](double a, double b, double, Rounding rounding) { return multiply_f64(a, b, rounding); },
      vectorise_f32(multiply), vectorise_f16(multiply)};
  const FloatFamily fused{
      3,
      FloatOperation::multiply_add,
      [](double a, double b, double c, Rounding rounding) { return add_rounding_to_odd(a * b, c, rounding); },
      vectorise_f32([](float a, float b, float c) { return std::fma(a, b, c); }),
      vectorise_f16([](float a, float b, float c) { return multiply_add_rounding_to_odd(a, b, c); }),
      multiply_add_f64};
  add_family(table, {"add"}, sum);
  add_family(table, {"sub"}, difference);
  add_family(table, {"mul"}, product);
  add_family(table, {"fma", "fmaak", "fmamk"}, fused);
  add_variant(table, "subrev", difference, [](Decoder&, OperandType, std::vector<Register>& sources) {
    std::swap(sources[0], sources[1]);
  });
  add_variant(table, "fmac", fused, [](Decoder& decoder, OperandType type, std::vector<Register>& sources) {
    sources.push_back(decoder.decode_accumulator(type));
  });
  add_packed_f32(table, "add", sum);
  add_packed_f32(table, "mul", product);
  add_packed_f32(table, "fma", fused);
  add_mixed_opcodes(table, fused.make_operation(NumberType::f32));
}

// `Function` takes two floats or two doubles.
template <class Function>
FloatFamily make_extremum_family(FloatOperation operation, Function /*function*/) {
  constexpr auto select = [](float a, float b) { return Function{}(a, b); };
  return {2, operation, [](double a, double b, double, Rounding) { return Function{}(a, b); },
          vectorise_f32(select), vectorise_f16(select)};
}

// second(first(a, b), c)
void add_extremum_pair(OpcodeTable& table, const std::vector<std::string>& names, const FloatFamily& first,
                       const FloatFamily& second) {
  for_each_float_type([&](const std::string& prefix, const std::string& suffix, NumberType type) {
    const auto decode = [type, inner = first.make_operation(type),
                         outer = second.make_operation(type)](Decoder& decoder) {
      const OperandType operand_type = get_operand_type(type);
      const std::vector<Register> sources = decode_sources(decoder, std::vector(3, operand_type));
      const Register partial = inner.emit_intermediate(decoder, {sources[0], sources[1]});
      outer.emit_operation(decoder, decoder.decode_destination(0, operand_type), {partial, sources[2]});
    };
    for (const std::string& name : names)
      add_opcodes(table, {fmt::format("{}{}{}", prefix, name, suffix)}, decode);
  });
}

template <class Real>
Real select_median(Real a, Real b, Real c) {
  const Real largest = select_maximum(select_maximum(a, b), c);
  const Real median = select_maximum(largest == a ? b : a, largest == a || largest == b ? c : b);
  return std::isunordered(a, b) || std::isnan(c) ? select_minimum(select_minimum(a, b), c) : median;
}

// min and max ignore a NaN operand, and minimum and maximum return it.
void add_extremum_opcodes(OpcodeTable& table) {
  using enum FloatOperation;
  const FloatFamily min = make_extremum_family(minimum, [](auto a, auto b) { return select_minimum(a, b); });
  const FloatFamily max = make_extremum_family(maximum, [](auto a, auto b) { return select_maximum(a, b); });
  const FloatFamily strict_min = make_extremum_family(
      minimum, [](auto a, auto b) { return std::isunordered(a, b) ? a + b : select_minimum(a, b); });
  const FloatFamily strict_max = make_extremum_family(
      maximum, [](auto a, auto b) { return std::isunordered(a, b) ? a + b : select_maximum(a, b); });
  add_family(table, {"min", "min_num"}, min);
  add_family(table, {"max", "max_num"}, max);
  add_family(table, {"minimum"}, strict_min);
  add_family(table, {"maximum"}, strict_max);
  add_extremum_pair(table, {"min3", "min3_num"}, min, min);
  add_extremum_pair(table, {"max3", "max3_num"}, max, max);
  // Every softmax has this one, so it is a single instruction.
  add_opcodes(
      table, {"max3_f32", "max3_num_f32"},
      FloatFamily{
          3, maximum,
          [](double a, double b, double c, Rounding) { return select_maximum(select_maximum(a, b), c); },
          vectorise_f32([](float a, float b, float c) { return select_maximum(select_maximum(a, b), c); })}
          .make_operation(NumberType::f32));
  add_extremum_pair(table, {"minmax", "minmax_num"}, min, max);
  add_extremum_pair(table, {"maxmin", "maxmin_num"}, max, min);
  add_extremum_pair(table, {"minimum3"}, strict_min, strict_min);
  add_extremum_pair(table, {"maximum3"}, strict_max, strict_max);
  add_extremum_pair(table, {"minimummaximum"}, strict_min, strict_max);
  add_extremum_pair(table, {"maximumminimum"}, strict_max, strict_min);
  add_family(table, {"med3", "med3_num"},
             {3, other, [](double a, double b, double c, Rounding) { return select_median(a, b, c); },
              vectorise_f32([](float a, float b, float c) { return select_median(a, b, c); })});
}

template <Rounding Mode>
FloatFamily make_integral_family() {
  return {1, FloatOperation::other,
          [](double a, double, double, Rounding) { return round_to_integral(a, Mode); },
          vectorise_f32([](float a) { return round_to_integral(a, Mode); })};
}

// x - floor(x), kept below 1 in a format with `FractionBits`.
template <int FractionBits>
double compute_fraction(double x, double /*b*/, double /*c*/, Rounding rounding) {
  const double fraction = FractionBits == 52 ? multiply_add_f64(x, 1, -std::floor(x), rounding)
                                             : add_rounding_to_odd(x, -std::floor(x), rounding);
  return std::min(fraction, 1 - std::ldexp(1.0, -FractionBits - 1));
}

double scale_by_power_of_two(double x, double exponent, double /*c*/, Rounding /*rounding*/) {
  return std::ldexp(x, static_cast<int>(std::clamp(exponent, -400.0, 400.0)));
}

double scale_f64_by_power_of_two(double x, double exponent, double /*c*/, Rounding rounding) {
  // Scaling to just above the subnormal range, or just below overflow, is exact.
  const double total = std::clamp(std::logb(x) + exponent, -1200.0, 1200.0);
  if (!std::isfinite(x) || x == 0) return x;
  const double exact_part = std::clamp(total, -1000.0, 1000.0);
  return multiply_f64(std::ldexp(x, static_cast<int>(exact_part - std::logb(x))),
                      std::exp2(total - exact_part), rounding);
}

void add_exponent_opcodes(OpcodeTable& table) {
  using enum NumberType;
  constexpr FloatOperation kOther = FloatOperation::other;
  add_family(table, {"rndne"}, make_integral_family<Rounding::nearest_even>());
  add_family(table, {"trunc"}, make_integral_family<Rounding::toward_zero>());
  add_family(table, {"floor"}, make_integral_family<Rounding::down>());
  add_family(table, {"ceil"}, make_integral_family<Rounding::up>());
  add_opcodes(table, {"fract_f16"}, NumberOperation{f16, {f16}, kOther, compute_fraction<10>});
  add_opcodes(table, {"fract_f32"}, NumberOperation{f32, {f32}, kOther, compute_fraction<23>});
  add_opcodes(table, {"fract_f64"}, NumberOperation{f64, {f64}, kOther, compute_fraction<52>});

  const NumberHandlers scale_f32 = vectorise_f32([](float x, int32_t exponent) {
    const auto field = static_cast<uint64_t>(std::min(std::max(exponent, -400), 400) + 1023);
    return static_cast<float>(x * std::bit_cast<double>(field << 52));
  });
  add_opcodes(table, {"ldexp_f16"}, NumberOperation{f16, {f16, i16}, kOther, scale_by_power_of_two});
  add_opcodes(table, {"ldexp_f32"},
              NumberOperation{f32, {f32, i32}, kOther, scale_by_power_of_two, scale_f32});
  add_opcodes(table, {"ldexp_f64"}, NumberOperation{f64, {f64, i32}, kOther, scale_f64_by_power_of_two});

  const ElementFunction get_significand = [](double x, double, double, Rounding) {
    int exponent = 0;
    return std::frexp(x, &exponent);
  };
  const ElementFunction get_exponent = [](double x, double, double, Rounding) {
    return std::isfinite(x) && x != 0 ? std::logb(x) + 1 : 0;
  };
  add_family(table, {"frexp_mant"}, {1, kOther, get_significand});
  add_opcodes(table, {"frexp_exp_i16_f16"}, NumberOperation{i16, {f16}, kOther, get_exponent});
  add_opcodes(table, {"frexp_exp_i32_f32"}, NumberOperation{i32, {f32}, kOther, get_exponent});
  add_opcodes(table, {"frexp_exp_i32_f64"}, NumberOperation{i32, {f64}, kOther, get_exponent});
}

}  // namespace

void add_float_opcodes(OpcodeTable& table) {
  add_basic_opcodes(table);
  add_extremum_opcodes(table);
  add_exponent_opcodes(table);
}

}  // namespace lanecheck::emulator::amdgcn
