// Conversions from and to FP8 and FP4.
#include "reference/emulator/amdgcn/vector/small_floats.h"

#include "reference/emulator/amdgcn/vector/number_operation.h"
#include "reference/numerics/amd_arithmetic.h"
#include "reference/numerics/convert.h"

namespace lanecheck::emulator::amdgcn {
namespace {

struct Fp8Handlers {
  Handler widen;        // The immediate is the bit offset of the code.
  Handler narrow_pair;  // The immediate is an Overflow.
};

template <class T>
Fp8Handlers make_fp8_handlers() {
  const Handler widen = vectorise([](uint32_t a, Immediate shift) {
    const float value = widen_code(T::kFormat, a >> shift.value);
    return std::isnan(value) ? amd_arithmetic::kDefaultNan<float> : value;
  });
  const Handler narrow_pair = vectorise([](float low, float high, Immediate overflow) {
    return round_to_code<T::kFormat>(low, static_cast<Overflow>(overflow.value)) |
           round_to_code<T::kFormat>(high, static_cast<Overflow>(overflow.value)) << 8;
  });
  return {widen, narrow_pair};
}

Fp8Handlers get_fp8_handlers(DType type) {
  if (type == DType::e4m3fn) return make_fp8_handlers<E4M3FN>();
  if (type == DType::e5m2) return make_fp8_handlers<E5M2>();
  return type == DType::e4m3fnuz ? make_fp8_handlers<E4M3FNUZ>() : make_fp8_handlers<E5M2FNUZ>();
}

// Widens element `index` of `codes` to f32.
void emit_widening(Decoder& decoder, DType nominal_type, Register destination, Register codes,
                   uint32_t index) {
  const DType type = select_fp8_dialect(decoder.get_target(), nominal_type);
  if (type == DType::e2m1) {
    return emit_lane_function(decoder, destination, {codes}, [=](Lane& lane) {
      return std::bit_cast<uint32_t>(widen_bits(type, static_cast<uint32_t>(lane.a >> 4 * index)));
    });
  }
  const DataFlow flow = make_narrow_flow(
      {FloatOperation::convert, {{{0, DType::f32}, {{0, type, static_cast<uint8_t>(index)}}}}});
  decoder.emit_instruction(get_fp8_handlers(type).widen, {destination}, {codes}, flow, uint64_t{8} * index);
}

// Narrows two f32 values into pair `pair_index` of the destination, and keeps its other bits.
void emit_narrowing(Decoder& decoder, DType nominal_type, const std::vector<Register>& values,
                    uint32_t pair_index) {
  const DType type = select_fp8_dialect(decoder.get_target(), nominal_type);
  const Register pair = decoder.allocate_temporary();
  if (type == DType::e2m1) {
    const auto narrow_pair = [=](Lane& lane) {
      const auto narrow = [=](uint64_t word) {
        return narrow_bits(type, std::bit_cast<float>(static_cast<uint32_t>(word)), Overflow::saturate);
      };
      return narrow(lane.a) | narrow(lane.b) << 4;
    };
    emit_lane_function(decoder, pair, values, narrow_pair, {FlowKind::opaque_rounding});
    return emit_partial_write(decoder, pair, pair_index, 1);
  }
  const bool saturates = decoder.get_float_mode().saturates_f16;
  const DataFlow flow =
      make_narrow_flow({.operation = FloatOperation::convert,
                        .elements = {{{0, type, 0}, {{0, DType::f32}}}, {{0, type, 1}, {{1, DType::f32}}}},
                        .saturates = saturates});
  decoder.emit_instruction(get_fp8_handlers(type).narrow_pair, {pair}, values, flow,
                           std::to_underlying(saturates ? Overflow::saturate : Overflow::ieee));
  emit_partial_write(decoder, pair, 2 * pair_index, 2);
}

void add_unscaled_opcodes(OpcodeTable& table, const std::string& name, DType type) {
  using enum OperandType;
  add_opcodes(table, {"cvt_f32_" + name}, [=](Decoder& decoder) {
    const Register codes = decoder.decode_source(0, b32);
    emit_widening(decoder, type, decoder.decode_destination(0, f32), codes,
                  take_bit_list(decoder, "byte_sel"));
  });
  add_opcodes(table, {"cvt_pk_f32_" + name}, [=](Decoder& decoder) {
    const Register codes = decoder.decode_source(0, b16);
    for (int element = 0; element < 2; ++element)
      emit_widening(decoder, type, decoder.decode_raw_destination(0, element), codes, element);
  });
  add_opcodes(table, {"cvt_pk_" + name + "_f32"}, [=](Decoder& decoder) {
    const bool is_high = (take_bit_list(decoder, "op_sel") & 0b100) != 0 ||
                         decoder.get_destination(0).part == Operand::Part::high;
    emit_narrowing(decoder, type, decode_sources(decoder, {f32, f32}), is_high ? 1 : 0);
  });
}

// Multiplies or divides by the E8M0 number in the exponent field of the statement's last source.
void emit_scaling(Decoder& decoder, Register destination, Register value, bool divides) {
  const Handler handler = vectorise([](float x, float scale, Immediate is_division) {
    const int field = amd_arithmetic::get_exponent_field(scale);
    const int exponent = is_division.value != 0 ? 127 - field : field - 127;
    const auto factor = std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
    return field == 255 ? amd_arithmetic::kDefaultNan<float> : static_cast<float>(x * factor);
  });
  const Register scale = decoder.decode_source(decoder.count_sources() - 1, OperandType::f32);
  decoder.emit_instruction(handler, {destination}, {value, scale}, make_f32_flow(), divides ? 1 : 0);
}

void emit_scaled_widening(Decoder& decoder, DType type, Register destination, uint32_t index) {
  const Register value = decoder.allocate_temporary();
  emit_widening(decoder, type, value, decode_unmodified_source(decoder, 0, OperandType::b32), index);
  emit_scaling(decoder, destination, value, false);
}

void decode_scaled_pair_widening(Decoder& decoder, DType type, NumberType result_type) {
  const uint32_t first_index = 2 * (take_bit_list(decoder, "op_sel") & (type == DType::e2m1 ? 0b11 : 0b1));
  std::array<Register, 2> elements;
  for (int element = 0; element < 2; ++element) {
    const bool is_f32 = result_type == NumberType::f32;
    elements[element] = is_f32 ? decoder.decode_raw_destination(0, element) : decoder.allocate_temporary();
    emit_scaled_widening(decoder, type, elements[element], first_index + element);
    if (is_f32) continue;
    NumberOperation conversion = make_conversion(result_type, NumberType::f32);
    conversion.rounding = Rounding::nearest_even;
    elements[element] = conversion.emit_intermediate(decoder, {elements[element]});
  }
  if (result_type != NumberType::f32)
    emit_pack(decoder, decoder.decode_raw_destination(0), elements[0], elements[1]);
}

void decode_scaled_pair_narrowing(Decoder& decoder, DType type, NumberType source_type) {
  std::vector<Register> values;
  if (source_type == NumberType::f32) {
    values = decode_sources(decoder, {OperandType::f32, OperandType::f32});
  } else {
    const Register pair = decode_unmodified_source(decoder, 0, get_operand_type(source_type));
    const Register high = emit_extraction(decoder, pair, {16, 16}, false);
    for (const Register half : {pair, high})
      values.push_back(make_conversion(NumberType::f32, source_type).emit_intermediate(decoder, {half}));
  }
  for (Register& value : values) {
    const Register scaled = decoder.allocate_temporary();
    emit_scaling(decoder, scaled, std::exchange(value, scaled), true);
  }
  // The destination's bit follows those of the sources, and FP4 has two.
  const uint32_t selectors = take_bit_list(decoder, "op_sel");
  emit_narrowing(decoder, type, values, selectors >> (type == DType::e2m1 ? 2 : decoder.count_sources()));
}

void add_scaled_opcodes(OpcodeTable& table, const std::string& name, DType type) {
  using enum NumberType;
  add_opcodes(table, {"cvt_scalef32_f32_" + name}, [=](Decoder& decoder) {
    emit_scaled_widening(decoder, type, decoder.decode_raw_destination(0),
                         take_bit_list(decoder, "op_sel") & 0b11);
  });
  for (const auto& [wide_name, wide_type] :
       {std::pair<std::string, NumberType>{"f32", f32}, {"f16", f16}, {"bf16", bf16}}) {
    add_opcodes(table, {fmt::format("cvt_scalef32_pk_{}_{}", wide_name, name)},
                [=](Decoder& decoder) { decode_scaled_pair_widening(decoder, type, wide_type); });
    add_opcodes(table, {fmt::format("cvt_scalef32_pk_{}_{}", name, wide_name)},
                [=](Decoder& decoder) { decode_scaled_pair_narrowing(decoder, type, wide_type); });
  }
}

}  // namespace

void add_small_float_opcodes(OpcodeTable& table) {
  for (const auto& [name, type] : {std::pair{"fp8", DType::e4m3fn}, {"bf8", DType::e5m2}}) {
    add_unscaled_opcodes(table, name, type);
    add_scaled_opcodes(table, name, type);
  }
  add_scaled_opcodes(table, "fp4", DType::e2m1);
}

}  // namespace lanecheck::emulator::amdgcn
