// v_cmp_*.
#include "reference/emulator/amdgcn/vector/number_operation.h"

namespace lanecheck::emulator::amdgcn {
namespace {

void emit_comparison(Decoder& decoder, const std::vector<OperandType>& types, Handler handler, DataFlow flow,
                     uint64_t immediate) {
  const std::vector<Register> sources = decode_sources(decoder, types);
  decoder.emit_instruction(handler, {decoder.decode_mask_destination(0)}, sources, std::move(flow),
                           immediate);
}

void add_integer_comparisons(OpcodeTable& table, const std::string& suffix, OperandType type,
                             Handler handler) {
  uint32_t relations = 0;
  // In the order of their sets of relations.
  for (const std::string name : {"f", "lt", "eq", "le", "gt", "ne", "ge", "t"}) {
    add_opcodes(table, {fmt::format("cmp_{}{}", name, suffix)},
                [=](Decoder& decoder) { emit_comparison(decoder, {type, type}, handler, {}, relations); });
    ++relations;
  }
}

// A value below `min_magnitude` compares as zero.
template <class Real>
uint32_t compare_floats(Real a, Real b, Real min_magnitude, uint32_t relations) {
  return compare_values<Real>(std::abs(a) < min_magnitude ? 0 : a, std::abs(b) < min_magnitude ? 0 : b,
                              relations);
}

template <bool Flushes>
Handler get_float_comparison_handler(OperandType type) {
  if (type == OperandType::f16) {
    return vectorise([](F16Pair a, F16Pair b, Immediate relations) {
      return compare_floats<float>(a.low, b.low, Flushes ? 0x1p-14F : 0, relations.value);
    });
  }
  const auto get_handler = []<class Real>(Real) {
    return vectorise([](Real a, Real b, Immediate relations) {
      return compare_floats<Real>(a, b, Flushes ? std::numeric_limits<Real>::min() : 0, relations.value);
    });
  };
  return type == OperandType::f32 ? get_handler(float{}) : get_handler(double{});
}

void decode_float_comparison(Decoder& decoder, OperandType type, uint32_t relations) {
  const FloatMode mode = decoder.get_float_mode();
  const bool flushes = type == OperandType::f32 ? mode.flushes_f32_inputs : mode.flushes_f16_f64_inputs;
  DataFlow flow;
  if (type == OperandType::f32) flow = make_f32_flow(FloatOperation::compare);
  if (type == OperandType::f16) {
    flow = make_narrow_flow({.operation = FloatOperation::compare,
                             .elements = {{{0, DType::int32}, {{0, DType::f16}, {1, DType::f16}}}},
                             .relations = relations});
  }
  emit_comparison(
      decoder, {type, type},
      flushes ? get_float_comparison_handler<true>(type) : get_float_comparison_handler<false>(type), flow,
      relations);
}

// `code` has its sign in the top bit, and `min_normal` is aligned in the same way. The bits of `classes` are
// signalling NaN, quiet NaN, and then negative infinity, normal, subnormal and zero, and their positives in
// reverse.
template <class Word>
uint32_t test_class(Word code, Word min_normal, uint32_t classes) {
  constexpr Word kSign = ~(~Word{0} >> 1);
  const Word infinity = kSign - min_normal;
  const Word magnitude = code & ~kSign;
  const uint32_t rank =
      (magnitude != 0 ? 1 : 0) + (magnitude >= min_normal ? 1 : 0) + (magnitude >= infinity ? 1 : 0);
  const uint32_t nan_index = magnitude >= infinity + min_normal / 2 ? 1 : 0;
  return classes >> (magnitude > infinity ? nan_index : code == magnitude ? 6 + rank : 5 - rank) & 1;
}

void add_class_test(OpcodeTable& table, const std::string& suffix, OperandType type, Handler handler) {
  add_opcodes(table, {"cmp_class" + suffix}, [=](Decoder& decoder) {
    emit_comparison(decoder, {type, type == OperandType::f16 ? OperandType::b16 : OperandType::b32}, handler,
                    {}, 0);
  });
}

template <class T>
Handler get_integer_comparison_handler() {
  return vectorise([](T a, T b, Immediate relations) { return compare_values(a, b, relations.value); });
}

template <class T>
Handler get_half_comparison_handler() {
  return vectorise([](T a, T b, Immediate relations) {
    return compare_values(extend_low_half(a), extend_low_half(b), relations.value);
  });
}

}  // namespace

void add_comparison_opcodes(OpcodeTable& table) {
  using enum OperandType;
  add_integer_comparisons(table, "_u16", b16, get_half_comparison_handler<uint32_t>());
  add_integer_comparisons(table, "_i16", b16, get_half_comparison_handler<int32_t>());
  add_integer_comparisons(table, "_u32", b32, get_integer_comparison_handler<uint32_t>());
  add_integer_comparisons(table, "_i32", b32, get_integer_comparison_handler<int32_t>());
  add_integer_comparisons(table, "_u64", b64, get_integer_comparison_handler<uint64_t>());
  add_integer_comparisons(table, "_i64", i64, get_integer_comparison_handler<int64_t>());
  for (const auto& [suffix, type] :
       {std::pair<std::string, OperandType>{"_f16", f16}, {"_f32", f32}, {"_f64", f64}}) {
    uint32_t relations = 0;
    // In the order of their sets of relations. The last two are the same operator.
    for (const std::string name : {"f", "lt", "eq", "le", "gt", "lg", "ge", "o", "u", "nge", "nlg", "ngt",
                                   "nle", "neq", "nlt", "t", "tru"}) {
      add_opcodes(table, {fmt::format("cmp_{}{}", name, suffix)},
                  [=](Decoder& decoder) { decode_float_comparison(decoder, type, relations); });
      relations = std::min(relations + 1, kLess | kEqual | kGreater | kUnordered);
    }
  }
  add_class_test(table, "_f16", f16, vectorise([](uint32_t a, uint32_t classes) {
                   return test_class(a << 16, 1U << 26, classes);
                 }));
  add_class_test(table, "_f32", f32,
                 vectorise([](uint32_t a, uint32_t classes) { return test_class(a, 1U << 23, classes); }));
  add_class_test(table, "_f64", f64, vectorise([](uint64_t a, uint32_t classes) {
                   return test_class(a, uint64_t{1} << 52, classes);
                 }));
}

}  // namespace lanecheck::emulator::amdgcn
