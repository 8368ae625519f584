#pragma once

#include "golden/cases/case.h"

namespace lanecheck::test {

// From settings as they are typed after `lanecheck verify paged_attention`.
Call make_test_call(const std::string& settings);

std::unique_ptr<ValidatedCall> validate_attention(const Call& call);
Tensors run_recipe(const ValidatedCall& validated_call, const std::string& recipe);

struct LaunchResult {
  std::string kernel;  // as reported by the launch; empty if the call is unsupported
  std::string reason;
  Tensor output;
};

// Runs the built-in kernels in the emulator.
LaunchResult run_in_emulator(const Call& call, const Params& launch_options,
                             const std::string& target = "sm90");

}  // namespace lanecheck::test
