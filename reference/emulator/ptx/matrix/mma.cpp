// mma.sync.
#include "reference/emulator/ptx/arithmetic/float_operands.h"
#include "reference/emulator/ptx/matrix/multiplication.h"
#include "reference/numerics/rounded_arithmetic.h"

namespace lanecheck::emulator::ptx {
namespace {

// The sources are A, B and C.
struct MmaDetails {
  Multiplication multiplication;
  size_t a_count;
  size_t b_count;
  Rounding rounding;
};

bool begin_mma(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  if (!check_whole_warp(warp, instruction, lanes)) return false;
  if (warp.is_recorded())
    warp.emit_collective(instruction, CollectiveKind::matrix_multiply, lanes, kFullMask,
                         kMmaSourceLanes.data());
  return true;
}

void execute_mma(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  if (!begin_mma(warp, instruction, lanes)) return;
  const auto& details = instruction.get_details<MmaDetails>();
  std::array<const Fragment*, 10> source_rows;
  std::array<Fragment*, 4> destination_rows;
  const size_t c_count = instruction.destinations.size();
  for (size_t i = 0; i < instruction.sources.size(); ++i)
    source_rows[i] = &warp.get_row(instruction.sources[i]);
  for (size_t i = 0; i < c_count; ++i) destination_rows[i] = &warp.get_row(instruction.destinations[i]);
  const std::span sources(source_rows);
  details.multiplication.multiply_operands({sources.first(details.a_count),
                                            sources.subspan(details.a_count, details.b_count),
                                            sources.subspan(details.a_count + details.b_count, c_count),
                                            std::span(destination_rows).first(c_count)});
}

// A chain of fused multiply-adds in ascending k. A register of A or B holds 8 x 4 elements.
void execute_f64_mma(Warp& warp, const Instruction& instruction, WarpMask lanes) {
  if (!begin_mma(warp, instruction, lanes)) return;
  const auto& details = instruction.get_details<MmaDetails>();
  const size_t half_count = details.a_count / details.b_count;
  const auto read_source = [&](size_t index, size_t lane) {
    return std::bit_cast<double>(warp.get_row<uint64_t>(instruction.sources[index])[lane]);
  };
  std::array<Row<uint64_t>, 4> results;
  for (size_t i = 0; i < 2 * half_count; ++i) {
    for (size_t lane = 0; lane < kLaneCount; ++lane) {
      const size_t column = lane % 4 * 2 + i % 2;
      double sum = read_source(details.a_count + details.b_count + i, lane);
      for (size_t k = 0; k < 4 * details.b_count; ++k) {
        const double a = read_source(k / 4 * half_count + i / 2, lane / 4 * 4 + k % 4);
        const double b = read_source(details.a_count + k / 4, column * 4 + k % 4);
        sum = arithmetic::propagate_f64_nan(multiply_add_f64(a, b, sum, details.rounding), {b, sum, a});
      }
      results[i][lane] = std::bit_cast<uint64_t>(sum);
    }
  }
  for (size_t i = 0; i < 2 * half_count; ++i)
    warp.get_row<uint64_t>(instruction.destinations[i]) = results[i];
}

bool is_mma_shape(MatrixShape shape, const Multiplication& multiplication) {
  if (shape.n != 8) return false;
  const size_t depth_bytes = shape.k * get_element_bytes(multiplication.a_type);
  if (multiplication.a_type == MatrixType::f64)
    return shape.m == 8 ? shape.k == 4 : shape.m == 16 && (shape.k == 4 || shape.k == 8 || shape.k == 16);
  if (shape.m == 8) return multiplication.accumulator_type == MatrixType::s32 && depth_bytes == 16;
  return shape.m == 16 && (depth_bytes == 16 || depth_bytes == 32);
}

}  // namespace

Rounding take_mma_rounding(Decoder& decoder, MatrixType type) {
  return (type == MatrixType::f64 ? arithmetic::take_rounding(decoder) : std::nullopt)
      .value_or(Rounding::nearest_even);
}

void emit_mma(Decoder& decoder, const Multiplication& multiplication, std::span<const Register> d,
              std::span<const Register> a, std::span<const Register> b, std::span<const Register> c,
              Rounding rounding) {
  std::vector<Register> sources;
  for (const std::span<const Register> operand : {a, b, c})
    sources.insert(sources.end(), operand.begin(), operand.end());
  Instruction& instruction =
      emit_warp_instruction(decoder, multiplication.a_type == MatrixType::f64 ? execute_f64_mma : execute_mma,
                            {d.begin(), d.end()}, sources);
  instruction.details = std::make_shared<MmaDetails>(multiplication, a.size(), b.size(), rounding);
  instruction.flow = multiplication.describe_flow(a.size(), b.size());
}

bool decode_mma(Decoder& decoder) {
  decoder.require_supported(!decoder.take_prefixed("sp"), "sparse matrices are not implemented");
  take_warp_modifiers(decoder);
  const MatrixShape shape = take_matrix_shape(decoder);
  const MatrixType d_type = take_matrix_type(decoder);
  Multiplication multiplication{take_matrix_type(decoder), take_matrix_type(decoder),
                                take_matrix_type(decoder)};
  multiplication.decode_arithmetic(decoder, MatrixInstruction::mma);
  decoder.require_supported(is_mma_shape(shape, multiplication),
                            "this shape is not implemented for its types");
  decoder.require_supported(d_type == multiplication.accumulator_type, "C and D have different types");
  decoder.require_supported(decoder.take_choice({"row", "col"}) == 0 && decoder.take_modifier("col"),
                            "its layouts are not .row.col");
  const Type type = get_register_type(d_type);
  const size_t c_count = count_registers(d_type, shape.m * shape.n);
  const std::vector<Register> a =
      decoder.decode_sources(1, type, count_registers(multiplication.a_type, shape.m * shape.k));
  const std::vector<Register> b =
      decoder.decode_sources(2, type, count_registers(multiplication.b_type, shape.k * shape.n));
  const std::vector<Register> c = decoder.decode_sources(3, type, c_count);
  emit_mma(decoder, multiplication, decoder.decode_destinations(0, type, c_count), a, b, c,
           take_mma_rounding(decoder, d_type));
  return true;
}

}  // namespace lanecheck::emulator::ptx
