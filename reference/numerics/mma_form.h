#pragma once

// The floating-point matrix instructions, with mixed FP8 types and f16 accumulators too.

#include <array>
#include <cstdint>
#include <span>

#include "reference/numerics/matrix_unit.h"

namespace lanecheck {

// A tf32 factor is an f32 whose other bits are ignored.
inline constexpr uint32_t kTf32Mask = 0xffffe000;

struct MatrixForm {
  MatrixUnit unit;
  MatrixInstruction instruction;
  DType a_type;                         // f16, bf16, e4m3fn, e5m2, or f32 for tf32.
  DType b_type;                         // a_type, or the other FP8 type.
  DType accumulator_type = DType::f32;  // Or f16.

  // sm90 has no FP8 unit for mma.sync. It runs two f16 steps from zero, split by bit 1 of k, then adds c.
  constexpr bool widens_to_f16() const {
    return is_fp8(a_type) && unit == MatrixUnit::sm90 && instruction == MatrixInstruction::mma;
  }
  // The form that the matrix unit runs.
  constexpr MatrixForm get_native_form() const {
    return widens_to_f16() ? MatrixForm{unit, instruction, DType::f16, DType::f16, accumulator_type} : *this;
  }
  // Of a native form. With an f16 accumulator, the result is rounded to nearest even instead of truncated.
  constexpr StepRule get_step_rule() const {
    constexpr int kFp8FractionBits = 13;
    StepRule rule = get_16_bit_rule(unit);
    if (a_type == DType::f32) rule.product_count /= 2;
    if (is_fp8(a_type))
      rule = {2 * rule.product_count, kFp8FractionBits, rule.min_exponent, kFp8FractionBits};
    if (accumulator_type == DType::f16) rule.min_exponent = unit == MatrixUnit::sm90 ? -21 : -20;
    return rule;
  }
};

// c plus the dot product of a and b: the plain definition of one output element. An f16 accumulator is passed
// and returned widened. Throws InvalidInputError if the unit lacks the form.
float compute_dot_product(const MatrixForm& form, std::span<const uint32_t> a, std::span<const uint32_t> b,
                          float c);

// One register of each lane of a warp: 8 rows of 16 bytes, with word w of row r in lane 4 * r + w.
using Fragment = std::array<uint32_t, 32>;

// Of a matrix instruction with 16 rows, a multiple of 8 columns and a depth of 16 or 32 bytes.
struct FragmentOperands {
  // For each 16 bytes of depth: rows 0 to 7, then rows 8 to 15.
  std::span<const Fragment* const> a;
  // For each 8 columns: each 16 bytes of depth. A fragment's rows are columns of B.
  std::span<const Fragment* const> b;
  // For each 8 columns: rows 0 to 7, then rows 8 to 15. In f32, each takes two fragments: the even columns,
  // then the odd ones.
  std::span<const Fragment* const> c;
  // As c. The results for 8 columns may overwrite any operand that later columns do not need.
  std::span<Fragment* const> d;
};

// d = a * b + c, for a form that the unit has. Vectorised.
void multiply_fragments(const MatrixForm& form, const FragmentOperands& operands);

}  // namespace lanecheck
