#pragma once

// AMD's matrix units and floating-point dot products. docs/numerics.md states the rules.

#include <cstddef>
#include <span>

#include "reference/numerics/dtype.h"
#include "reference/numerics/minifloat.h"

namespace lanecheck {

enum class AmdMatrixRule {
  cdna3,
  rdna3,
  rdna4,
  fma_chain,        // One fused multiply-add for each product, in the order of k.
  single_rounding,  // The sum in f64, rounded once: for a unit whose rule is unknown.
};

struct AmdMatrixForm {
  AmdMatrixRule rule;
  DType a_type;  // f32 is xf32 under AmdMatrixRule::cdna3.
  DType b_type;
  DType accumulator_type = DType::f32;  // On RDNA, also f16 or bf16.
  Overflow overflow = Overflow::ieee;   // Of an f16 accumulator.
};

inline constexpr size_t kMaxAmdMatrixWidth = 32;
inline constexpr size_t kMaxAmdMatrixDepth = 128;

// c (m, n) += a (m, k) * b (k, n), all row-major and widened to f32. n is 4, 16 or 32. Every NaN result is
// 0xffc00000. Vectorised.
void accumulate_amd_matrix(const AmdMatrixForm& form, size_t m, size_t n, size_t k, const float* a,
                           const float* b, float* c);

inline constexpr size_t kAmdDotLaneCount = 32;

// c (lanes) += the dot products of a (lanes, k) and b (lanes, k), for a k of 2 or 4. Vectorised.
void accumulate_amd_dot_products(const AmdMatrixForm& form, size_t k, const float* a, const float* b,
                                 float* c);

// c plus the dot product of a and b, which have at most kMaxAmdMatrixDepth widened factors.
float compute_amd_dot_product(const AmdMatrixForm& form, std::span<const float> a, std::span<const float> b,
                              float c);

}  // namespace lanecheck
