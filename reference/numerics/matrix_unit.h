#pragma once

// NVIDIA's matrix units with f32 accumulators, bit for bit. docs/numerics.md states the rule.
// Factors are raw bits, and strides count elements.

#include <cstdint>
#include <span>

#include "reference/numerics/dtype.h"

namespace lanecheck {

// Named after the first architecture that has it. sm100 and sm120 have the rule of sm90 for these types.
enum class MatrixUnit { sm80, sm89, sm90 };

// They differ only for FP8.
enum class MatrixInstruction { mma, wgmma };

// The k of mma.sync m16n8k16.
inline constexpr int kMmaDepth = 16;

// The parameters of one accumulation step.
struct StepRule {
  int product_count;
  int fraction_bits;  // that each term keeps below the step's exponent
  int min_exponent;   // of a step
  int result_fraction_bits;

  bool operator==(const StepRule&) const = default;
};

// The rule for f16 and bf16.
constexpr StepRule get_16_bit_rule(MatrixUnit unit) {
  return unit == MatrixUnit::sm90 ? StepRule{16, 25, -133, 23} : StepRule{8, 24, -132, 23};
}

// c plus the dot product of a and b: the plain definition of one output element. `type` is f16, bf16, e4m3fn,
// e5m2, or f32 for tf32, whose low 13 bits are ignored. Throws InvalidInputError if the unit lacks that form.
float compute_dot_product(MatrixUnit unit, DType type, std::span<const uint32_t> a,
                          std::span<const uint32_t> b, float c,
                          MatrixInstruction instruction = MatrixInstruction::mma);

// c (m, n) += a (m, k) * b (k, n), all row-major, in f16 or bf16. k is a multiple of kMmaDepth. Vectorised.
void accumulate_mma(MatrixUnit unit, DType type, int m, int n, int k, const uint16_t* a, int64_t a_stride,
                    const uint16_t* b, int64_t b_stride, float* c, int64_t c_stride);

// The same, with b given as (n, k).
void accumulate_mma_transposed(MatrixUnit unit, DType type, int m, int n, int k, const uint16_t* a,
                               int64_t a_stride, const uint16_t* b, int64_t b_stride, float* c,
                               int64_t c_stride);

}  // namespace lanecheck
