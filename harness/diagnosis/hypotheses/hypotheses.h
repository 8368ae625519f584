#pragma once

#include "harness/diagnosis/hypothesis_tester.h"

// The hypotheses that are tested for every operator.
namespace lanecheck::diagnosis {

// rounding-point-moved and bf16-truncation. It calls the next one.
void test_rounding(HypothesisTester& tester);
void test_truncation(HypothesisTester& tester);
// The conversion to an output's type: its format, rounding mode, subnormals and overflow.
void test_conversions(HypothesisTester& tester);
// Inputs that are read as another type, at other indices or in each other's place, and miscounted scales.
void test_misread_inputs(HypothesisTester& tester);
// stride-assumed-dense and stale-on-replay. Needs the launch context.
void test_launch(HypothesisTester& tester);
// not-written, and launch-limit-exceeded where there is no launch status.
void test_unwritten(HypothesisTester& tester);
// permuted and scaled.
void test_general_forms(HypothesisTester& tester);
// Runs of values that belong elsewhere in any tensor, and stores that overrun a row.
void test_moved_values(HypothesisTester& tester);

// An intermediate result of one segment, and the limit past which it gives NaN, infinity or zero.
struct Intermediate {
  std::string description;
  double magnitude;
  double limit;
  bool is_underflow = false;  // the limit is a lower one
};
// Finds the first intermediate that is past its limit in exactly the wrong ones of `segments`.
void test_intermediates(HypothesisTester& tester, const FailingSlice& slice,
                        const std::vector<int64_t>& segments,
                        const std::function<std::vector<Intermediate>(int64_t segment)>& list_intermediates);

// Predicts the initial contents for the elements that `is_skipped` selects, and correct values for the rest.
ElementPredictor make_unwritten_predictor(const MismatchContext& context,
                                          std::function<bool(const FailingSlice&, int64_t index)> is_skipped);

// The other types of a value's width, such as the other FP8 formats.
std::vector<DType> list_types_of_same_width(DType dtype);
// fp8-dialect-misread for OCP and FNUZ, and otherwise wrong-type.
std::string get_type_fault_kind(DType dtype, DType other);
// The inputs with the role `data`, with each token's rows side by side. Absent unless there are several.
Tensor pack_data_inputs(const MismatchContext& context);

// A fault under which a scale s acts as s^power.
struct ScaleFault {
  int power;
  const char* description;
};
inline constexpr std::array<ScaleFault, 3> kScaleFaults{
    {{0, "not applied"}, {2, "applied twice"}, {-1, "inverted"}}};
Tensor pow_scales(const Tensor& scales, int power);

}  // namespace lanecheck::diagnosis
