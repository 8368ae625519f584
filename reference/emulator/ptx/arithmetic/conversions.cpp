// cvt.
#include "reference/emulator/ptx/arithmetic/float_operands.h"
#include "reference/emulator/ptx/arithmetic/integer_format.h"

namespace lanecheck::emulator::ptx::arithmetic {
namespace {

// cvt.pack
bool decode_saturating_pack(Decoder& decoder) {
  decoder.take_required_choice({"sat"});
  const size_t choice = decoder.take_required_choice({"u2", "s2", "u4", "s4", "u8", "s8", "u16", "s16"});
  const IntegerFormat format(2 << (choice / 2), choice % 2 == 1);
  take_type_among(decoder, {"s32"});
  if (format.bits < 16) take_type_among(decoder, {"b32"});
  return emit_scalar(decoder, decode_operands(decoder, kB32Type, format.bits < 16 ? 3 : 2), [=](Lane& lane) {
    uint64_t packed = lane.c;
    for (const uint64_t word : {lane.a, lane.b}) {
      packed =
          packed << format.bits | (format.saturate(static_cast<int32_t>(word)) & make_low_mask(format.bits));
    }
    return packed;
  });
}

// An integer conversion within 32 bits, as the immediate of a handler.
struct Extension {
  Extension(Type source, int result_bits)
      : unused_source_bits(32 - source.bits),
        unused_result_bits(32 - result_bits),
        sign(source.is_signed() ? 1U << (source.bits - 1) : 0) {}

  uint16_t unused_source_bits;
  uint16_t unused_result_bits;
  uint32_t sign;
};

uint32_t apply_extension(uint32_t word, Immediate immediate) {
  const auto extension = std::bit_cast<Extension>(immediate.value);
  const uint32_t value = word & ~0U >> extension.unused_source_bits;
  return ((value ^ extension.sign) - extension.sign) & ~0U >> extension.unused_result_bits;
}

// For a format whose values all fit in int32_t, as the immediate of a handler.
struct IntegerRange {
  explicit IntegerRange(IntegerFormat format)
      : min(static_cast<int32_t>(format.get_min())), max(static_cast<int32_t>(format.get_max())) {}

  int32_t clamp_value(int32_t value) const { return std::min(std::max(value, min), max); }

