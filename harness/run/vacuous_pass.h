// Detects outputs that would pass even if the kernel had not written them.
#pragma once

#include "harness/verdict/verdict.h"

namespace lanecheck {

// The written elements' values before the call, for each output that shares an input's memory. `aliases`
// gives that input by output name, where the operator itself does not imply it.
Tensors get_initial_values(const ValidatedCall& validated_call,
                           const std::map<std::string, std::string>& aliases);

// Whether the written elements `values` of `output` equal `initial`, as the verdict compares them.
bool has_initial_values(const Output& output, const Tensor& values, const Tensor& initial);

// For outputs `actual` that pass: whether they would also pass if the output `name` still held `initial`.
bool would_pass_unwritten(const PassCriteria& criteria, const Tensors& actual, const std::string& name,
                          const Tensor& initial);

}  // namespace lanecheck
