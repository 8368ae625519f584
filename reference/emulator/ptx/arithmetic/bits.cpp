// Logic, shifts, bit fields and byte permutations.
#include <array>

#include "reference/emulator/ptx/arithmetic/integer_format.h"
#include "reference/emulator/ptx/arithmetic/lanewise.h"

namespace lanecheck::emulator::ptx::arithmetic {
namespace {

bool decode_logic(Decoder& decoder) {
  const std::string_view mnemonic = decoder.get_statement().mnemonic;
  const Type type = take_type_among(decoder, {"pred", "b16", "b32", "b64"});
  const Handler handler = visit_word_type(type, [=]<class T>(T) {
    if (mnemonic == "and") return vectorise([](T a, T b) { return a & b; });
    if (mnemonic == "or") return vectorise([](T a, T b) { return a | b; });
    return vectorise([](T a, T b) { return a ^ b; });
  });
  if (mnemonic != "not") return emit_vector(decoder, decode_operands(decoder, type, 2), handler);
  Operands operands = decode_operands(decoder, type, 1);
  operands.sources.push_back(decoder.make_constant(make_low_mask(type.bits), type.bits));
  return emit_vector(decoder, operands, handler);
}

bool decode_cnot(Decoder& decoder) {
  const Type type = take_type_among(decoder, {"b16", "b32", "b64"});
  return emit_scalar(
      decoder, decode_operands(decoder, type, 1),
      [mask = make_low_mask(type.bits)](Lane& lane) -> uint64_t { return (lane.a & mask) == 0; });
}

bool decode_lop3(Decoder& decoder) {
  const Type type = take_type_among(decoder, {"b32"});
  const auto table = static_cast<uint32_t>(decoder.decode_integer(4));
  const std::optional<size_t> combination = decoder.take_choice({"or", "and"});
  if (!combination) {
    const Handler handler = vectorise([](uint32_t a, uint32_t b, uint32_t c, Immediate immediate) {
      return apply_truth_table(a, b, c, immediate.value);
    });
    return emit_vector(decoder, decode_operands(decoder, type, 3), handler, table);
  }
  const Operand& results = decoder.get_operand(0);
  decoder.require_supported(results.kind == Operand::Kind::pair, "the destination must be d|p");
  Operands operands;
  operands.sources = {decoder.decode_source(1, type), decoder.decode_source(2, type),
                      decoder.decode_source(3, type), decoder.decode_source(5, kPredicateType)};
  operands.destinations = {decoder.decode_destination(results.elements[0], type),
                           decoder.decode_destination(results.elements[1], kPredicateType)};
  return emit_scalar(decoder, operands, [=, is_or = combination == 0](Lane& lane) {
    const uint32_t result = apply_truth_table(lane.a, lane.b, lane.c, table);
    lane.second_result = is_or ? result != 0 || lane.d != 0 : result != 0 && lane.d != 0;
    return result;
  });
}

// A count of the register's width or more shifts out every bit.
template <class T>
T shift_left(T value, uint32_t count) {
  return count < 8 * sizeof(T) ? value << count : 0;
}

template <class T>
T shift_right(T value, uint32_t count) {
  constexpr uint32_t kMaxCount = 8 * sizeof(T) - 1;
  const T shifted = value >> std::min(count, kMaxCount);
  return std::is_signed_v<T> || count <= kMaxCount ? shifted : 0;
}

bool decode_shl(Decoder& decoder) {
  const Type type = take_type_among(decoder, {"b16", "b32", "b64"});
  return emit_vector(decoder, decode_operands(decoder, type, {type, kB32Type}),
                     visit_word_type(type, []<class T>(T) {
                       return vectorise([](T a, uint32_t count) { return shift_left(a, count); });
                     }));
}

bool decode_shr(Decoder& decoder) {
  const Type type = take_type_among(decoder, {"b16", "b32", "b64", "u16", "u32", "u64", "s16", "s32", "s64"});
  const Handler handler = visit_integer_type(type, [=]<class T>(T) {
    if constexpr (sizeof(T) == 4) {
      if (type.bits == 16) {
        return vectorise([](T a, uint32_t count) { return shift_right(extend_low_half(a), count); });
      }
    }
    return vectorise([](T a, uint32_t count) { return shift_right(a, count); });
  });
  return emit_vector(decoder, decode_operands(decoder, type, {type, kB32Type}), handler);
}

// For the modes .clamp and .wrap.
uint32_t limit_count(uint32_t count, bool is_clamped) {
  return is_clamped ? std::min(count, 32U) : count % 32;
}

bool take_clamp_mode(Decoder& decoder) { return decoder.take_required_choice({"wrap", "clamp"}) == 1; }

bool decode_shf(Decoder& decoder) {
  const Type type = take_type_among(decoder, {"b32"});
  // The immediate masks the count, which is then clamped.
  const Handler handler =
      decoder.take_required_choice({"l", "r"}) == 0
          ? vectorise([](uint32_t low, uint32_t high, uint32_t count, Immediate mask) {
              return shift_funnel_right(low, high, 32 - std::min<uint32_t>(count & mask.value, 32));
            })
          : vectorise([](uint32_t low, uint32_t high, uint32_t count, Immediate mask) {
              return shift_funnel_right(low, high, std::min<uint32_t>(count & mask.value, 32));
            });
  return emit_vector(decoder, decode_operands(decoder, type, 3), handler,
                     take_clamp_mode(decoder) ? ~0U : 31);
}

// The position and the length of a field are taken modulo 256. Contrary to the PTX manual, the 64-bit forms
// use all of their bits.
uint32_t extract_unsigned_field(uint32_t value, uint32_t position, uint32_t length) {
  const uint32_t mask = shift_right(~0U, 32 - std::min(length & 0xff, 32U));
  return shift_right(value, position & 0xff) & mask;
}

int32_t extract_signed_field(int32_t value, uint32_t position, uint32_t length) {
  const uint32_t unused_bits = (32 - std::min(length & 0xff, 32U)) % 32;
  const uint32_t field = shift_right(value, position & 0xff);
  return (length & 0xff) == 0 ? 0 : static_cast<int32_t>(field << unused_bits) >> unused_bits;
}

bool decode_bfe(Decoder& decoder) {
  const Type type = take_type_among(decoder, {"u32", "u64", "s32", "s64"});
  const Operands operands = decode_operands(decoder, type, {type, kB32Type, kB32Type});
  if (type == "u32") {
    return emit_vector(decoder, operands, vectorise([](uint32_t a, uint32_t position, uint32_t length) {
                         return extract_unsigned_field(a, position, length);
                       }));
  }
  if (type == "s32") {
    return emit_vector(decoder, operands, vectorise([](int32_t a, uint32_t position, uint32_t length) {
                         return extract_signed_field(a, position, length);
                       }));
  }
  return emit_scalar(decoder, operands, [format = IntegerFormat(type)](Lane& lane) -> uint64_t {
    const int length = static_cast<int>(std::min<uint64_t>(lane.c, 64));
    const Int128 field = format.extend(lane.a) >> std::min<uint64_t>(lane.b, 64);
    return length == 0 ? 0 : IntegerFormat(length, format.is_signed).extend(field);
  });
}

bool decode_bfi(Decoder& decoder) {
  const Type type = take_type_among(decoder, {"b32", "b64"});
  return emit_vector(decoder, decode_operands(decoder, type, {type, type, kB32Type, kB32Type}),
                     visit_word_type(type, []<class T>(T) {
                       return vectorise([](T field, T base, uint32_t position, uint32_t length) {
                         constexpr uint32_t kCountMask = sizeof(T) == 4 ? 0xff : ~0U;
                         const T mask =
                             shift_left(~shift_left(~T{0}, length & kCountMask), position & kCountMask);
                         return (shift_left(field, position & kCountMask) & mask) | (base & ~mask);
                       });
                     }));
}

bool decode_bmsk(Decoder& decoder) {
  const Type type = take_type_among(decoder, {"b32"});
  return emit_scalar(
      decoder, decode_operands(decoder, type, 2), [is_clamped = take_clamp_mode(decoder)](Lane& lane) {
        return make_low_mask(limit_count(lane.b, is_clamped)) << limit_count(lane.a, is_clamped);
      });
}

bool decode_szext(Decoder& decoder) {
  const Type type = take_type_among(decoder, {"u32", "s32"});
  return emit_scalar(decoder, decode_operands(decoder, type, 2),
                     [type, is_clamped = take_clamp_mode(decoder)](Lane& lane) -> uint64_t {
                       const auto length = static_cast<int>(limit_count(lane.b, is_clamped));
                       return length == 0 ? 0 : IntegerFormat(length, type.is_signed()).extend(lane.a);
                     });
}

bool decode_bfind(Decoder& decoder) {
  const Type type = take_type_among(decoder, {"u32", "u64", "s32", "s64"});
  const bool gives_shift = decoder.take_modifier("shiftamt");
  return emit_scalar(decoder, decode_operands(decoder, kB32Type, {type}),
                     [=, format = IntegerFormat(type)](Lane& lane) -> uint64_t {
                       const Int128 value = format.extend(lane.a);
                       const int width = std::bit_width(static_cast<uint64_t>(value < 0 ? ~value : value));
                       return gives_shift && width != 0 ? format.bits - width : width - 1;
                     });
}

bool decode_popc(Decoder& decoder) {
  const Type type = take_type_among(decoder, {"b32", "b64"});
  return emit_vector(
      decoder, decode_operands(decoder, kB32Type, {type}),
      visit_word_type(type, []<class T>(T) { return vectorise([](T a) { return std::popcount(a); }); }));
}

bool decode_clz(Decoder& decoder) {
  const Type type = take_type_among(decoder, {"b32", "b64"});
  return emit_scalar(decoder, decode_operands(decoder, kB32Type, {type}),
                     [bits = type.bits](Lane& lane) -> uint64_t { return bits - std::bit_width(lane.a); });
}

bool decode_brev(Decoder& decoder) {
  const Type type = take_type_among(decoder, {"b32", "b64"});
  return emit_scalar(decoder, decode_operands(decoder, type, 1), [bits = type.bits](Lane& lane) {
    uint64_t reversed = 0;
    for (int index = 0; index < bits; ++index) reversed = reversed << 1 | (lane.a >> index & 1);
    return reversed;
  });
}

// Finds the |offset|-th set bit of `mask` from `base`, in the direction of the offset's sign.
uint32_t find_nth_set_bit(uint32_t mask, uint32_t base, int32_t offset) {
  if (offset == 0) return base < 32 && (mask >> base & 1) != 0 ? base : ~0U;
  const int step = offset > 0 ? 1 : -1;
  for (uint32_t index = base; index < 32; index += step) {
    if ((mask >> index & 1) != 0) offset -= step;
    if (offset == 0) return index;
  }
  return ~0U;
}

bool decode_fns(Decoder& decoder) {
  return emit_scalar(decoder, decode_operands(decoder, take_type_among(decoder, {"b32"}), 3), [](Lane& lane) {
    return find_nth_set_bit(lane.a, lane.b, static_cast<int32_t>(lane.c));
  });
}

// Each nibble of `selectors` picks a byte of high:low, or with its top bit that byte's sign.
uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  const auto select_byte = [=](int index) {
    const uint32_t selector = selectors >> (4 * index);
    const uint32_t word = low ^ ((low ^ high) & (0 - (selector >> 2 & 1)));
    const auto aligned = static_cast<int32_t>(word << (~selector << 3 & 24));
    return (static_cast<uint32_t>(aligned >> (24 | (static_cast<int32_t>(selector << 28) >> 31 & 7))) & 0xff)
           << (8 * index);
  };
  return select_byte(0) | select_byte(1) | select_byte(2) | select_byte(3);
}

bool decode_prmt(Decoder& decoder) {
  const Type type = take_type_among(decoder, {"b32"});
  const Operands operands = decode_operands(decoder, type, 3);
  if (const std::optional<size_t> mode = decoder.take_choice({"f4e", "b4e", "rc8", "ecl", "ecr", "rc16"})) {
    static constexpr std::array<std::array<uint32_t, 4>, 6> kSelectorsByMode{
        {{0x3210, 0x4321, 0x5432, 0x6543},
         {0x5670, 0x6701, 0x7012, 0x0123},
         {0x0000, 0x1111, 0x2222, 0x3333},
         {0x3210, 0x3211, 0x3222, 0x3333},
         {0x0000, 0x1110, 0x2210, 0x3210},
         {0x1010, 0x3232, 0x1010, 0x3232}}};
    return emit_scalar(decoder, operands, [selectors = kSelectorsByMode[*mode]](Lane& lane) {
      return permute_bytes(lane.a, lane.b, selectors[lane.c % 4]);
    });
  }
  if (const std::optional<uint64_t> constant = decoder.find_constant(decoder.get_operand(3), type)) {
    const Handler handler = vectorise(
        [](uint32_t a, uint32_t b, Immediate selectors) { return permute_bytes(a, b, selectors.value); });
    return emit_vector(decoder, operands, handler, *constant);
  }
  return emit_vector(decoder, operands,
                     vectorise([](uint32_t a, uint32_t b, uint32_t c) { return permute_bytes(a, b, c); }));
}

}  // namespace

void add_bit_opcodes(OpcodeTable& table) {
  for (const char* mnemonic : {"and", "or", "xor", "not"}) table.emplace(mnemonic, decode_logic);
  table.insert({{"cnot", decode_cnot},
                {"lop3", decode_lop3},
                {"shl", decode_shl},
                {"shr", decode_shr},
                {"shf", decode_shf},
                {"bfe", decode_bfe},
                {"bfi", decode_bfi},
                {"bmsk", decode_bmsk},
                {"szext", decode_szext},
                {"bfind", decode_bfind},
                {"popc", decode_popc},
                {"clz", decode_clz},
                {"brev", decode_brev},
                {"fns", decode_fns},
                {"prmt", decode_prmt}});
}

}  // namespace lanecheck::emulator::ptx::arithmetic
