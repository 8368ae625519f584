// v_dot*.
#include "reference/emulator/amdgcn/vector/lowering.h"
#include "reference/numerics/amd_matrix_unit.h"
#include "reference/numerics/rows.h"

namespace lanecheck::emulator::amdgcn {
namespace {

// The forms with two sources add to their destination.
Register decode_addend(Decoder& decoder, OperandType type) {
  return decoder.count_sources() == 3 ? decoder.decode_source(2, type) : decoder.decode_accumulator(type);
}

Register decode_factors(Decoder& decoder, size_t index, DType type) {
  if (is_fp8(type)) return decode_unmodified_source(decoder, index, OperandType::b32);
  const bool is_f16 = type == DType::f16;
  // Whether both halves receive such a constant depends on the target and the encoding.
  decoder.require_supported(decoder.get_source(index).kind != Operand::Kind::real || decoder.is_rdna(),
                            "a floating-point inline constant is not implemented as a factor");
  if (decoder.get_source(index).kind == Operand::Kind::real &&
      decoder.get_statement().mnemonic != "v_dot2_f32_f16") {
    const Register half =
        decode_unmodified_source(decoder, index, is_f16 ? OperandType::f16 : OperandType::bf16);
    const Register pair = decoder.allocate_temporary();
    emit_pack(decoder, pair, half, half);
    return pair;
  }
  return decoder.decode_source(index, is_f16 ? OperandType::f16x2 : OperandType::bf16x2);
}

struct DotProduct {
  AmdMatrixForm form;
  FloatOperand addend;
};

LANECHECK_SIMD void execute_dot_product(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  static_assert(kAmdDotLaneCount == kLaneCount);
  const auto& [form, addend] = instruction.get_details<DotProduct>();
  const int64_t product_count = 4 / get_element_bytes(form.a_type);
  std::array<float, size_t{4} * kLaneCount> a;
  std::array<float, size_t{4} * kLaneCount> b;
  widen_row(form.a_type, &warp.get_row(instruction.sources[0]), a.data(), product_count * kLaneCount);
  widen_row(form.b_type, &warp.get_row(instruction.sources[1]), b.data(), product_count * kLaneCount);
  Row<uint32_t> words = warp.get_row(instruction.sources[2]);
  const DType type = form.accumulator_type;
  const uint32_t kept_bits = addend.is_absolute ? kF32Format.get_magnitude_mask() : ~0U;
  const uint32_t flipped_bits = addend.is_negated ? kF32Format.get_sign_mask() : 0;
  const int shift = type == DType::bf16 ? 16 : 0;
  Row<float> c;
  if (type == DType::f16) {
    for (uint32_t& word : words) word = std::bit_cast<uint32_t>(widen_code(F16::kFormat, word));
  }
  for (int lane = 0; lane < kLaneCount; ++lane)
    c[lane] = std::bit_cast<float>((words[lane] << shift & kept_bits) ^ flipped_bits);
  accumulate_amd_dot_products(form, product_count, a.data(), b.data(), c.data());
  for (int lane = 0; lane < kLaneCount; ++lane) words[lane] = std::bit_cast<uint32_t>(c[lane]) >> shift;
  if (type == DType::f16) {
    for (uint32_t& word : words) word = narrow<F16>(std::bit_cast<float>(word)).bits;
  }
  warp.write_row(instruction.destinations[0], words, lanes);
}

void decode_float_dot_product(Decoder& decoder, AmdMatrixForm form) {
  // RDNA shares these rules with its matrix unit. CDNA's are not published.
  if (!decoder.is_rdna()) decoder.lower_evidence(Evidence::assumed);
  form.rule = !decoder.is_rdna()                         ? AmdMatrixRule::single_rounding
              : decoder.get_target().generation < 0x1200 ? AmdMatrixRule::rdna3
                                                         : AmdMatrixRule::rdna4;
  const DType result_type = form.accumulator_type;
  if (result_type == DType::f16 && decoder.get_float_mode().saturates_f16) form.overflow = Overflow::saturate;
  const OperandType addend_type = result_type == DType::f32   ? OperandType::f32
                                  : result_type == DType::f16 ? OperandType::f16
                                                              : OperandType::bf16;
  const std::vector<Register> sources{decode_factors(decoder, 0, form.a_type),
                                      decode_factors(decoder, 1, form.b_type),
                                      decode_addend(decoder, addend_type)};
  const FloatOperand addend{2, result_type, 0, (take_bit_list(decoder, "neg_hi") & 0b100) != 0,
                            (take_bit_list(decoder, "neg_lo") & 0b100) != 0};

  const size_t factor_bytes = get_element_bytes(form.a_type);
  const size_t product_count = 4 / factor_bytes;
  NarrowOperation::Element element{{0, result_type}, {}};
  for (size_t index = 0; index < product_count; ++index) {
    const auto offset = static_cast<uint8_t>(index * factor_bytes);
    element.sources.insert(element.sources.end(), {{0, form.a_type, offset}, {1, form.b_type, offset}});
  }
  element.sources.push_back(addend);
  const DataFlow flow = make_narrow_flow(
      {.operation = FloatOperation::dot,
       .elements = {element},
       .rounding = result_type == DType::bf16 ? Rounding::toward_zero : Rounding::nearest_even,
       .saturates = form.overflow == Overflow::saturate});

  decoder.emit_instruction(execute_dot_product, {decoder.decode_destination(0, addend_type)}, sources, flow)
      .details = std::make_shared<const DotProduct>(form, addend);
}

// `signed_sources` is a mask, or absent if neg_lo gives it.
DecodeFunction make_integer_dot_decoder(int bits, std::optional<uint32_t> signed_sources) {
  return [=](Decoder& decoder) {
    const uint32_t signs = signed_sources ? *signed_sources : take_bit_list(decoder, "neg_lo");
    const bool is_result_signed = signed_sources != 0U;
    const bool saturates = decoder.take_flag("clamp");
    std::vector<Register> sources =
        decode_sources(decoder, std::vector(2, bits == 16 ? OperandType::b16x2 : OperandType::b32));
    sources.push_back(decode_addend(decoder, OperandType::b32));
    emit_lane_function(decoder, decoder.decode_destination(0, OperandType::b32), sources, [=](Lane& lane) {
      int64_t sum = extract_integer(lane.c, 0, 32, is_result_signed);
      for (int index = 0; index < 32 / bits; ++index) {
        sum += extract_integer(lane.a, index, bits, (signs & 1) != 0) *
               extract_integer(lane.b, index, bits, (signs & 2) != 0);
      }
      return encode_integer(sum, 32, is_result_signed, saturates);
    });
  };
}

}  // namespace

void add_dot_product_opcodes(OpcodeTable& table) {
  using enum DType;
  const auto add_float_form = [&](const std::vector<std::string>& names, DType a_type, DType b_type,
                                  DType result_type) {
    add_opcodes(table, names, [=](Decoder& decoder) {
      decode_float_dot_product(decoder, {AmdMatrixRule::single_rounding, a_type, b_type, result_type});
    });
  };
  add_float_form({"dot2_f32_f16", "dot2c_f32_f16", "dot2acc_f32_f16"}, f16, f16, f32);
  add_float_form({"dot2_f32_bf16", "dot2c_f32_bf16", "dot2acc_f32_bf16"}, bf16, bf16, f32);
  add_float_form({"dot2_f16_f16"}, f16, f16, f16);
  add_float_form({"dot2_bf16_bf16"}, bf16, bf16, bf16);
  add_float_form({"dot4_f32_fp8_fp8"}, e4m3fn, e4m3fn, f32);
  add_float_form({"dot4_f32_fp8_bf8"}, e4m3fn, e5m2, f32);
  add_float_form({"dot4_f32_bf8_fp8"}, e5m2, e4m3fn, f32);
  add_float_form({"dot4_f32_bf8_bf8"}, e5m2, e5m2, f32);
  for (const int bits : {4, 8, 16}) {
    const std::string stem = "dot" + std::to_string(32 / bits);
    const std::string width = std::to_string(bits);
    add_opcodes(table, {fmt::format("{}_i32_i{}", stem, width), fmt::format("{}c_i32_i{}", stem, width)},
                make_integer_dot_decoder(bits, 0b11));
    add_opcodes(table, {fmt::format("{}_u32_u{}", stem, width)}, make_integer_dot_decoder(bits, 0));
    add_opcodes(table, {fmt::format("{}_i32_iu{}", stem, width)},
                make_integer_dot_decoder(bits, std::nullopt));
  }
}

}  // namespace lanecheck::emulator::amdgcn
