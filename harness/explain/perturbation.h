#pragma once

#include "harness/run/case_run.h"

namespace lanecheck {

// More launches of a case that has been verified on the traced emulator, to learn about one output element.
class PerturbationRunner {
 public:
  PerturbationRunner(CaseRun& run, const ValidatedCall& validated_call, const Output& output, int64_t index)
      : run_(run), validated_call_(validated_call), output_(output), index_(index) {}

  // Launches with a data-flow query, and returns the emulator's result.
  ReportedSlice trace_dataflow(const SliceRequest& request);
  // Runs with some elements of an input replaced by NaN, or with their top bit flipped if they are integers.
  void run_with_poisoned_input(const std::string& input, const std::vector<int64_t>& indices);

  // The element's value after the last launch.
  Tensor read_element() const;

 private:
  CaseRun& run_;
  const ValidatedCall& validated_call_;
  const Output& output_;
  int64_t index_;
  std::byte* memory_ = nullptr;
};

}  // namespace lanecheck
