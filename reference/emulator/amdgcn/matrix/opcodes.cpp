// v_mfma_* and v_wmma_*.
#include <fmt/format.h>

#include "reference/emulator/amdgcn/matrix/multiplication.h"
#include "reference/emulator/amdgcn/vector/lowering.h"
#include "reference/emulator/amdgcn/vector/small_floats.h"

namespace lanecheck::emulator::amdgcn {
namespace {

// The rows of an operand, in the order of OperandLayout.
template <class Function>
void append_rows(Decoder& decoder, std::vector<Register>& rows, int register_count, Function decode_row) {
  for (int word = 0; word < register_count; ++word) {
    for (int half = 0; half < decoder.count_halves(); ++half) {
      decoder.select_half(half);
      rows.push_back(decode_row(word));
    }
  }
  decoder.select_half(0);
}

void emit_multiplication(Decoder& decoder, const Multiplication& multiplication) {
  const MatrixLayout& layout = multiplication.plan.layout;
  const DType accumulator_type = multiplication.plan.shape.accumulator_type;
  std::vector<Register> sources;
  const auto append_source = [&](size_t index, int register_count, OperandType type = OperandType::b32) {
    const Operand& operand = decoder.get_source(index);
    decoder.require_supported(operand.is_register() ? operand.register_count == register_count : index >= 2,
                              "its operands do not have the registers of this wave size");
    append_rows(decoder, sources, register_count,
                [&](int word) { return decode_unmodified_source(decoder, index, type, word); });
  };
  append_source(0, layout.a.register_count);
  append_source(1, layout.b.register_count);
  append_source(2, layout.c.register_count,
                accumulator_type == DType::f16    ? OperandType::f16
                : accumulator_type == DType::bf16 ? OperandType::bf16
                                                  : OperandType::f32);
  for (size_t index = 3; index < decoder.count_sources(); ++index) {
    decoder.require_supported(decoder.get_source(index).kind != Operand::Kind::real,
                              "a floating-point inline constant is not implemented as a scale");
    append_source(index, 1);
  }
  std::vector<Register> destinations;
  append_rows(decoder, destinations, layout.d.register_count,
              [&](int word) { return decoder.decode_raw_destination(0, word); });
  Instruction& instruction =
      decoder.emit_instruction(execute_multiplication, destinations, sources,
                               multiplication.scale_bytes ? DataFlow{} : multiplication.plan.flow);
  instruction.guard = {};
  instruction.details = std::make_shared<const Multiplication>(multiplication);
}

const MatrixPlan& complete_plan(const Decoder& decoder, MatrixShape shape) {
  shape.a_type = select_fp8_dialect(decoder.get_target(), shape.a_type);
  shape.b_type = select_fp8_dialect(decoder.get_target(), shape.b_type);
  shape.is_c_constant = decoder.get_source(2).is_constant();
  return get_matrix_plan(shape);
}

// Only gfx942's rule for factors narrower than f32 is published.
void decode_mfma(Decoder& decoder, MatrixShape shape, bool is_xf32) {
  shape.a_broadcast_size = static_cast<int>(decoder.take_integer("cbsz").value_or(0));
  shape.a_broadcast_block = static_cast<int>(decoder.take_integer("abid").value_or(0));
  shape.b_lane_pattern = static_cast<int>(decoder.take_integer("blgp").value_or(0));
  decoder.require_supported(1 << shape.a_broadcast_size <= shape.block_count &&
                                shape.a_broadcast_block < 1 << shape.a_broadcast_size,
                            "its cbsz and abid are undefined for this number of blocks");
  Multiplication multiplication{complete_plan(decoder, shape), AmdMatrixRule::cdna3};
  if (shape.accumulator_type == DType::int32) {
    multiplication.saturates = decoder.get_float_mode().saturates_f16;
  } else if (shape.a_type == DType::f32 && !is_xf32) {
    multiplication.rule = AmdMatrixRule::fma_chain;
    multiplication.flushes_factors = decoder.get_float_mode().flushes_f32_inputs;
  } else if (decoder.get_target().generation != 0x942) {
    multiplication.rule = AmdMatrixRule::single_rounding;
    decoder.lower_evidence(Evidence::assumed);
  }
  emit_multiplication(decoder, multiplication);
}

DType take_factor_type(Decoder& decoder, std::string_view modifier) {
  const int64_t code = decoder.take_integer(modifier).value_or(0);
  decoder.require_supported(code == 0 || code == 1 || code == 4, "6-bit factors are not implemented");
  return code == 0 ? DType::e4m3fn : code == 1 ? DType::e5m2 : DType::e2m1;
}

void decode_mixed_format_mfma(Decoder& decoder, MatrixShape shape) {
  shape.a_type = take_factor_type(decoder, "cbsz");
  shape.b_type = take_factor_type(decoder, "blgp");
  decoder.lower_evidence(Evidence::assumed);
  Multiplication multiplication{complete_plan(decoder, shape), AmdMatrixRule::single_rounding};
  if (decoder.count_sources() == 5) {
    const auto low_bits = static_cast<int>(take_bit_list(decoder, "op_sel"));
    const auto high_bits = static_cast<int>(take_bit_list(decoder, "op_sel_hi"));
    multiplication.scale_bytes = {(low_bits & 1) | (high_bits & 1) << 1,
                                  (low_bits >> 1 & 1) | (high_bits & 2)};
  }
  emit_multiplication(decoder, multiplication);
}

void decode_wmma(Decoder& decoder, MatrixShape shape) {
  const bool is_rdna3 = decoder.get_target().generation < 0x1200;
  shape.family = is_rdna3 ? MatrixFamily::rdna3_wmma : MatrixFamily::rdna4_wmma;
  bool saturates = false;
  if (shape.accumulator_type == DType::int32) {
    const uint32_t signed_sources = take_bit_list(decoder, "neg_lo");
    shape.a_type = (signed_sources & 1) != 0 ? DType::int8 : DType::uint8;
    shape.b_type = (signed_sources & 2) != 0 ? DType::int8 : DType::uint8;
    saturates = decoder.take_flag("clamp");
  } else if (shape.accumulator_type != DType::f32) {
    shape.uses_high_halves = is_rdna3 && (take_bit_list(decoder, "op_sel") & 0b100) != 0;
    saturates = decoder.get_float_mode().saturates_f16;
  }
  emit_multiplication(decoder, {complete_plan(decoder, shape),
                                is_rdna3 ? AmdMatrixRule::rdna3 : AmdMatrixRule::rdna4, saturates});
}

struct FactorTypes {
  std::string_view name;
  DType a_type;
  DType b_type;
};

constexpr std::array<FactorTypes, 4> kFp8Pairs{{{"fp8_fp8", DType::e4m3fn, DType::e4m3fn},
                                                {"fp8_bf8", DType::e4m3fn, DType::e5m2},
                                                {"bf8_fp8", DType::e5m2, DType::e4m3fn},
                                                {"bf8_bf8", DType::e5m2, DType::e5m2}}};

void add_mfma_opcodes(OpcodeTable& table) {
  using enum DType;
  // A lane holds `lane_depth` factors of A, so the width and the number of blocks determine the depth.
  const auto add_shapes = [&](const FactorTypes& types, int lane_depth, bool has_blocks) {
    for (const auto& [width, block_count] : {std::pair{16, 1}, {32, 1}, {4, 16}, {16, 4}, {32, 2}}) {
      if (block_count != 1 && !has_blocks) continue;
      const int depth = lane_depth * 64 / (width * block_count);
      const bool is_integer = types.a_type == int8;
      const MatrixShape shape{MatrixFamily::mfma,      width, depth, block_count, types.a_type, types.b_type,
                              is_integer ? int32 : f32};
      const std::string mnemonic =
          fmt::format("v_mfma_{0}_{1}x{1}x{2}_{3}{4}", is_integer ? "i32" : "f32", width, depth,
                      block_count == 1 ? "" : fmt::format("{}b_", block_count), types.name);
      table[mnemonic] = {
          [shape, is_xf32 = types.name == "xf32"](Decoder& decoder) { decode_mfma(decoder, shape, is_xf32); },
          Scope::wave};
    }
  };
  add_shapes({"f32", f32, f32}, 1, true);
  add_shapes({"xf32", f32, f32}, 2, false);
  for (const FactorTypes& types : {FactorTypes{"f16", f16, f16}, {"bf16", bf16, bf16}, {"i8", int8, int8}}) {
    add_shapes(types, 4, true);
    add_shapes(types, 8, false);
  }
  add_shapes({"i8", int8, int8}, 16, false);
  for (const FactorTypes& types : kFp8Pairs) add_shapes(types, 8, false);
  for (const int width : {16, 32}) {
    const MatrixShape shape{MatrixFamily::mfma, width, 2048 / width, 1, e4m3fn, e4m3fn, f32};
    for (const std::string_view stem : {"v_mfma", "v_mfma_scale"}) {
      table[fmt::format("{0}_f32_{1}x{1}x{2}_f8f6f4", stem, width, shape.depth)] = {
          [=](Decoder& decoder) { decode_mixed_format_mfma(decoder, shape); }, Scope::wave};
    }
  }
}

void add_wmma_opcodes(OpcodeTable& table) {
  using enum DType;
  const auto add_form = [&](std::string_view accumulator_name, DType accumulator_type,
                            const FactorTypes& types) {
    const MatrixShape shape{MatrixFamily::rdna3_wmma, 16, 16, 1, types.a_type, types.b_type,
                            accumulator_type};
    table[fmt::format("v_wmma_{}_16x16x16_{}", accumulator_name, types.name)] = {
        [=](Decoder& decoder) { decode_wmma(decoder, shape); }, Scope::wave};
  };
  for (const FactorTypes& types : {FactorTypes{"f16", f16, f16}, {"bf16", bf16, bf16}}) {
    add_form("f32", f32, types);
    add_form(types.name, types.a_type, types);
  }
  for (const FactorTypes& types : kFp8Pairs) add_form("f32", f32, types);
  add_form("i32", int32, {"iu8", uint8, uint8});
}

}  // namespace

void add_matrix_opcodes(OpcodeTable& table) {
  add_mfma_opcodes(table);
  add_wmma_opcodes(table);
}

}  // namespace lanecheck::emulator::amdgcn
