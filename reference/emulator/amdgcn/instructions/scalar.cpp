// The integer instructions of the scalar unit. They compute lane 0, and broadcast the result.
#include <algorithm>
#include <bit>

#include "reference/emulator/amdgcn/decoding/program_builder.h"
#include "reference/emulator/amdgcn/instructions/instructions.h"

namespace lanecheck::emulator::amdgcn {
namespace {

// An operand of 32 bits arrives extended with zeros, and the bits above the result's width are ignored.
using ScalarFunction = uint64_t (*)(uint64_t a, uint64_t b, bool& scc);

enum class SccUse : uint8_t {
  none,
  result_is_nonzero,
  written,  // By the function.
  carried,  // The function reads it too.
};

struct ScalarOperation {
  ScalarFunction function;
  SccUse scc_use;
  int result_word_count;
};

// The sources are the low words of a and b, their high words, and SCC. The destinations are the result's
// words, then SCC if the operation writes it, and then, for saveexec, the words that receive b.
LANECHECK_SIMD void execute_scalar(Warp& warp, const Instruction& instruction, WarpMask /*lanes*/) {
  const auto& operation = instruction.get_details<ScalarOperation>();
  const auto read_word = [&](size_t index) -> uint64_t {
    return warp.get_row(instruction.sources[index])[0];
  };
  const uint64_t b = read_word(1) | read_word(3) << 32;
  bool scc = read_word(4) != 0;
  const uint64_t result = operation.function(read_word(0) | read_word(2) << 32, b, scc);
  if (operation.scc_use == SccUse::result_is_nonzero)
    scc = (operation.result_word_count == 2 ? result : result & UINT32_MAX) != 0;
  auto destination = instruction.destinations.begin();
  for (int word = 0; word < operation.result_word_count; ++word)
    warp.get_row(*destination++).fill(result >> 32 * word);
  if (operation.scc_use != SccUse::none) warp.get_row(*destination++).fill(scc);
  for (int shift = 0; destination != instruction.destinations.end(); shift += 32)
    warp.get_row(*destination++).fill(b >> shift);
}

// Where the operands are.
enum class ScalarLayout : uint8_t {
  ordinary,
  constant,  // SOPK: the destination is also a, and b is 16 bits with a sign.
  unsigned_constant,
  bit_update,  // a is the destination, and b the source.
  saveexec,    // b and the result are EXEC, which the destination saves.
};

struct ScalarForm {
  ScalarFunction function;
  SccUse scc_use = SccUse::none;
  std::array<int, 3> word_counts{1, 1, 1};  // Of the result, a and b.
  ScalarLayout layout = ScalarLayout::ordinary;
  DataFlow flow{};
};

void decode_scalar(Decoder& decoder, const ScalarForm& form) {
  using enum ScalarLayout;
  const auto [result_word_count, a_word_count, b_word_count] = form.word_counts;
  const Operand exec{.kind = Operand::Kind::sgpr, .first_register = kExec, .register_count = 2};
  const Operand& last = decoder.get_statement().operands.back();
  const Operand constant_operand{.kind = Operand::Kind::integer,
                                 .integer = form.layout == constant
                                                ? int64_t{static_cast<int16_t>(last.integer)}
                                                : last.integer & UINT16_MAX};
  const bool has_constant = form.layout == constant || form.layout == unsigned_constant;
  const Operand& a =
      has_constant || form.layout == bit_update ? decoder.get_operand(0) : decoder.get_source(0);
  const Operand& b = has_constant ? constant_operand : form.layout == saveexec ? exec : last;
  const OperandType wide_type =
      decoder.get_statement().mnemonic.ends_with("i64") ? OperandType::i64 : OperandType::b64;
  const auto read_word = [&](const Operand& operand, int word, int word_count) {
    return word < word_count
               ? decoder.read_operand(operand, word, word_count == 2 ? wide_type : OperandType::b32)
               : decoder.make_constant(0);
  };
  const Register scc = decoder.get_builder().get_scc_row();
  const std::vector sources{read_word(a, 0, a_word_count), read_word(b, 0, b_word_count),
                            read_word(a, 1, a_word_count), read_word(b, 1, b_word_count),
                            form.scc_use == SccUse::carried ? scc : decoder.make_constant(0)};
  const auto emit_operation = [&](const std::vector<Register>& destinations, SccUse scc_use, int word_count,
                                  DataFlow flow) {
    decoder.emit_instruction(execute_scalar, destinations, sources, std::move(flow)).details =
        std::make_shared<ScalarOperation>(form.function, scc_use, word_count);
  };
  std::vector<Register> destinations;
  destinations.reserve(2 * result_word_count + 1);
  for (int word = 0; word < result_word_count; ++word)
    destinations.push_back(
        decoder.write_operand(form.layout == saveexec ? exec : decoder.get_destination(0), word));

  // With a constant, it may unpack floating-point values, whose flow must not include SCC.
  if (form.flow.kind != FlowKind::opaque &&
      (form.scc_use == SccUse::none || a.is_constant() || b.is_constant())) {
    if (form.scc_use != SccUse::none) emit_operation({scc}, form.scc_use, 0, {});
    return emit_operation(destinations, SccUse::none, result_word_count, form.flow);
  }
  if (form.scc_use != SccUse::none) destinations.push_back(scc);
  for (int word = 0; form.layout == saveexec && word < result_word_count; ++word)
    destinations.push_back(decoder.decode_raw_destination(0, word));
  emit_operation(destinations, form.scc_use, result_word_count, {});
}

void decode_scalar_move(Decoder& decoder) {
  const std::string_view mnemonic = decoder.get_statement().mnemonic;
  const bool is_wide = mnemonic.ends_with("b64");
  const OperandType type = is_wide ? OperandType::b64 : OperandType::b32;
  for (int word = 0; word < (is_wide ? 2 : 1); ++word) {
    const Register destination = decoder.decode_raw_destination(0, word);
    const Register source = mnemonic.contains("movk")
                                ? decoder.make_constant(static_cast<int16_t>(decoder.get_source(0).integer))
                                : decoder.decode_raw_source(0, type, word);
    if (mnemonic.starts_with("s_mov")) {
      decoder.emit_move(destination, source);
      continue;
    }
    const Register alternative =
        mnemonic.starts_with("s_cmov") ? destination : decoder.decode_raw_source(1, type, word);
    decoder.emit_instruction(vectorise([](uint32_t a, uint32_t b, uint32_t scc) { return scc != 0 ? a : b; }),
                             {destination}, {source, alternative, decoder.get_builder().get_scc_row()},
                             {.kind = FlowKind::select, .control_sources = 4});
  }
}

int64_t extend_word(uint64_t word) { return static_cast<int32_t>(word); }

// Returns `value`, and sets SCC if it does not fit in T.
template <class T>
uint64_t flag_overflow(int64_t value, bool& scc) {
  scc = !std::in_range<T>(value);
  return value;
}

// `control` has the offset in its low bits and the width from bit 16.
uint64_t extract_bits(uint64_t value, uint64_t control, int bits, bool is_signed) {
  const uint64_t width = std::min<uint64_t>(control >> 16 & 127, 64);
  if (width == 0) return 0;
  const uint64_t offset = control & (bits - 1);
  const uint64_t field = (is_signed ? static_cast<int64_t>(value) >> offset : value >> offset)
                         << (64 - width);
  return is_signed ? static_cast<int64_t>(field) >> (64 - width) : field >> (64 - width);
}

uint64_t reverse_bits(uint64_t value) {
  uint64_t result = 0;
  for (int bit = 0; bit < 64; ++bit) result = result << 1 | (value >> bit & 1);
  return result;
}

// -1 if `value` is 0.
uint64_t count_leading_zeros(uint64_t value, int bits) {
  return value != 0 ? std::countl_zero(value) - (64 - bits) : -1;
}

}  // namespace

void add_scalar_opcodes(OpcodeTable& table) {
#define LANECHECK_SCALAR(expression)                                                                     \
  []([[maybe_unused]] uint64_t a, [[maybe_unused]] uint64_t b, [[maybe_unused]] bool& scc) -> uint64_t { \
    return expression;                                                                                   \
  }
  using enum SccUse;
  using enum ScalarLayout;
  const auto add_forms = [&](std::initializer_list<std::string> mnemonics, const ScalarForm& form) {
    for (const std::string& mnemonic : mnemonics)
      table[mnemonic] = {[form](Decoder& decoder) { decode_scalar(decoder, form); }, Scope::scalar};
  };
  for (const char* mnemonic : {"s_mov_b32", "s_mov_b64", "s_movk_i32", "s_cmov_b32", "s_cmov_b64",
                               "s_cmovk_i32", "s_cselect_b32", "s_cselect_b64"})
    table[mnemonic] = {decode_scalar_move, Scope::scalar};

  const ScalarFunction add_signed =
      LANECHECK_SCALAR(flag_overflow<int32_t>(extend_word(a) + extend_word(b), scc));
  const ScalarFunction multiply = LANECHECK_SCALAR(a * b);
  add_forms({"s_add_u32", "s_add_co_u32"}, {LANECHECK_SCALAR(flag_overflow<uint32_t>(a + b, scc)), written});
  add_forms({"s_sub_u32", "s_sub_co_u32"}, {LANECHECK_SCALAR(flag_overflow<uint32_t>(a - b, scc)), written});
  add_forms({"s_addc_u32", "s_add_co_ci_u32"},
            {LANECHECK_SCALAR(flag_overflow<uint32_t>(a + b + scc, scc)), carried});
  add_forms({"s_subb_u32", "s_sub_co_ci_u32"},
            {LANECHECK_SCALAR(flag_overflow<uint32_t>(a - b - scc, scc)), carried});
  add_forms({"s_add_i32", "s_add_co_i32"}, {add_signed, written});
  add_forms({"s_addk_i32", "s_addk_co_i32"}, {add_signed, written, {1, 1, 1}, constant});
  add_forms({"s_sub_i32", "s_sub_co_i32"},
            {LANECHECK_SCALAR(flag_overflow<int32_t>(extend_word(a) - extend_word(b), scc)), written});
  add_forms({"s_lshl1_add_u32"}, {LANECHECK_SCALAR(flag_overflow<uint32_t>((a << 1) + b, scc)), written});
  add_forms({"s_lshl2_add_u32"}, {LANECHECK_SCALAR(flag_overflow<uint32_t>((a << 2) + b, scc)), written});
  add_forms({"s_lshl3_add_u32"}, {LANECHECK_SCALAR(flag_overflow<uint32_t>((a << 3) + b, scc)), written});
  add_forms({"s_lshl4_add_u32"}, {LANECHECK_SCALAR(flag_overflow<uint32_t>((a << 4) + b, scc)), written});
  add_forms({"s_add_nc_u64"}, {LANECHECK_SCALAR(a + b), none, {2, 2, 2}});
  add_forms({"s_sub_nc_u64"}, {LANECHECK_SCALAR(a - b), none, {2, 2, 2}});
  add_forms({"s_mul_u64"}, {multiply, none, {2, 2, 2}});
  add_forms({"s_mul_i32"}, {multiply});
  add_forms({"s_mulk_i32"}, {multiply, none, {1, 1, 1}, constant});
  add_forms({"s_mul_hi_u32"}, {LANECHECK_SCALAR(a * b >> 32)});
  add_forms({"s_mul_hi_i32"}, {LANECHECK_SCALAR(extend_word(a) * extend_word(b) >> 32)});
  add_forms({"s_min_u32"}, {LANECHECK_SCALAR((scc = a < b, scc ? a : b)), written});
  add_forms({"s_max_u32"}, {LANECHECK_SCALAR((scc = a >= b, scc ? a : b)), written});
  add_forms({"s_min_i32"}, {LANECHECK_SCALAR((scc = extend_word(a) < extend_word(b), scc ? a : b)), written});
  add_forms({"s_max_i32"},
            {LANECHECK_SCALAR((scc = extend_word(a) >= extend_word(b), scc ? a : b)), written});
  add_forms({"s_abs_i32"}, {LANECHECK_SCALAR(std::abs(extend_word(a))), result_is_nonzero});
  add_forms({"s_absdiff_i32"}, {LANECHECK_SCALAR(std::abs(extend_word(a - b))), result_is_nonzero});

  const DataFlow move = make_move_flow();
  const DataFlow shift = make_move_flow(0, 2);
  const auto add_move = [&](const char* mnemonic, ScalarFunction function) {
    add_forms({mnemonic}, {function, none, {1, 1, 1}, ordinary, move});
  };
  add_move("s_sext_i32_i8", LANECHECK_SCALAR(extend_word(a << 24) >> 24));
  add_move("s_sext_i32_i16", LANECHECK_SCALAR(extend_word(a << 16) >> 16));
  add_move("s_pack_ll_b32_b16", LANECHECK_SCALAR((a & 0xffff) | b << 16));
  add_move("s_pack_lh_b32_b16", LANECHECK_SCALAR((a & 0xffff) | (b & 0xffff0000)));
  add_move("s_pack_hl_b32_b16", LANECHECK_SCALAR(a >> 16 | b << 16));
  add_move("s_pack_hh_b32_b16", LANECHECK_SCALAR(a >> 16 | (b & 0xffff0000)));
  add_forms({"s_lshl_b32"}, {LANECHECK_SCALAR(a << b % 32), result_is_nonzero, {1, 1, 1}, ordinary, shift});
  add_forms({"s_lshr_b32"}, {LANECHECK_SCALAR(a >> b % 32), result_is_nonzero, {1, 1, 1}, ordinary, shift});
  add_forms({"s_ashr_i32"}, {LANECHECK_SCALAR(extend_word(a) >> b % 32), result_is_nonzero});
  add_forms({"s_lshl_b64"}, {LANECHECK_SCALAR(a << b % 64), result_is_nonzero, {2, 2, 1}});
  add_forms({"s_lshr_b64"}, {LANECHECK_SCALAR(a >> b % 64), result_is_nonzero, {2, 2, 1}});
  add_forms({"s_ashr_i64"},
            {LANECHECK_SCALAR(static_cast<int64_t>(a) >> b % 64), result_is_nonzero, {2, 2, 1}});
  add_forms({"s_bfe_u32"}, {LANECHECK_SCALAR(extract_bits(a, b, 32, false)), result_is_nonzero});
  add_forms({"s_bfe_i32"}, {LANECHECK_SCALAR(extract_bits(extend_word(a), b, 32, true)), result_is_nonzero});
  add_forms({"s_bfe_u64"}, {LANECHECK_SCALAR(extract_bits(a, b, 64, false)), result_is_nonzero, {2, 2, 1}});
  add_forms({"s_bfe_i64"}, {LANECHECK_SCALAR(extract_bits(a, b, 64, true)), result_is_nonzero, {2, 2, 1}});
  add_forms({"s_bfm_b32"}, {LANECHECK_SCALAR(((uint64_t{1} << a % 32) - 1) << b % 32)});
  add_forms({"s_bfm_b64"}, {LANECHECK_SCALAR(((uint64_t{1} << a % 64) - 1) << b % 64), none, {2, 1, 1}});
  add_forms({"s_brev_b32"}, {LANECHECK_SCALAR(reverse_bits(a) >> 32)});
  add_forms({"s_brev_b64"}, {LANECHECK_SCALAR(reverse_bits(a)), none, {2, 2, 0}});
  add_forms({"s_flbit_i32_b32", "s_clz_i32_u32"}, {LANECHECK_SCALAR(count_leading_zeros(a, 32))});
  add_forms({"s_flbit_i32_b64", "s_clz_i32_u64"},
            {LANECHECK_SCALAR(count_leading_zeros(a, 64)), none, {1, 2, 0}});
  add_forms({"s_flbit_i32", "s_cls_i32"},
            {LANECHECK_SCALAR(count_leading_zeros(extend_word(a) ^ extend_word(a) >> 63, 32))});
  add_forms({"s_flbit_i32_i64", "s_cls_i32_i64"},
            {LANECHECK_SCALAR(count_leading_zeros(a ^ static_cast<int64_t>(a) >> 63, 64)), none, {1, 2, 0}});
  add_forms({"s_bcnt0_i32_b32"}, {LANECHECK_SCALAR(32 - std::popcount(a)), result_is_nonzero});
  add_forms({"s_bcnt0_i32_b64"}, {LANECHECK_SCALAR(64 - std::popcount(a)), result_is_nonzero, {1, 2, 0}});
  add_forms({"s_bitcmp0_b32"}, {LANECHECK_SCALAR(scc = (a >> b % 32 & 1) == 0), written, {0, 1, 1}});
  add_forms({"s_bitcmp1_b32"}, {LANECHECK_SCALAR(scc = (a >> b % 32 & 1) != 0), written, {0, 1, 1}});
  add_forms({"s_bitcmp0_b64"}, {LANECHECK_SCALAR(scc = (a >> b % 64 & 1) == 0), written, {0, 2, 1}});
  add_forms({"s_bitcmp1_b64"}, {LANECHECK_SCALAR(scc = (a >> b % 64 & 1) != 0), written, {0, 2, 1}});
  add_forms({"s_bitset0_b32"}, {LANECHECK_SCALAR(a & ~(uint64_t{1} << b % 32)), none, {1, 1, 1}, bit_update});
  add_forms({"s_bitset1_b32"}, {LANECHECK_SCALAR(a | uint64_t{1} << b % 32), none, {1, 1, 1}, bit_update});
  add_forms({"s_bitset0_b64"}, {LANECHECK_SCALAR(a & ~(uint64_t{1} << b % 64)), none, {2, 2, 1}, bit_update});
  add_forms({"s_bitset1_b64"}, {LANECHECK_SCALAR(a | uint64_t{1} << b % 64), none, {2, 2, 1}, bit_update});

  struct BitwiseForm {
    std::string name;
    ScalarFunction function;
    FlowKind flow_kind = FlowKind::opaque;
  };
  const ScalarFunction and_not_a = LANECHECK_SCALAR(~a & b);
  const ScalarFunction and_not_b = LANECHECK_SCALAR(a & ~b);
  const ScalarFunction or_not_a = LANECHECK_SCALAR(~a | b);
  const ScalarFunction or_not_b = LANECHECK_SCALAR(a | ~b);
  const auto bitwise_forms =
      std::to_array<BitwiseForm>({{"and", LANECHECK_SCALAR(a & b), FlowKind::bitwise_and},
                                  {"or", LANECHECK_SCALAR(a | b), FlowKind::bitwise_or},
                                  {"xor", LANECHECK_SCALAR(a ^ b), FlowKind::bitwise_or},
                                  {"nand", LANECHECK_SCALAR(~(a & b))},
                                  {"nor", LANECHECK_SCALAR(~(a | b))},
                                  {"xnor", LANECHECK_SCALAR(~(a ^ b))},
                                  {"not", LANECHECK_SCALAR(~a)},
                                  {"andn1", and_not_a},
                                  {"and_not0", and_not_a},
                                  {"andn2", and_not_b},
                                  {"and_not1", and_not_b},
                                  {"orn1", or_not_a},
                                  {"or_not0", or_not_a},
                                  {"orn2", or_not_b},
                                  {"or_not1", or_not_b}});
  for (const int count : {1, 2}) {
    const std::string suffix = count == 1 ? "_b32" : "_b64";
    for (const auto& [name, function, flow_kind] : bitwise_forms) {
      const std::string stem = "s_" + name;
      add_forms({stem + suffix}, {function,
                                  result_is_nonzero,
                                  {count, count, count},
                                  ordinary,
                                  {.kind = count == 1 ? flow_kind : FlowKind::opaque}});
      add_forms({fmt::format("{}_saveexec{}", stem, suffix)},
                {function, result_is_nonzero, {count, count, count}, saveexec});
    }
    add_forms({"s_bcnt1_i32" + suffix},
              {LANECHECK_SCALAR(std::popcount(a)), result_is_nonzero, {1, count, 0}});
    add_forms({"s_ff1_i32" + suffix, "s_ctz_i32" + suffix},
              {LANECHECK_SCALAR(a != 0 ? std::countr_zero(a) : -1), none, {1, count, 0}});
  }

#define LANECHECK_COMPARISON(name, relation)               \
  std::tuple<std::string, ScalarFunction, ScalarFunction>( \
      name, LANECHECK_SCALAR(scc = a relation b),          \
      LANECHECK_SCALAR(scc = extend_word(a) relation extend_word(b)))
  for (const auto& [name, compare_unsigned, compare_signed] :
       {LANECHECK_COMPARISON("eq", ==), LANECHECK_COMPARISON("lg", !=), LANECHECK_COMPARISON("lt", <),
        LANECHECK_COMPARISON("le", <=), LANECHECK_COMPARISON("gt", >), LANECHECK_COMPARISON("ge", >=)}) {
    add_forms({"s_cmp_" + name + "_u32"}, {compare_unsigned, written, {0, 1, 1}});
    add_forms({"s_cmp_" + name + "_i32"}, {compare_signed, written, {0, 1, 1}});
    add_forms({"s_cmp_" + name + "_u64"}, {compare_unsigned, written, {0, 2, 2}});
    add_forms({"s_cmpk_" + name + "_u32"}, {compare_unsigned, written, {0, 1, 1}, unsigned_constant});
    add_forms({"s_cmpk_" + name + "_i32"}, {compare_signed, written, {0, 1, 1}, constant});
  }
#undef LANECHECK_COMPARISON
#undef LANECHECK_SCALAR
}

}  // namespace lanecheck::emulator::amdgcn
