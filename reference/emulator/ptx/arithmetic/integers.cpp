// Integer arithmetic.
#include "reference/emulator/engine/group_executor.h"
#include "reference/emulator/ptx/arithmetic/integer_format.h"
#include "reference/emulator/ptx/arithmetic/lanewise.h"

namespace lanecheck::emulator::ptx::arithmetic {
namespace {

enum class ProductPart { low, high, wide };

Type take_integer_type(Decoder& decoder) {
  return take_type_among(decoder, {"u16", "u32", "u64", "s16", "s32", "s64"});
}

bool take_saturation(Decoder& decoder, Type type) { return type == "s32" && decoder.take_modifier("sat"); }

Type get_wide_type(Type type) { return type.bits == 16 ? kB32Type : kB64Type; }

// The product of two u64 values wraps, but all of its 128 bits are right.
Int128 multiply_exactly(IntegerFormat format, uint64_t a, uint64_t b) {
  return static_cast<Int128>(static_cast<Uint128>(format.extend(a)) * static_cast<Uint128>(format.extend(b)));
}

// Takes the type u16x2 or s16x2.
std::optional<IntegerFormat> take_pair_format(Decoder& decoder) {
  const std::optional<size_t> choice = decoder.take_choice({"u16x2", "s16x2"});
  if (!choice) return std::nullopt;
  return IntegerFormat(16, choice == 1);
}

bool emit_elementwise(Decoder& decoder, Type type, IntegerFormat format, Int128 (*operation)(Int128, Int128),
                      bool has_relu = false) {
  return emit_scalar(decoder, decode_operands(decoder, type, 2), [=](Lane& lane) {
    uint64_t packed = 0;
    for (int shift = 0; shift < type.bits; shift += format.bits) {
      const Int128 result = operation(format.extend(lane.a >> shift), format.extend(lane.b >> shift));
      if (!has_relu || result > 0) packed |= (result & make_low_mask(format.bits)) << shift;
    }
    return packed;
  });
}

// add, sub and mad with a carry in or out. As in the hardware, a subtraction adds the complement, so the flag
// holds the inverse of its borrow.
bool decode_with_carry(Decoder& decoder) {
  const std::string_view mnemonic = decoder.get_statement().mnemonic;
  const bool reads_carry = mnemonic.ends_with('c');
  const bool is_subtraction = mnemonic.starts_with("sub");
  const bool has_product = mnemonic.starts_with("mad");
  const Type type = take_type_among(decoder, {"u32", "u64", "s32", "s64"});
  const int product_shift = has_product && decoder.take_required_choice({"lo", "hi"}) == 1 ? type.bits : 0;
  Operands operands = decode_operands(decoder, type, has_product ? 3 : 2);
  if (reads_carry) operands.sources.push_back(decoder.get_carry_flag());
  if (decoder.take_modifier("cc")) operands.destinations.push_back(decoder.get_carry_flag());
  return emit_scalar(decoder, operands, [=, format = IntegerFormat(type)](Lane& lane) -> uint64_t {
    const uint64_t mask = make_low_mask(format.bits);
    const uint64_t first = has_product ? multiply_exactly(format, lane.a, lane.b) >> product_shift : lane.a;
    const uint64_t second = has_product ? lane.c : is_subtraction ? ~lane.b : lane.b;
    const uint64_t carry = reads_carry ? (has_product ? lane.d : lane.c) & 1 : uint64_t{is_subtraction};
    const Uint128 sum = Uint128{first & mask} + (second & mask) + carry;
    lane.second_result = sum >> format.bits;
    return sum;
  });
}

bool decode_integer_sum(Decoder& decoder) {
  const Statement& statement = decoder.get_statement();
  if (has_float_type(statement)) return false;
  if (statement.has_modifier("cc")) return decode_with_carry(decoder);
  const bool is_addition = statement.mnemonic == "add";
  if (const auto format = is_addition ? take_pair_format(decoder) : std::nullopt) {
    return emit_elementwise(decoder, kB32Type, *format, [](Int128 a, Int128 b) { return a + b; });
  }
  const Type type = take_integer_type(decoder);
  const Operands operands = decode_operands(decoder, type, 2);
  if (take_saturation(decoder, type)) {
    return emit_scalar(decoder, operands, [=, format = IntegerFormat(type)](Lane& lane) -> uint64_t {
      return format.saturate(format.extend(lane.a) + (is_addition ? 1 : -1) * format.extend(lane.b));
    });
  }
  return emit_vector(decoder, operands, visit_word_type(type, [=]<class T>(T) {
                       return is_addition ? vectorise([](T a, T b) { return a + b; })
                                          : vectorise([](T a, T b) { return a - b; });
                     }));
}

template <class T>
uint64_t multiply_wide(T a, T b) {
  return std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>{a} * b;
}

// T is int32_t or uint32_t. Returns null for a rare form.
template <class T>
Handler find_wide_product_handler(int bits, ProductPart part, bool has_addend) {
  if (part == ProductPart::high) {
    if (bits != 32 || has_addend) return nullptr;
    return vectorise([](T a, T b) { return static_cast<uint32_t>(multiply_wide(a, b) >> 32); });
  }
  if (bits == 16) {
    if (has_addend) return nullptr;
    return vectorise([](T a, T b) { return extend_low_half(a) * extend_low_half(b); });
  }
  return has_addend ? vectorise([](T a, T b, uint64_t c) { return multiply_wide(a, b) + c; })
                    : vectorise([](T a, T b) { return multiply_wide(a, b); });
}

Handler find_product_handler(Type type, ProductPart part, bool has_addend) {
  if (part == ProductPart::low) {
    return visit_word_type(type, [=]<class T>(T) {
      return has_addend ? vectorise([](T a, T b, T c) { return a * b + c; })
                        : vectorise([](T a, T b) { return a * b; });
    });
  }
  return type.is_signed() ? find_wide_product_handler<int32_t>(type.bits, part, has_addend)
                          : find_wide_product_handler<uint32_t>(type.bits, part, has_addend);
}

// mul, mad, mul24 and mad24.
bool decode_integer_product(Decoder& decoder) {
  const Statement& statement = decoder.get_statement();
  if (has_float_type(statement)) return false;
  const bool has_addend = statement.mnemonic.starts_with("mad");
  const bool is_24_bit = statement.mnemonic.ends_with("24");
  if (statement.mnemonic == "mad" && statement.has_modifier("cc")) return decode_with_carry(decoder);

  const Type type = is_24_bit ? take_type_among(decoder, {"u32", "s32"}) : take_integer_type(decoder);
  const auto part = static_cast<ProductPart>(decoder.take_required_choice({"lo", "hi", "wide"}));
  decoder.require_supported(part != ProductPart::wide || (type.bits < 64 && !is_24_bit),
                            ".wide needs factors of 16 or 32 bits");
  const bool saturates = has_addend && part == ProductPart::high && take_saturation(decoder, type);
  const Type result_type = part == ProductPart::wide ? get_wide_type(type) : type;
  const Operands operands = has_addend ? decode_operands(decoder, result_type, {type, type, result_type})
                                       : decode_operands(decoder, result_type, {type, type});
  if (const Handler handler = is_24_bit ? nullptr : find_product_handler(type, part, has_addend)) {
    return emit_vector(decoder, operands, handler);
  }

  const IntegerFormat factor_format(is_24_bit ? 24 : type.bits, type.is_signed());
  const int shift = part != ProductPart::high ? 0 : is_24_bit ? 16 : type.bits;
  return emit_scalar(decoder, operands, [=, format = IntegerFormat(type)](Lane& lane) -> uint64_t {
    const Int128 product = multiply_exactly(factor_format, lane.a, lane.b) >> shift;
    return saturates ? format.saturate(product + format.extend(lane.c)) : product + lane.c;
  });
}

// A quotient of 32-bit integers in f64 truncates to the exact one.
template <class T>
uint32_t divide_words(T a, T b) {
  const double quotient = static_cast<double>(a) / (b == 0 ? 1 : b);
  const double limit = std::numeric_limits<T>::max();
  // The one quotient that overflows, INT32_MIN / -1, wraps to INT32_MIN.
  const auto truncated = static_cast<T>(quotient > limit ? -quotient : quotient);
  return b == 0 ? ~0U : truncated;
}

template <class T>
  requires(sizeof(T) == 8)
uint64_t divide_words(T a, T b) {
  if (b == 0) return ~uint64_t{0};
  // The host would trap on INT64_MIN / -1.
  return std::is_signed_v<T> && b == static_cast<T>(-1) ? 0 - static_cast<uint64_t>(a) : a / b;
}

template <class T>
Handler get_division_handler(bool is_remainder) {
  if (!is_remainder) return vectorise([](T a, T b) { return divide_words(a, b); });
  return vectorise([](T a, T b) { return b == 0 ? ~RowElement<T>{0} : a - divide_words(a, b) * b; });
}

// PTX leaves division by zero unspecified. The H100 gives all ones, for the remainder too.
bool decode_integer_division(Decoder& decoder) {
  if (has_float_type(decoder.get_statement())) return false;
  const bool is_remainder = decoder.get_statement().mnemonic == "rem";
  const Type type = take_integer_type(decoder);
  const Operands operands = decode_operands(decoder, type, 2);
  if (type.bits >= 32) {
    return emit_vector(decoder, operands, visit_integer_type(type, [=]<class T>(T) {
                         return get_division_handler<T>(is_remainder);
                       }));
  }
  return emit_scalar(decoder, operands, [=, format = IntegerFormat(type)](Lane& lane) -> uint64_t {
    const Int128 dividend = format.extend(lane.a);
    const Int128 divisor = format.extend(lane.b);
    if (divisor == 0) return ~uint64_t{0};
    return is_remainder ? dividend % divisor : dividend / divisor;
  });
}

bool decode_integer_extremum(Decoder& decoder) {
  if (has_float_type(decoder.get_statement())) return false;
  const bool is_minimum = decoder.get_statement().mnemonic == "min";
  const std::optional<IntegerFormat> pair_format = take_pair_format(decoder);
  const Type type = pair_format ? kB32Type : take_integer_type(decoder);
  const bool has_relu = decoder.take_modifier("relu");
  if (pair_format || has_relu || type.bits == 16) {
    const auto minimum = +[](Int128 a, Int128 b) { return std::min(a, b); };
    const auto maximum = +[](Int128 a, Int128 b) { return std::max(a, b); };
    return emit_elementwise(decoder, type, pair_format.value_or(IntegerFormat(type)),
                            is_minimum ? minimum : maximum, has_relu);
  }
  return emit_vector(decoder, decode_operands(decoder, type, 2), visit_integer_type(type, [=]<class T>(T) {
                       return is_minimum ? vectorise([](T a, T b) { return a < b ? a : b; })
                                         : vectorise([](T a, T b) { return a < b ? b : a; });
                     }));
}

// The immediate is the index of the sign bit. ptxas assumes that the result is not negative, and so may make
// a later signed operation unsigned.
template <class T>
LANECHECK_SIMD void execute_absolute(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const Row<T>& values = warp.get_row<T>(instruction.sources[0]);
  const auto is_negative = [sign_index = instruction.immediate](T value) {
    return (value >> sign_index & 1) != 0;
  };
  Row<T> results;
  WarpMask overflowed_lanes = 0;
  for (uint32_t lane = 0; lane < kLaneCount; ++lane) {
    results[lane] = is_negative(values[lane]) ? 0 - values[lane] : values[lane];
    overflowed_lanes |= WarpMask{is_negative(results[lane])} << lane;
  }
  warp.write_row(instruction.destinations[0], results, lanes);
  if ((overflowed_lanes & lanes) != 0) warp.executor.kernel.report_unspecified_result(*instruction.statement);
}

// neg and abs.
bool decode_integer_sign_change(Decoder& decoder) {
  if (has_float_type(decoder.get_statement())) return false;
  const bool is_negation = decoder.get_statement().mnemonic == "neg";
  const Type type = take_type_among(decoder, {"s16", "s32", "s64"});
  // ptxas 12.9 and 13.0 pass a result of -32768 to later instructions as +32768; 13.4 does not.
  if (type.bits == 16) decoder.lower_evidence(Evidence::assumed);
  const Handler handler = visit_word_type(type, [=]<class T>(T) {
    return is_negation ? vectorise([](T a) { return 0 - a; }) : execute_absolute<T>;
  });
  return emit_vector(decoder, decode_operands(decoder, type, 1), handler, type.bits - 1);
}

bool decode_sad(Decoder& decoder) {
  const Type type = take_integer_type(decoder);
  return emit_scalar(decoder, decode_operands(decoder, type, 3),
                     [format = IntegerFormat(type)](Lane& lane) -> uint64_t {
                       const Int128 difference = format.extend(lane.a) - format.extend(lane.b);
                       return lane.c + std::max(difference, -difference);
                     });
}

// dp4a and dp2a.
bool decode_dot_product(Decoder& decoder) {
  const int term_count = decoder.get_statement().mnemonic == "dp4a" ? 4 : 2;
  const int b_shift = term_count == 2 && decoder.take_required_choice({"lo", "hi"}) == 1 ? 16 : 0;
  const IntegerFormat a_format(32 / term_count, take_type_among(decoder, {"u32", "s32"}).is_signed());
  const IntegerFormat b_format(8, take_type_among(decoder, {"u32", "s32"}).is_signed());
  return emit_scalar(decoder, decode_operands(decoder, kB32Type, 3), [=](Lane& lane) {
    uint64_t sum = lane.c;
    for (int term = 0; term < term_count; ++term) {
      sum += static_cast<uint64_t>(a_format.extend(lane.a >> (term * a_format.bits)) *
                                   b_format.extend(lane.b >> (b_shift + term * b_format.bits)));
    }
    return sum;
  });
}

}  // namespace

void add_integer_opcodes(OpcodeTable& table) {
  for (const char* mnemonic : {"add", "sub"}) table.emplace(mnemonic, decode_integer_sum);
  for (const char* mnemonic : {"addc", "subc", "madc"}) table.emplace(mnemonic, decode_with_carry);
  for (const char* mnemonic : {"mul", "mad", "mul24", "mad24"})
    table.emplace(mnemonic, decode_integer_product);
  for (const char* mnemonic : {"div", "rem"}) table.emplace(mnemonic, decode_integer_division);
  for (const char* mnemonic : {"min", "max"}) table.emplace(mnemonic, decode_integer_extremum);
  for (const char* mnemonic : {"neg", "abs"}) table.emplace(mnemonic, decode_integer_sign_change);
  for (const char* mnemonic : {"dp4a", "dp2a"}) table.emplace(mnemonic, decode_dot_product);
  table.emplace("sad", decode_sad);
}

}  // namespace lanecheck::emulator::ptx::arithmetic
