#include "reference/emulator/amdgcn/matrix/multiplication.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <mutex>

#include "reference/emulator/amdgcn/vector/lowering.h"
#include "reference/numerics/convert.h"
#include "reference/numerics/rounded_arithmetic.h"
#include "reference/numerics/rows.h"

namespace lanecheck::emulator::amdgcn {
namespace {

constexpr size_t kMaxElementCount = 2048;
using Elements = std::array<float, kMaxElementCount>;

int get_wave_lane(const MatrixLayout& layout, const OperandLayout& operand, size_t element) {
  return operand.indices[element] * operand.element_bits / 32 % (kLaneCount * layout.half_count);
}

std::vector<MatrixOperation::Position> list_positions(const OperandLayout& operand, int first_row) {
  std::vector<MatrixOperation::Position> positions;
  positions.reserve(operand.indices.size());
  for (const uint16_t index : operand.indices) {
    const int byte = index * operand.element_bits / 8;
    positions.push_back({static_cast<uint8_t>(first_row + byte / 4 / kLaneCount),
                         static_cast<uint8_t>(byte / 4 % kLaneCount), static_cast<uint8_t>(byte % 4)});
  }
  return positions;
}

// A MatrixOperation cannot describe integers, FP4 or several blocks. RDNA3's two blocks have equal copies of
// B.
DataFlow describe_matrix_flow(const MatrixShape& shape, const MatrixLayout& layout) {
  if (shape.accumulator_type == DType::int32) return {};
  if (shape.block_count != 1 || layout.a.element_bits < 8 || layout.b.element_bits < 8) return {};
  MatrixOperation operation{shape.width,  shape.width,  shape.depth,
                            shape.a_type, shape.b_type, shape.accumulator_type};
  const int first_b_row = layout.a.register_count * layout.half_count;
  operation.a = list_positions(layout.a, 0);
  const auto b_by_k = list_positions(layout.b, first_b_row);
  for (int column = 0; column < shape.width; ++column) {
    for (int k = 0; k < shape.depth; ++k) operation.b.push_back(b_by_k[k * shape.width + column]);
  }
  operation.c = list_positions(layout.c, first_b_row + layout.b.register_count * layout.half_count);
  operation.d = list_positions(layout.d, 0);
  return {.kind = FlowKind::matrix, .matrix = std::make_shared<const MatrixOperation>(std::move(operation))};
}

// Reads an operand from the first of `sources`, and removes its rows from them. int32 keeps its bits.
LANECHECK_SIMD void gather_elements(const Warp& warp, std::span<const Register>& sources, int half_count,
                                    const OperandLayout& operand, DType type, Elements& elements) {
  const size_t row_count = static_cast<size_t>(operand.register_count) * half_count;
  alignas(64) std::array<Row<float>, kMaxElementCount / kLaneCount> rows;
  for (size_t index = 0; index < row_count; ++index)
    std::memcpy(&rows[index], &warp.get_row(sources[index]), sizeof rows[index]);
  sources = sources.subspan(row_count);

  const auto count = static_cast<int64_t>(row_count * operand.count_row_elements());
  const auto* bytes = reinterpret_cast<const uint8_t*>(rows.data());
  alignas(64) Elements widened;
  const float* values = widened.data();
  if (operand.element_bits == 32) {
    values = reinterpret_cast<const float*>(rows.data());
  } else if (type == DType::uint8) {
    std::copy_n(bytes, count, widened.begin());
  } else if (type == DType::e2m1) {
    for (int64_t index = 0; index < count; ++index)
      widened[index] = widen_bits(type, bytes[index / 2] >> index % 2 * 4);
  } else {
    widen_row(type, bytes, widened.data(), count);
  }
  const std::span indices = operand.indices;
#pragma GCC unroll 8
  for (size_t element = 0; element < indices.size(); ++element) elements[element] = values[indices[element]];
}

void scatter_results(const Warp& warp, const Instruction& instruction, const MatrixPlan& plan,
                     const Elements& results) {
  const std::span indices = plan.layout.d.indices;
  const DType type = plan.shape.accumulator_type;
  if (plan.layout.d.element_bits == 32) {
#pragma GCC unroll 4
    for (size_t element = 0; element < indices.size(); ++element) {
      warp.get_row(instruction.destinations[indices[element] / kLaneCount])[indices[element] % kLaneCount] =
          std::bit_cast<uint32_t>(results[element]);
    }
    return;
  }
  for (size_t element = 0; element < indices.size(); ++element) {
    const int word = indices[element] / 2;
    const int shift = indices[element] % 2 * 16;
    uint32_t& bits = warp.get_row(instruction.destinations[word / kLaneCount])[word % kLaneCount];
    bits = (bits & ~(0xffffU << shift)) | narrow_bits(type, results[element]) << shift;
  }
}

// The scale of row or column i and of the j-th 32 factors is in lane i + j * width.
void scale_factors(const Warp& warp, std::span<const Register> scale_rows,
                   const Multiplication& multiplication, Elements& a, Elements& b) {
  const MatrixShape& shape = multiplication.plan.shape;
  for (int lane = 0; lane < 2 * kLaneCount; ++lane) {
    const auto read_scale = [&](int operand) {
      const uint32_t word = warp.get_row(scale_rows[2 * operand + lane / kLaneCount])[lane % kLaneCount];
      const uint32_t field = word >> 8 * multiplication.scale_bytes->at(operand) & 0xff;
      return field == 0xff ? std::numeric_limits<float>::quiet_NaN()
                           : std::ldexp(1.0F, static_cast<int>(field) - 127);
    };
    const float a_scale = read_scale(0);
    const float b_scale = read_scale(1);
    const int vector_index = lane % shape.width;
    for (int k = lane / shape.width * 32; k < (lane / shape.width + 1) * 32; ++k) {
      a[vector_index * shape.depth + k] *= a_scale;
      b[k * shape.width + vector_index] *= b_scale;
    }
  }
}

void accumulate_blocks(const MatrixPlan& plan, const AmdMatrixForm& form, const Elements& a,
                       const Elements& b, Elements& c) {
  const size_t m = plan.layout.row_count;
  const size_t n = plan.shape.width;
  const size_t k = plan.shape.depth;
  for (int block = 0; block < plan.layout.block_count; ++block)
    accumulate_amd_matrix(form, m, n, k, &a[block * m * k], &b[block * k * n], &c[block * m * n]);
}

// A sum of products of bytes is exact in f32.
void accumulate_integers(const Multiplication& multiplication, const Elements& a, const Elements& b,
                         Elements& c) {
  Elements sums{};
  accumulate_blocks(multiplication.plan, {AmdMatrixRule::fma_chain, DType::f32, DType::f32}, a, b, sums);
  for (size_t element = 0; element < multiplication.plan.layout.d.indices.size(); ++element) {
    const int64_t sum = static_cast<int64_t>(sums[element]) + std::bit_cast<int32_t>(c[element]);
    c[element] =
        std::bit_cast<float>(static_cast<uint32_t>(encode_integer(sum, 32, true, multiplication.saturates)));
  }
}

}  // namespace

MatrixPlan::MatrixPlan(const MatrixShape& matrix_shape)
    : shape(matrix_shape), layout(matrix_shape), flow(describe_matrix_flow(shape, layout)) {
  const size_t width = shape.width;
  const size_t depth = shape.depth;
  for (size_t element = 0; element < layout.d.indices.size(); ++element) {
    const size_t row = element / width;
    LaneMask& lanes = source_lanes[get_wave_lane(layout, layout.d, element)];
    for (size_t k = 0; k < depth; ++k) {
      lanes |= LaneMask{1} << get_wave_lane(layout, layout.a, row * depth + k);
      lanes |= LaneMask{1} << get_wave_lane(layout, layout.b,
                                            (row / layout.row_count * depth + k) * width + element % width);
    }
  }
}

const MatrixPlan& get_matrix_plan(const MatrixShape& shape) {
  static std::mutex mutex;
  static std::deque<MatrixPlan> plans;
  const std::scoped_lock lock(mutex);
  const auto plan = std::ranges::find(plans, shape, &MatrixPlan::shape);
  return plan != plans.end() ? *plan : plans.emplace_back(shape);
}

LANECHECK_SIMD void execute_multiplication(Warp& warp, const Instruction& instruction, WarpMask /*lanes*/) {
  const auto& multiplication = instruction.get_details<Multiplication>();
  const MatrixPlan& plan = multiplication.plan;
  const auto& [shape, layout] = std::tie(plan.shape, plan.layout);
  if (warp.is_recorded()) {
    warp.emit_collective(instruction, CollectiveKind::matrix_multiply, warp.launched_lanes,
                         warp.launched_lanes, plan.source_lanes.data());
  }
  alignas(64) Elements a;
  alignas(64) Elements b;
  alignas(64) Elements c;
  std::span<const Register> sources = instruction.sources;
  gather_elements(warp, sources, layout.half_count, layout.a, shape.a_type, a);
  gather_elements(warp, sources, layout.half_count, layout.b, shape.b_type, b);
  gather_elements(warp, sources, layout.half_count, layout.c, shape.accumulator_type, c);
  if (multiplication.scale_bytes) scale_factors(warp, sources, multiplication, a, b);
  if (multiplication.flushes_factors) {
    for (size_t element = 0; element < layout.a.indices.size(); ++element) {
      a[element] = flush_subnormal(a[element]);
      b[element] = flush_subnormal(b[element]);
    }
  }
  if (shape.accumulator_type == DType::int32) {
    accumulate_integers(multiplication, a, b, c);
  } else {
    const Overflow overflow = multiplication.saturates ? Overflow::saturate : Overflow::ieee;
    accumulate_blocks(
        plan, {multiplication.rule, shape.a_type, shape.b_type, shape.accumulator_type, overflow}, a, b, c);
  }
  scatter_results(warp, instruction, plan, c);
}

}  // namespace lanecheck::emulator::amdgcn
