// Integer arithmetic.
#include "reference/emulator/amdgcn/vector/idioms.h"
#include "reference/emulator/amdgcn/vector/lowering.h"

namespace lanecheck::emulator::amdgcn {
namespace {

// An operation that exists for 16 and 32 bits, and for packed pairs.
struct IntegerOperation {
  size_t source_count;
  int64_t (*compute_exactly)(int64_t a, int64_t b, int64_t c);
  // For unsigned and signed operands.
  std::array<Handler, 2> word_handlers;
  std::array<Handler, 2> pair_handlers;
};

template <class Function, class... Words>
std::pair<Handler, Handler> get_word_and_pair_handlers() {
  return {vectorise([](Words... words) { return Function{}(words...); }), vectorise([](Words... words) {
            return (static_cast<uint32_t>(Function{}(extend_low_half(words)...)) & 0xffff) |
                   static_cast<uint32_t>(Function{}((words >> 16)...)) << 16;
          })};
}

// `Signed` is uint32_t for an operation that wraps, whose bits do not depend on the signedness.
template <class Signed, class Function>
IntegerOperation make_integer_operation(Function /*function*/) {
  constexpr bool kIsBinary = std::is_invocable_v<Function, int64_t, int64_t>;
  const auto get_handlers = []<class T>(T) {
    if constexpr (kIsBinary) {
      return get_word_and_pair_handlers<Function, T, T>();
    } else {
      return get_word_and_pair_handlers<Function, T, T, T>();
    }
  };
  const auto compute_exactly = [](int64_t a, int64_t b, [[maybe_unused]] int64_t c) -> int64_t {
    if constexpr (kIsBinary) {
      return Function{}(a, b);
    } else {
      return Function{}(a, b, c);
    }
  };
  const auto [unsigned_word, unsigned_pair] = get_handlers(uint32_t{});
  const auto [signed_word, signed_pair] = get_handlers(Signed{});
  return {kIsBinary ? 2U : 3U, compute_exactly, {unsigned_word, signed_word}, {unsigned_pair, signed_pair}};
}

void decode_integer_operation(Decoder& decoder, const IntegerOperation& operation, OperandType type,
                              bool is_signed) {
  const std::vector source_types(operation.source_count, type);
  const int bits = type == OperandType::b32 ? 32 : 16;
  if (!decoder.take_flag("clamp")) {
    const auto& handlers = bits == 32 ? operation.word_handlers : operation.pair_handlers;
    return LanewiseForm{type, source_types, handlers[is_signed ? 1 : 0]}(decoder);
  }
  ScalarForm{type, source_types, [=, compute = operation.compute_exactly](Lane& lane) {
               uint64_t packed = 0;
               for (int index = 0; index < 32 / bits; ++index) {
                 const auto extract = [&](uint64_t word) {
                   return extract_integer(word, index, bits, is_signed);
                 };
                 const int64_t result = compute(extract(lane.a), extract(lane.b), extract(lane.c));
                 packed |= encode_integer(result, bits, is_signed, true) << (index * bits);
               }
               return packed;
             }}(decoder);
}

void add_integer_operation(OpcodeTable& table, const std::vector<std::string>& names,
                           const IntegerOperation& operation) {
  for (const bool is_signed : {false, true}) {
    const auto make_decoder = [&](OperandType type) -> DecodeFunction {
      return [=](Decoder& decoder) { decode_integer_operation(decoder, operation, type, is_signed); };
    };
    for (const std::string& name : names) {
      const std::string stem = name + (is_signed ? "_i" : "_u");
      add_opcodes(table, {stem + "32"}, make_decoder(OperandType::b32));
      add_opcodes(table, {stem + "16"}, make_decoder(OperandType::b16));
      add_opcodes(table, {"pk_" + stem + "16"}, make_decoder(OperandType::b16x2));
    }
  }
}

void add_common_integer_opcodes(OpcodeTable& table) {
  const auto add_wrapping = [&](const std::vector<std::string>& names, auto function) {
    add_integer_operation(table, names, make_integer_operation<uint32_t>(function));
  };
  const auto add_ordering = [&](const std::string& name, auto function) {
    add_integer_operation(table, {name}, make_integer_operation<int32_t>(function));
  };
  add_wrapping({"add", "add_nc"}, [](auto a, auto b) { return a + b; });
  add_wrapping({"sub", "sub_nc"}, [](auto a, auto b) { return a - b; });
  add_wrapping({"subrev", "subrev_nc"}, [](auto a, auto b) { return b - a; });
  add_wrapping({"mul_lo"}, [](auto a, auto b) { return a * b; });
  add_wrapping({"mad", "mad_legacy"}, [](auto a, auto b, auto c) { return a * b + c; });
  add_ordering("min", [](auto a, auto b) { return std::min(a, b); });
  add_ordering("max", [](auto a, auto b) { return std::max(a, b); });
  add_ordering("min3", [](auto a, auto b, auto c) { return std::min(std::min(a, b), c); });
  add_ordering("max3", [](auto a, auto b, auto c) { return std::max(std::max(a, b), c); });
  add_ordering("minmax", [](auto a, auto b, auto c) { return std::max(std::min(a, b), c); });
  add_ordering("maxmin", [](auto a, auto b, auto c) { return std::min(std::max(a, b), c); });
  add_ordering("med3",
               [](auto a, auto b, auto c) { return std::max(std::min(a, b), std::min(std::max(a, b), c)); });
}

bool has_carry_destination(const Decoder& decoder) {
  return decoder.get_destination(1).kind != Operand::Kind::none;
}

template <bool IsSubtraction>
void decode_carrying_operation(Decoder& decoder) {
  using enum OperandType;
  std::vector<Register> sources = decode_sources(decoder, {b32, b32});
  if (decoder.get_statement().mnemonic.contains("rev")) std::swap(sources[0], sources[1]);
  sources.push_back(decoder.count_sources() == 3 ? decoder.decode_mask_source(2) : decoder.make_constant(0));
  sources.push_back(decoder.get_lane_bits());
  if (has_carry_destination(decoder)) {
    const Handler handler =
        vectorise([](uint32_t a, uint32_t b, uint32_t mask, uint32_t lane_bit) -> uint32_t {
          const uint32_t limit = IsSubtraction ? a : ~a;
          return (b > limit) | ((b == limit) & ((mask & lane_bit) != 0));
        });
    decoder.emit_instruction(handler, {decoder.decode_mask_destination(1)}, sources);
  }
  const Handler handler = vectorise([](uint32_t a, uint32_t b, uint32_t mask, uint32_t lane_bit) {
    const uint32_t term = b + ((mask & lane_bit) != 0 ? 1 : 0);
    return IsSubtraction ? a - term : a + term;
  });
  decoder.emit_instruction(handler, {decoder.decode_destination(0, b32)}, sources);
}

// The 64-bit product of two values of type T.
template <class T>
uint64_t multiply_wide(T a, T b) {
  return static_cast<uint64_t>(a) * static_cast<uint64_t>(b);
}

// The second destination is bit 64 of the exact result.
template <class T>
void decode_wide_multiply_add(Decoder& decoder) {
  using enum OperandType;
  const std::vector<Register> sources = decode_sources(decoder, {b32, b32, std::is_signed_v<T> ? i64 : b64});
  if (has_carry_destination(decoder)) {
    const Handler handler = vectorise([](T a, T b, uint64_t c) {
      const uint64_t product = multiply_wide(a, b);
      const uint64_t carries = (product & c) | ((product | c) & ~(product + c));
      return static_cast<uint32_t>((std::is_signed_v<T> ? carries ^ product ^ c : carries) >> 63);
    });
    decoder.emit_instruction(handler, {decoder.decode_mask_destination(1)}, sources);
  }
  decoder.emit_instruction(vectorise([](T a, T b, uint64_t c) { return multiply_wide(a, b) + c; }),
                           {decoder.decode_destination(0, b64)}, sources);
}

template <class T>
T extend_24_bits(T word) {
  return static_cast<T>(static_cast<uint32_t>(word) << 8) >> 8;
}

// `letter` is "i" or "u", as T is signed or not.
template <class T>
void add_multiplication_opcodes(OpcodeTable& table, const std::string& letter) {
  using enum OperandType;
  const auto name_types = [&](const char* result_bits, const char* source_bits) {
    return letter + result_bits + "_" + letter + source_bits;
  };
  const Handler multiply_high =
      vectorise([](T a, T b) { return static_cast<uint32_t>(multiply_wide(a, b) >> 32); });
  const Handler multiply_24 = vectorise([](T a, T b) {
    return static_cast<uint32_t>(extend_24_bits(a)) * static_cast<uint32_t>(extend_24_bits(b));
  });
  const Handler multiply_high_24 = vectorise([](T a, T b) {
    return static_cast<uint32_t>(multiply_wide(extend_24_bits(a), extend_24_bits(b)) >> 32);
  });
  const Handler multiply_add_24 = vectorise([](T a, T b, uint32_t c) {
    return static_cast<uint32_t>(extend_24_bits(a)) * static_cast<uint32_t>(extend_24_bits(b)) + c;
  });
  const Handler multiply_add_16 = vectorise([](T a, T b, uint32_t c) {
    return static_cast<uint32_t>(extend_low_half(a) * extend_low_half(b)) + c;
  });
  add_opcodes(table, {"mul_hi_" + letter + "32"}, LanewiseForm{b32, {b32, b32}, multiply_high});
  add_opcodes(table, {"mul_" + name_types("32", "24")}, LanewiseForm{b32, {b32, b32}, multiply_24});
  add_opcodes(table, {"mul_hi_" + name_types("32", "24")}, LanewiseForm{b32, {b32, b32}, multiply_high_24});
  add_opcodes(table, {"mad_" + name_types("32", "24")}, LanewiseForm{b32, {b32, b32, b32}, multiply_add_24});
  add_opcodes(table, {"mad_" + name_types("32", "16")}, LanewiseForm{b32, {b16, b16, b32}, multiply_add_16});
  add_opcodes(table, {"mad_" + name_types("64", "32"), "mad_co_" + name_types("64", "32")},
              decode_wide_multiply_add<T>);
}

void decode_three_way_sum(Decoder& decoder) {
  using enum OperandType;
  DataFlow flow;
  if (const std::optional<size_t> index = find_bf16_rounding_source(decoder)) {
    flow = make_narrow_flow(
        {FloatOperation::convert, {{{0, DType::bf16, 2}, {{static_cast<uint8_t>(*index), DType::f32}}}}});
  }
  const Handler handler = vectorise([](uint32_t a, uint32_t b, uint32_t c) { return a + b + c; });
  LanewiseForm{b32, {b32, b32, b32}, handler, flow}(decoder);
}

void add_fused_sum_opcodes(OpcodeTable& table) {
  using enum OperandType;
  const auto add_function = [&](const std::string& name, Handler handler) {
    add_opcodes(table, {name}, LanewiseForm{b32, {b32, b32, b32}, handler});
  };
  add_opcodes(table, {"add3_u32"}, decode_three_way_sum);
  add_function("lshl_add_u32",
               vectorise([](uint32_t a, uint32_t count, uint32_t c) { return (a << count % 32) + c; }));
  add_function("add_lshl_u32",
               vectorise([](uint32_t a, uint32_t b, uint32_t count) { return (a + b) << count % 32; }));
  add_function("xad_u32", vectorise([](uint32_t a, uint32_t b, uint32_t c) { return (a ^ b) + c; }));
  add_function("sad_u32", vectorise([](uint32_t a, uint32_t b, uint32_t c) {
                 return std::max(a, b) - std::min(a, b) + c;
               }));
  // A count above 4 acts as 0.
  const Handler shift_and_add = vectorise([](uint64_t a, uint32_t count, uint64_t c) {
    return (a << uint64_t{count % 8 > 4 ? 0 : count % 8}) + c;
  });
  add_opcodes(table, {"lshl_add_u64"}, LanewiseForm{b64, {b64, b32, b64}, shift_and_add});
}

// Two values, saturated to bytes.
void add_byte_packing_opcodes(OpcodeTable& table) {
  using enum OperandType;
  const auto pack_bytes = [](int64_t low, int64_t high, bool is_signed) {
    return encode_integer(low, 8, is_signed, true) | encode_integer(high, 8, is_signed, true) << 8;
  };
  add_opcodes(table, {"sat_pk_u8_i16"}, ScalarForm{b16, {b32}, [=](Lane& lane) {
                                                     return pack_bytes(extract_integer(lane.a, 0, 16, true),
                                                                       extract_integer(lane.a, 1, 16, true),
                                                                       false);
                                                   }});
  for (const bool is_signed : {false, true}) {
    add_opcodes(table, {is_signed ? "ashr_pk_i8_i32" : "ashr_pk_u8_i32"}, [=](Decoder& decoder) {
      const Register bytes = decoder.allocate_temporary();
      emit_lane_function(decoder, bytes, decode_sources(decoder, {b32, b32, b32}), [=](Lane& lane) {
        return pack_bytes(static_cast<int32_t>(lane.a) >> lane.c % 32,
                          static_cast<int32_t>(lane.b) >> lane.c % 32, is_signed);
      });
      emit_partial_write(decoder, bytes, 0, 2);
    });
  }
}

}  // namespace

void add_integer_opcodes(OpcodeTable& table) {
  add_common_integer_opcodes(table);
  add_opcodes(table, {"add_co_u32", "addc_co_u32", "add_co_ci_u32"}, decode_carrying_operation<false>);
  add_opcodes(
      table,
      {"sub_co_u32", "subb_co_u32", "sub_co_ci_u32", "subrev_co_u32", "subbrev_co_u32", "subrev_co_ci_u32"},
      decode_carrying_operation<true>);
  add_multiplication_opcodes<uint32_t>(table, "u");
  add_multiplication_opcodes<int32_t>(table, "i");
  add_fused_sum_opcodes(table);
  add_byte_packing_opcodes(table);
}

}  // namespace lanecheck::emulator::amdgcn
