#pragma once

#include "golden/cases/case.h"
#include "golden/files/case_file.h"

namespace lanecheck {

// A validated call, and the outputs that were recorded for it.
struct RecordedCall {
  const Operator* op;
  const Target* target;
  Call call;  // including the regenerated inputs
  std::unique_ptr<ValidatedCall> validated_call;
  Tensors full_outputs;  // outputs stored in full
  Tensors written;       // the written elements of every stored output

  // `target` overrides the file's unless it is null. `observed_names` are further tensors that were read
  // after the call.
  static RecordedCall make_from_file(const CaseFile& file, const Target* target,
                                     std::set<std::string> observed_names = {});
  // A case's inputs, with the model's outputs.
  static RecordedCall make_from_model(const Case& test_case, const Target& target);

  // Replaces the outputs by a recipe's, and returns it. With no name, it is the first that defines the call.
  const Recipe& run_model(const std::string& recipe);
  Tensors get_full_outputs() const;

  // `test_case` is the case that generated the inputs.
  CaseFile make_case_file(const Case& test_case) const;
};

// The formula's values, rounded once, for a call that no recipe defines. Such a golden only selects the
// poison; the bound gives the verdict.
Tensors round_oracle_values(const ValidatedCall& validated_call);

// Regenerates the omitted inputs and expands compact outputs. Throws InvalidInputError for parameters outside
// /params.
CaseFile materialize_tensors(CaseFile file);

}  // namespace lanecheck
