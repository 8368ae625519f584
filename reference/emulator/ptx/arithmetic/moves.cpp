// mov, with packing and unpacking, and the selections.
#include "reference/emulator/ptx/arithmetic/float_operands.h"
#include "reference/emulator/ptx/arithmetic/integer_format.h"
#include "reference/emulator/ptx/arithmetic/lanewise.h"

namespace lanecheck::emulator::ptx::arithmetic {
namespace {

size_t count_elements(const Operand& operand) {
  return operand.kind == Operand::Kind::vector ? operand.elements.size() : 1;
}

Type get_element_type(Decoder& decoder, Type type, size_t element_count) {
  decoder.require_supported(type.kind == Type::Kind::untyped && (element_count == 2 || element_count == 4) &&
                                static_cast<size_t>(type.bits) >= 8 * element_count,
                            "the vector does not divide the type into 2 or 4 elements");
  return *find_type("b" + std::to_string(type.bits / element_count));
}

bool decode_pack(Decoder& decoder, Type type, size_t element_count) {
  const Type element_type = get_element_type(decoder, type, element_count);
  const std::vector<Register> sources = decoder.decode_sources(1, element_type, element_count);
  const Operands operands{{decoder.decode_destination(0, type)}, sources};
  if (element_count == 2 && type.bits == 32) {
    return emit_vector(decoder, operands,
                       vectorise([](uint32_t low, uint32_t high) { return (low & 0xffff) | high << 16; }));
  }
  if (element_count == 2 && type.bits == 64) {
    return emit_vector(decoder, operands,
                       vectorise([](uint32_t low, uint32_t high) { return low | uint64_t{high} << 32; }));
  }
  return emit_scalar(decoder, operands, [bits = element_type.bits](Lane& lane) {
    uint64_t packed = 0;
    for (const uint64_t element : {lane.d, lane.c, lane.b, lane.a}) {
      packed = packed << bits | (element & make_low_mask(bits));
    }
    return packed;
  });
}

template <class Word>
LANECHECK_SIMD void execute_unpack(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  const Row<Word> packed = warp.get_row<Word>(instruction.sources[0]);
  uint32_t shift = 0;
  for (const Register destination : instruction.destinations) {
    Row<uint32_t> elements;
    for (int lane = 0; lane < kLaneCount; ++lane) elements[lane] = packed[lane] >> shift;
    warp.write_row(destination, elements, lanes);
    shift += instruction.immediate;
  }
}

bool decode_unpack(Decoder& decoder, Type type, size_t element_count) {
  const Type element_type = get_element_type(decoder, type, element_count);
  const Register source = decoder.decode_source(1, type);
  return emit_vector(decoder, {decoder.decode_destinations(0, element_type, element_count), {source}},
                     type.bits == 64 ? execute_unpack<uint64_t> : execute_unpack<uint32_t>,
                     element_type.bits);
}

bool decode_mov(Decoder& decoder) {
  const Type type = decoder.take_type();
  decoder.require_supported(type.bits <= 64, "registers have at most 64 bits");
  if (const size_t count = count_elements(decoder.get_operand(0)); count != 1) {
    return decode_unpack(decoder, type, count);
  }
  if (const size_t count = count_elements(decoder.get_operand(1)); count != 1) {
    return decode_pack(decoder, type, count);
  }
  return emit_vector(decoder, decode_operands(decoder, type, 1), get_move_handler(type.bits));
}

Type take_selected_type(Decoder& decoder) {
  return take_type_among(decoder,
                         {"b16", "b32", "b64", "u16", "u32", "u64", "s16", "s32", "s64", "f32", "f64"});
}

bool decode_selp(Decoder& decoder) {
  const Type type = take_selected_type(decoder);
  return emit_vector(decoder, decode_operands(decoder, type, {type, type, kPredicateType}),
                     visit_word_type(type, []<class T>(T) {
                       return vectorise([](T a, T b, uint32_t predicate) { return predicate != 0 ? a : b; });
                     }));
}

bool decode_slct(Decoder& decoder) {
  const Type type = take_selected_type(decoder);
  const Type selector_type = take_type_among(decoder, {"s32", "f32"});
  const bool is_float = selector_type.is_float();
  const bool flushes = is_float && decoder.take_modifier("ftz");
  return emit_scalar(decoder, decode_operands(decoder, type, {type, type, selector_type}), [=](Lane& lane) {
    const double selector =
        is_float ? FloatType(selector_type).read_element(lane.c, 0, flushes) : static_cast<int32_t>(lane.c);
    return selector >= 0 ? lane.a : lane.b;
  });
}

}  // namespace

Handler get_move_handler(int bits) {
  return bits == 64 ? vectorise([](uint64_t a) { return a; }) : vectorise([](uint32_t a) { return a; });
}

void add_move_opcodes(OpcodeTable& table) {
  table.insert({{"mov", decode_mov}, {"selp", decode_selp}, {"slct", decode_slct}});
}

}  // namespace lanecheck::emulator::ptx::arithmetic
