#pragma once

#include "harness/diagnosis/hypothesis_tester.h"

// What the diagnosers of operators on attention heads share.
namespace lanecheck::diagnosis {

inline const SliceAxes kHeadAxes{"token", "head", "channel"};

// A norm rounds the normalised value and its product with the gain, and a rotation its products.
inline constexpr int kPrologueRoundingCount = 3;

// The rotary table, the gain of a norm or the scales of a quantised cache, rounded to the activation type.
void test_operand_rounding(HypothesisTester& tester, DType activation_type);
// A bias or mask that is ignored, and the other layouts of multimodal RoPE and roundings of scales.
void test_form_options(HypothesisTester& tester);
// The scales that a kernel computes for a quantised cache, and their use.
void test_computed_scales(HypothesisTester& tester);

}  // namespace lanecheck::diagnosis
