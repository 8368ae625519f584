// setp, set and testp.
#include "reference/emulator/ptx/arithmetic/float_operands.h"
#include "reference/emulator/ptx/arithmetic/integer_format.h"

namespace lanecheck::emulator::ptx::arithmetic {
namespace {

uint32_t take_relations(Decoder& decoder, Type type) {
  if (type.kind == Type::Kind::unsigned_integer) {
    constexpr std::array kRelations{kLess, kLess | kEqual, kGreater, kGreater | kEqual};
    if (const auto choice = decoder.take_choice({"lo", "ls", "hi", "hs"})) return kRelations[*choice];
  }
  // In the order of their sets.
  return 1 + decoder.take_required_choice({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ",
                                           "leu", "gtu", "neu", "geu"});
}

Handler find_comparison_handler(Type type, bool flushes) {
  if (type == "f32") {
    return visit_flush_mode(flushes, []<class Access>(Access) {
      return vectorise([](float a, float b, Immediate relations) {
        return compare_values(Access::read(a), Access::read(b), relations.value);
      });
    });
  }
  if (type.is_float()) return nullptr;
  return visit_integer_type(type, [=]<class T>(T) {
    if constexpr (sizeof(T) == 4) {
      if (type.bits == 16) {
        return vectorise([](T a, T b, Immediate relations) {
          return compare_values(extend_low_half(a), extend_low_half(b), relations.value);
        });
      }
    }
    return vectorise([](T a, T b, Immediate relations) { return compare_values(a, b, relations.value); });
  });
}

// What setp and set have in common.
class Comparison {
 public:
  explicit Comparison(Decoder& decoder)
      : type(take_type_among(decoder, {"b16", "b32", "b64", "u16", "u32", "u64", "s16", "s32", "s64", "f16",
                                       "f16x2", "bf16", "bf16x2", "f32", "f64"})),
        relations(take_relations(decoder, type)),
        flushes(take_flush(decoder, type)),
        combination(decoder.take_choice({"and", "or", "xor"})),
        real_(type) {}

  std::vector<Register> decode_sources(Decoder& decoder) const {
    std::vector sources{decoder.decode_source(1, type), decoder.decode_source(2, type)};
    if (combination) sources.push_back(decoder.decode_source(3, kPredicateType));
    return sources;
  }

  bool is_pair() const { return real_.element_count == 2; }

  bool compare_element(const Lane& lane, int index) const {
    if (type.is_float()) {
      return compare_values(real_.read_element(lane.a, index, flushes),
                            real_.read_element(lane.b, index, flushes), relations) != 0;
    }
    const IntegerFormat format(type);
    return compare_values(format.extend(lane.a), format.extend(lane.b), relations) != 0;
  }

  bool combine_predicate(bool result, const Lane& lane) const {
    if (!combination) return result;
    const bool predicate = lane.c != 0;
    return std::array{result && predicate, result || predicate, result != predicate}[*combination];
  }

  Type type;
  uint32_t relations;
  bool flushes;
  std::optional<size_t> combination;

 private:
  FloatType real_;
};

bool decode_setp(Decoder& decoder) {
  const Comparison comparison(decoder);
  Operands operands{{}, comparison.decode_sources(decoder)};
  const Operand& results = decoder.get_operand(0);
  if (results.kind == Operand::Kind::pair) {
    operands.destinations = {decoder.decode_destination(results.elements[0], kPredicateType),
                             decoder.decode_destination(results.elements[1], kPredicateType)};
  } else {
    operands.destinations = {decoder.decode_destination(results, kPredicateType)};
    const Handler handler = find_comparison_handler(comparison.type, comparison.flushes);
    if (handler != nullptr && !comparison.combination) {
      return emit_vector(decoder, operands, handler, comparison.relations);
    }
  }
  return emit_scalar(decoder, operands, [=](Lane& lane) -> uint64_t {
    const bool first = comparison.compare_element(lane, 0);
    const bool second = comparison.is_pair() ? comparison.compare_element(lane, 1) : !first;
    lane.second_result = comparison.combine_predicate(second, lane);
    return comparison.combine_predicate(first, lane);
  });
}

// ptxas leaves the guard off a part of these instructions' expansions, so on a GPU they can change the
// destination when the guard is false.
void lower_evidence_if_guarded(Decoder& decoder) {
  if (decoder.get_statement().guard) decoder.lower_evidence(Evidence::assumed);
}

bool decode_set(Decoder& decoder) {
  lower_evidence_if_guarded(decoder);
  const Type type =
      take_type_among(decoder, {"u16", "u32", "s16", "s32", "f16", "f16x2", "bf16", "bf16x2", "f32"});
  const Comparison comparison(decoder);
  const int element_count = comparison.is_pair() ? 2 : 1;
  const int element_bits = type.bits / element_count;
  const uint64_t true_code =
      type.is_float() ? FloatType(type).encode_element(1, {}) : make_low_mask(element_bits);
  const std::vector<Register> sources = comparison.decode_sources(decoder);
  return emit_scalar(decoder, {{decoder.decode_destination(0, type)}, sources}, [=](Lane& lane) {
    uint64_t packed = 0;
    for (int index = 0; index < element_count; ++index) {
      const bool result = comparison.combine_predicate(comparison.compare_element(lane, index), lane);
      if (result) packed |= true_code << (index * element_bits);
    }
    return packed;
  });
}

bool decode_testp(Decoder& decoder) {
  lower_evidence_if_guarded(decoder);
  const size_t test =
      decoder.take_required_choice({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  const Type type = take_type_among(decoder, {"f32", "f64"});
  return emit_scalar(decoder, decode_operands(decoder, kPredicateType, {type}),
                     [test, is_f64 = type == "f64"](Lane& lane) -> uint64_t {
                       const int category =
                           is_f64 ? std::fpclassify(std::bit_cast<double>(lane.a))
                                  : std::fpclassify(std::bit_cast<float>(static_cast<uint32_t>(lane.a)));
                       // PTX counts zero as normal.
                       return std::array{category != FP_NAN && category != FP_INFINITE,
                                         category == FP_INFINITE,
                                         category != FP_NAN,
                                         category == FP_NAN,
                                         category == FP_NORMAL || category == FP_ZERO,
                                         category == FP_SUBNORMAL}[test];
                     });
}

}  // namespace

void add_comparison_opcodes(OpcodeTable& table) {
  table.insert({{"setp", decode_setp}, {"set", decode_set}, {"testp", decode_testp}});
}

}  // namespace lanecheck::emulator::ptx::arithmetic
