#pragma once

#include "harness/verdict/result.h"

namespace lanecheck {

// Output tensors and unexpected writes of one launch.
struct KernelOutputs {
  Tensors written;                            // the written elements of each output that is present
  std::vector<Difference> unexpected_writes;  // changes to memory that should be untouched

  Tensors corrupted_outputs{};  // the full tensors of outputs that have such a change

  // Extracts the written elements from `full_tensor`, and records changes outside them.
  void add_output(const ValidatedCall& validated_call, const Output& output, const Tensor& full_tensor);
  void add_unexpected_write(Difference difference);
};

struct PassCriteria {
  const Operator& op;
  const ValidatedCall& validated_call;
  const Target& target;
  const Recipe* recipe;      // null to search the recipes, and then to fall back on the bound
  const Tensors* expected;   // the recipe's result, if it is already known
  bool is_emulated = false;  // The emulator has the models' arithmetic, whatever the target's evidence.
};

// Throws InvalidInputError if `written` is empty, or if the declared recipe does not support the call.
void require_verifiable(const PassCriteria& criteria, const Tensors& written);

// Sets the verdict, recipe, evidence, differences and unchecked outputs.
void compute_verdict(const PassCriteria& criteria, const KernelOutputs& outputs, Result& result);

}  // namespace lanecheck