  int32_t min;
  int32_t max;
};

bool decode_integer_conversion(Decoder& decoder, Type to, Type from) {
  const Operands operands = decode_operands(decoder, to, {from});
  if (decoder.take_modifier("sat")) {
    if (from == "s32" && to.bits < 32) {
      const Handler handler = vectorise(
          [](int32_t a, Immediate range) { return std::bit_cast<IntegerRange>(range.value).clamp_value(a); });
      return emit_vector(decoder, operands, handler,
                         std::bit_cast<uint64_t>(IntegerRange(IntegerFormat(to))));
    }
    return emit_scalar(decoder, operands, [=](Lane& lane) -> uint64_t {
      return IntegerFormat(to).saturate(IntegerFormat(from).extend(lane.a));
    });
  }
  if (to.bits == from.bits && to.bits >= 32) return emit_vector(decoder, operands, get_move_handler(to.bits));

  const Extension extension(to.bits <= from.bits ? to : from, to.is_signed() ? 32 : std::min(to.bits, 32));
  Handler handler = vectorise([](uint32_t a, Immediate immediate) { return apply_extension(a, immediate); });
  if (from.bits == 64) {
    handler = vectorise([](uint64_t a, Immediate immediate) { return apply_extension(a, immediate); });
  } else if (to.bits == 64 && from.is_signed()) {
    handler = vectorise([](uint32_t a, Immediate immediate) {
      return int64_t{static_cast<int32_t>(apply_extension(a, immediate))};
    });
  } else if (to.bits == 64) {
    handler =
        vectorise([](uint32_t a, Immediate immediate) { return uint64_t{apply_extension(a, immediate)}; });
  }
  return emit_vector(decoder, operands, handler, std::bit_cast<uint64_t>(extension));
}

std::optional<Rounding> take_integral_rounding(Decoder& decoder) {
  return decoder.take_choice({"rni", "rzi", "rmi", "rpi"}).transform([](size_t index) {
    return static_cast<Rounding>(index);
  });
}

// Returns `function(std::integral_constant<Rounding, rounding>{})`.
template <class Function>
Handler visit_rounding(Rounding rounding, Function function) {
  using enum Rounding;
  if (rounding == toward_zero) return function(std::integral_constant<Rounding, toward_zero>{});
  if (rounding == down) return function(std::integral_constant<Rounding, down>{});
  if (rounding == up) return function(std::integral_constant<Rounding, up>{});
  return function(std::integral_constant<Rounding, nearest_even>{});
}

void require_scalar_float(Decoder& decoder, Type type) {
  decoder.require_supported(type == "f16" || type == "bf16" || type == "f32" || type == "f64",
                            "this pair of types has no such conversion");
}

bool decode_integer_to_float(Decoder& decoder, Type to, Type from) {
  require_scalar_float(decoder, to);
  const std::optional<Rounding> rounding = take_rounding(decoder);
  if (!rounding) decoder.reject_statement("it needs a rounding mode");
  const ResultMode mode{*rounding, decoder.take_modifier("ftz"), decoder.take_modifier("sat")};
  const Operands operands = decode_operands(decoder, to, {from});
  if (to == "f32" && from.bits <= 32 && mode.is_nearest_unclamped()) {
    const Extension extension(from, 32);
    const Handler handler =
        from == "u32" ? vectorise([](uint32_t a) { return static_cast<float>(a); })
                      : vectorise([](uint32_t a, Immediate immediate) {
                          return static_cast<float>(static_cast<int32_t>(apply_extension(a, immediate)));
                        });
    return emit_vector(decoder, operands, handler, std::bit_cast<uint64_t>(extension));
  }
  return emit_scalar(decoder, operands, [=, real = FloatType(to), format = IntegerFormat(from)](Lane& lane) {
    const Int128 value = format.extend(lane.a);
    const auto high = static_cast<double>(static_cast<int64_t>(value >> 32));
    const double low = static_cast<uint32_t>(value);
    if (value == 0) return uint64_t{0};
    return real.encode_element(real.is_f64 ? multiply_add_f64(high, 0x1p32, low, mode.rounding)
                                           : add_rounding_to_odd(high * 0x1p32, low, mode.rounding),
                               mode);
  });
}

bool decode_float_to_integer(Decoder& decoder, Type to, Type from) {
  require_scalar_float(decoder, from);
  const std::optional<Rounding> rounding = take_integral_rounding(decoder);
  if (!rounding) decoder.reject_statement("it needs an integer rounding mode");
  const bool flushes = from == "f32" && decoder.take_modifier("ftz");
  decoder.take_modifier("sat");  // These conversions always saturate.
  const Operands operands = decode_operands(decoder, to, {from});
  const IntegerFormat format(to);
  const bool is_flush_visible = flushes && (rounding == Rounding::down || rounding == Rounding::up);
  if (from == "f32" && format.get_max() <= INT32_MAX && !is_flush_visible) {
    const Handler handler = visit_rounding(*rounding, []<class Mode>(Mode) {
      return vectorise([](float a, Immediate range) {
        const auto [min, max] = std::bit_cast<IntegerRange>(range.value);
        return saturate_to_range(round_to_integral(a, Mode::value), min, max);
      });
    });
    return emit_vector(decoder, operands, handler, std::bit_cast<uint64_t>(IntegerRange(format)));
  }
  const uint64_t nan_result =
      from == "f64" || to.bits == 64 ? format.extend(uint64_t{1} << (to.bits - 1)) : 0;
  return emit_scalar(decoder, operands,
                     [=, mode = *rounding, real = FloatType(from)](Lane& lane) -> uint64_t {
                       const double value = real.read_element(lane.a, 0, flushes);
                       if (std::isnan(value)) return nan_result;
                       return format.saturate(
                           static_cast<Int128>(std::clamp(round_to_integral(value, mode), -0x1p64, 0x1p64)));
                     });
}

bool decode_tf32_conversion(Decoder& decoder, Type from) {
  constexpr FloatFormat kTf32Format{8, 10, 127, FloatFormat::Specials::ieee};
  constexpr int kUnusedBits = kF32Format.fraction_bits - kTf32Format.fraction_bits;
  decoder.require_supported(from == "f32", "this pair of types has no such conversion");
  const size_t rounding = decoder.take_required_choice({"rn", "rz", "rna"});
  const Operands operands = decode_operands(decoder, kB32Type, {from});
  if (rounding != 2) {
    const bool has_relu = decoder.take_modifier("relu");
    return emit_scalar(decoder, operands, [=](Lane& lane) {
      const auto value = std::bit_cast<float>(static_cast<uint32_t>(lane.a));
      return round_to_code(kTf32Format, has_relu && value <= 0 ? 0 : value, Overflow::ieee,
                           static_cast<Rounding>(rounding))
             << kUnusedBits;
    });
  }
  // ptxas expands .rna to integer operations, which truncate a NaN, and decrement it under .satfinite.
  const Handler handler = vectorise([](float a, Immediate saturates) {
    constexpr uint32_t kLastBit = 1U << kUnusedBits;
    const uint32_t rounded = (std::bit_cast<uint32_t>(a) + (std::isfinite(a) ? kLastBit / 2 : 0)) & -kLastBit;
    const uint32_t decrement = static_cast<uint32_t>(saturates.value) * kLastBit;
    return std::isfinite(std::bit_cast<float>(rounded)) ? rounded : rounded - decrement;
  });
  return emit_vector(decoder, operands, handler, decoder.take_modifier("satfinite") ? 1 : 0);
}

// To nearest even, from f32 or to it. `a` gives the upper element of a pair.
Handler find_half_conversion_handler(Type to, Type from) {
  if (to == "f32" && from == "f16") return vectorise([](uint32_t a) { return widen_code(F16::kFormat, a); });
  if (to == "f32" && from == "bf16") return vectorise([](uint32_t a) { return widen_bf16(a); });
  if (from != "f32") return nullptr;
  if (to == "f16") return vectorise([](float a) { return F16Pair{a, a}; });
  if (to == "f16x2") return vectorise([](float a, float b) { return F16Pair{b, a}; });
  if (to == "bf16") return vectorise([](float a) { return narrow_to_bf16(a); });
  if (to == "bf16x2")
    return vectorise([](float a, float b) { return narrow_to_bf16(a) << 16 | narrow_to_bf16(b); });
  return nullptr;
}

template <class Format>
uint32_t pack_fp8_pair(float high, float low) {
  return round_to_code<Format::kFormat>(high, Overflow::saturate) << 8 |
         round_to_code<Format::kFormat>(low, Overflow::saturate);
}

template <class Format>
Handler get_fp8_conversion_handler(Type to, Type from) {
  if (from == "f32") return vectorise([](float a, float b) { return pack_fp8_pair<Format>(a, b); });
  if (to != "f16x2") return vectorise([](F16Pair a) { return pack_fp8_pair<Format>(a.high, a.low); });
  return vectorise([](uint32_t a) {
    return F16Pair{widen_code(Format::kFormat, a), widen_code(Format::kFormat, a >> 8)};
  });
}

bool is_fp8_pair(Type type) { return type == "e4m3x2" || type == "e5m2x2"; }

Handler find_float_conversion_handler(Type to, Type from, const ResultMode& mode) {
  if (is_fp8_pair(to) || is_fp8_pair(from)) {
    if (mode.has_relu) return nullptr;
    return to == "e4m3x2" || from == "e4m3x2" ? get_fp8_conversion_handler<E4M3FN>(to, from)
                                              : get_fp8_conversion_handler<E5M2>(to, from);
  }
  // No f32 subnormal is near an f16 value, so .ftz changes nothing there.
  const bool is_flush_visible = mode.flushes && to != "f16" && from != "f16";
  return mode.is_nearest_unclamped() && !is_flush_visible ? find_half_conversion_handler(to, from) : nullptr;
}

// Between equal types, with an optional rounding to an integral value.
bool decode_integral_rounding(Decoder& decoder, Type type) {
  require_scalar_float(decoder, type);
  const std::optional<Rounding> rounding = take_integral_rounding(decoder);
  const ResultMode mode{.flushes = type == "f32" && decoder.take_modifier("ftz"),
                        .saturates = decoder.take_modifier("sat")};
  const Operands operands = decode_operands(decoder, type, 1);
  if (!rounding && type.bits >= 32 && !mode.flushes && !mode.saturates) {
    return emit_vector(decoder, operands, get_move_handler(type.bits));
  }
  if (type == "f32" && !mode.flushes && !rounding) {
    return emit_vector(decoder, operands, vectorise([](float a) { return clamp_to_unit_interval(a); }));
  }
  if (type == "f32" && !mode.flushes && !mode.saturates && rounding) {
    return emit_vector(
        decoder, operands, visit_rounding(*rounding, []<class Mode>(Mode) {
          return vectorise([](float a) { return canonicalise_nan(round_to_integral(a, Mode::value)); });
        }));
  }
  return emit_float_function(decoder, operands, type, mode, [=](double a, double, double) {
    return propagate_f64_nan(rounding ? round_to_integral(a, *rounding) : a, {a});
  });
}

// A conversion from or to f64 keeps a NaN's sign and the upper bits of its payload, and quiets it.
uint64_t convert_nan(uint64_t code, const FloatType& from, const FloatType& to) {
  const auto get_fraction_bits = [](const FloatType& type) {
    return type.is_f64 ? 52 : type.format.fraction_bits;
  };
  const uint64_t payload = code << (64 - get_fraction_bits(from)) >> (64 - get_fraction_bits(to));
  const uint64_t quiet_nan = make_low_mask(to.element_bits - 1) - make_low_mask(get_fraction_bits(to) - 1);
  return (code >> (from.element_bits - 1) & 1) << (to.element_bits - 1) | quiet_nan | payload;
}

void require_float_conversion(Decoder& decoder, Type to, Type from, const ResultMode& mode) {
  const bool is_nearest = mode.rounding == Rounding::nearest_even;
  if (is_fp8_pair(to)) {
    decoder.require_supported(
        (from == "f32" || from == "f16x2") && is_nearest && mode.overflow == Overflow::saturate,
        "FP8 results need .rn.satfinite and a source of f32 or f16x2");
  } else if (is_fp8_pair(from)) {
    decoder.require_supported(to == "f16x2" && mode.overflow == Overflow::ieee, "FP8 only widens to f16x2");
  } else {
    if (from != "f32" || (to != "f16x2" && to != "bf16x2")) require_scalar_float(decoder, to);
    require_scalar_float(decoder, from);
  }
}

bool decode_float_conversion(Decoder& decoder, Type to, Type from) {
  if (to.name == from.name) return decode_integral_rounding(decoder, to);
  decoder.lower_evidence(decoder.get_target().conversions);
  if (to == "tf32") return decode_tf32_conversion(decoder, from);
  const std::optional<Rounding> rounding = take_rounding(decoder);
  const FloatType result(to);
  const FloatType source(from);
  decoder.require_supported(rounding || result.element_bits >= source.element_bits,
                            "it needs a rounding mode");
  const ResultMode mode{rounding.value_or(Rounding::nearest_even),
                        (to == "f32" || from == "f32") && decoder.take_modifier("ftz"),
                        result.element_count == 1 && decoder.take_modifier("sat"),
                        decoder.take_modifier("relu"),
                        decoder.take_modifier("satfinite") ? Overflow::saturate : Overflow::ieee};
  require_float_conversion(decoder, to, from, mode);
  const bool has_two_sources = result.element_count > source.element_count;
  const Operands operands =
      has_two_sources ? decode_operands(decoder, to, {from, from}) : decode_operands(decoder, to, {from});
  if (const Handler handler = find_float_conversion_handler(to, from, mode)) {
    return emit_vector(decoder, operands, handler);
  }

  // .ftz applies to the f32 side only, and ptxas drops it from a conversion to f16.
  const bool flushes_source = mode.flushes && from == "f32" && to != "f16";
  ResultMode result_mode = mode;
  result_mode.flushes = mode.flushes && to == "f32";
  const bool keeps_payload = (source.is_f64 || result.is_f64) && !mode.saturates;
  return emit_scalar(decoder, operands, [=](Lane& lane) {
    const uint64_t word = has_two_sources ? lane.a << 32 | lane.b : lane.a;
    if (keeps_payload && std::isnan(source.read_element(word, 0))) {
      return convert_nan(flushes_source ? kF32Format.get_nan_code() : word, source, result);
    }
    uint64_t packed = 0;
    for (int index = 0; index < result.element_count; ++index) {
      const double value = source.read_element(word, index, flushes_source);
      packed |= result.encode_element(value, result_mode) << (index * result.element_bits);
    }
    return packed;
  });
}

bool decode_cvt(Decoder& decoder) {
  if (decoder.take_modifier("pack")) return decode_saturating_pack(decoder);
  const Type to = decoder.take_type();
  const Type from = decoder.take_type();
  for (const Type type : {to, from}) {
    decoder.require_supported(
        type.is_float() || type.is_signed() || type.kind == Type::Kind::unsigned_integer,
        "it needs numeric types");
    decoder.require_supported(type.is_float() || (type.bits >= 8 && !type.name.ends_with("x2")),
                              "it needs scalar integer types");
  }
  if (to.is_float()) {
    return from.is_float() ? decode_float_conversion(decoder, to, from)
                           : decode_integer_to_float(decoder, to, from);
  }
  return from.is_float() ? decode_float_to_integer(decoder, to, from)
                         : decode_integer_conversion(decoder, to, from);
}

}  // namespace

void add_conversion_opcodes(OpcodeTable& table) { table.emplace("cvt", decode_cvt); }

}  // namespace lanecheck::emulator::ptx::arithmetic
