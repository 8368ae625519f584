#pragma once

#include <functional>
#include <string_view>

#include "golden/files/recorded_call.h"
#include "harness/verdict/verdict.h"

namespace lanecheck {

struct CheckOptions {
  std::string recipe{};  // if empty, recipes are searched
  // Outputs that may go unchecked. Each must be an output of the call.
  std::set<std::string> omitted{};
  // Outputs that a function returned as None. They count as omitted, but need not be outputs of the call.
  std::set<std::string> returned_as_none{};
  // The inputs after the call. Each that is not also an output must be unchanged.
  Tensors inputs_after{};
  // By output name, the input whose memory that output overwrote.
  std::map<std::string, std::string> aliases{};
  double diagnosis_seconds = 0;
  // Called with the verdict, before any diagnosis.
  std::function<void(const Result&)> on_verdict{};
};

// Splits the value of the root attribute `omitted` at commas.
std::set<std::string> parse_omitted(std::string_view names);

// The recipe and the omitted outputs of a file and its recording. In a generated case, whose inputs the user
// cannot change, outputs that equal their initial values count as omitted.
CheckOptions make_check_options(const CaseFile& file, const RecordedCall& recorded_call);

// Computes the verdict and diagnosis of recorded outputs. Throws InvalidInputError instead of returning a
// vacuous pass: if a written output is absent and not omitted, or if a kernel that does nothing would
// pass too.
Result check_recorded_call(const RecordedCall& recorded_call, const std::string& id,
                           const CheckOptions& options);

// Throws InvalidInputError if check_recorded_call() could not pass the file, whatever the values of its
// outputs.
void require_checkable(const CaseFile& file);

// Whether check_recorded_call() would find a mismatch.
bool has_mismatch(const CaseFile& file);

}  // namespace lanecheck
