// Conversions among integers and the formats of 16 bits or more.
#include "reference/emulator/amdgcn/vector/number_operation.h"

namespace lanecheck::emulator::amdgcn {
namespace {

// For a conversion whose result does not depend on the flushing of f32 subnormals.
NumberHandlers share_handler(Handler handler) { return {handler, handler}; }

uint32_t saturate_to_u32(float value) {
  const bool is_large = value >= 0x1p31F;
  return saturate_to_range(is_large ? value - 0x1p31F : value, 0, INT32_MAX) | (is_large ? 1U << 31 : 0);
}

NumberHandlers find_conversion_handlers(NumberType to, NumberType from) {
  using enum NumberType;
  if (to == f32) {
    if (from == f16) return share_handler(vectorise([](F16Pair a) { return a.low; }));
    if (from == bf16) return {vectorise([](uint32_t a) { return widen_bf16(a); })};
    if (from == i32) return share_handler(vectorise([](int32_t a) { return static_cast<float>(a); }));
    if (from == u32) return share_handler(vectorise([](uint32_t a) { return static_cast<float>(a); }));
  } else if (from == f32) {
    if (to == f16) return share_handler(vectorise([](float a) { return F16Pair{a, 0}; }));
    if (to == bf16) return vectorise_f32([](float a) { return narrow_to_bf16(a); });
    if (to == i32)
      return share_handler(vectorise([](float a) { return saturate_to_range(a, INT32_MIN, INT32_MAX); }));
    if (to == u32) return share_handler(vectorise([](float a) { return saturate_to_u32(a); }));
  }
  return {};
}

// Each source gives a half of the result.
DecodeFunction make_packing_decoder(const NumberOperation& conversion) {
  return [=](Decoder& decoder) {
    const std::vector<Register> sources =
        decode_sources(decoder, std::vector(2, get_operand_type(conversion.source_types[0])));
    const Register low = conversion.emit_intermediate(decoder, {sources[0]});
    const Register high = conversion.emit_intermediate(decoder, {sources[1]});
    emit_pack(decoder, decoder.decode_destination(0, OperandType::b32), low, high);
  };
}

void add_packing_opcodes(OpcodeTable& table) {
  using enum NumberType;
  for (const auto& [name, to, from] : {std::tuple{"cvt_pk_f16_f32", f16, f32},
                                       {"cvt_pk_bf16_f32", bf16, f32},
                                       {"cvt_pk_i16_f32", i16, f32},
                                       {"cvt_pk_u16_f32", u16, f32},
                                       {"cvt_pk_i16_i32", i16, i32},
                                       {"cvt_pk_u16_u32", u16, u32}}) {
    NumberOperation conversion = make_conversion(to, from);
    conversion.rounding = Rounding::nearest_even;
    add_opcodes(table, {name}, make_packing_decoder(conversion));
  }
  NumberOperation truncation = make_conversion(f16, f32);
  truncation.rounding = Rounding::toward_zero;
  truncation.handlers = share_handler(vectorise(
      [](float a) { return round_to_code(F16::kFormat, a, Overflow::ieee, Rounding::toward_zero); }));
  add_opcodes(table, {"cvt_pkrtz_f16_f32", "cvt_pk_rtz_f16_f32"}, make_packing_decoder(truncation));
}

// The conversions between f16 and 16-bit integers go through 32 bits, exactly.
void add_16_bit_integer_opcodes(OpcodeTable& table, const std::string& letter, NumberType type) {
  using enum NumberType;
  const auto decode_extended_source = [is_signed = type == i16](Decoder& decoder) {
    return emit_extraction(decoder, decoder.decode_source(0, OperandType::b16), {0, 16}, is_signed);
  };
  add_opcodes(table, {"cvt_" + letter + "32_" + letter + "16"}, [=](Decoder& decoder) {
    const Register word = decode_extended_source(decoder);
    decoder.emit_move(decoder.decode_destination(0, OperandType::b32), word);
  });
  add_opcodes(table, {"cvt_f16_" + letter + "16"}, [=](Decoder& decoder) {
    const Register value =
        make_conversion(f32, i32).emit_intermediate(decoder, {decode_extended_source(decoder)});
    make_conversion(f16, f32).emit_operation(decoder, decoder.decode_destination(0, OperandType::f16),
                                             {value});
  });
  add_opcodes(table, {"cvt_" + letter + "16_f16"}, [=](Decoder& decoder) {
    const Register value =
        make_conversion(f32, f16).emit_intermediate(decoder, {decoder.decode_source(0, OperandType::f16)});
    make_conversion(type, f32).emit_operation(decoder, decoder.decode_destination(0, OperandType::b16),
                                              {value});
  });
}

}  // namespace

NumberOperation make_conversion(NumberType to, NumberType from) {
  return {to,
          {from},
          FloatOperation::convert,
          [](double x, double, double, Rounding) { return x; },
          find_conversion_handlers(to, from)};
}

void add_conversion_opcodes(OpcodeTable& table) {
  using enum NumberType;
  const std::pair<std::string, NumberType> types[] = {{"f16", f16}, {"bf16", bf16}, {"f32", f32},
                                                      {"f64", f64}, {"i32", i32},   {"u32", u32}};
  for (const auto& [to_name, to] : types) {
    for (const auto& [from_name, from] : types)
      add_opcodes(table, {fmt::format("cvt_{}_{}", to_name, from_name)}, make_conversion(to, from));
  }
  add_16_bit_integer_opcodes(table, "i", i16);
  add_16_bit_integer_opcodes(table, "u", u16);
  add_packing_opcodes(table);

  const Handler convert_byte = vectorise([](uint32_t a, Immediate shift) {
    return static_cast<float>(static_cast<int32_t>(a >> shift.value & 0xff));
  });
  for (uint64_t byte = 0; byte < 4; ++byte) {
    add_opcodes(table, {"cvt_f32_ubyte" + std::to_string(byte)},
                LanewiseForm{OperandType::f32, {OperandType::b32}, convert_byte, {}, 8 * byte});
  }
  add_opcodes(table, {"cvt_flr_i32_f32", "cvt_floor_i32_f32"},
              NumberOperation{i32, {f32}, FloatOperation::other, [](double x, double, double, Rounding) {
                                return std::floor(x);
                              }});
  add_opcodes(table, {"cvt_rpi_i32_f32", "cvt_nearest_i32_f32"},
              NumberOperation{i32, {f32}, FloatOperation::other, [](double x, double, double, Rounding) {
                                return std::floor(x + 0.5);
                              }});
}

}  // namespace lanecheck::emulator::amdgcn
