#pragma once

#include "harness/explain/elements.h"
#include "reference/ops/operator.h"

namespace lanecheck {

class CaseRun;

struct ExplanationStep {
  ReportedSliceStep slice_step;
  std::vector<std::string> element_names;  // of slice_step.elements
};

// Elements are given as boxes, such as "q[0,0,16-19]".
struct Explanation {
  std::string element;
  std::string actual_value;
  std::string expected_value;
  std::vector<ExplanationStep> steps;  // the latest first
  std::vector<std::string> inputs;
  std::vector<std::string> indices;  // elements of integer inputs
  bool is_filtered = false;          // whether `inputs` has only the elements that affect the value
};

// Traces an output element back to the inputs, in a run that has been verified on the traced emulator. See
// docs/emulator.md. Throws InvalidInputError.
// `perturbed_run` does the launches with poisoned inputs, which need no trace. It may be `run`.
Explanation explain_element(const NamedElement& element, const ValidatedCall& validated_call, CaseRun& run,
                            CaseRun& perturbed_run);

std::string format_explanation(const Explanation& explanation);

}  // namespace lanecheck
