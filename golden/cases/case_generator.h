#pragma once

#include <optional>

#include "golden/cases/launch_plan.h"
#include "reference/error.h"
#include "reference/ops/operator.h"

namespace lanecheck {

// The configuration is valid, but the target cannot run it. Matrices omit such a case.
struct UnsupportedTargetError : InvalidInputError {
  using InvalidInputError::InvalidInputError;
};

// The target runs no case with this value of `key`, so a matrix need not try it with other settings.
struct UnsupportedSettingError : UnsupportedTargetError {
  UnsupportedSettingError(const char* setting_key, const std::string& message)
      : UnsupportedTargetError(message), key(setting_key) {}

  const char* key;
};

// Selects the input values of a configuration.
struct InputSeed {
  uint64_t seed;
  // A priming call has the same shapes and parameters, but other values. It runs first in the same buffers,
  // to detect stale values in a graph or a cached plan.
  bool is_priming = false;
};

// The expected behaviour of the built-in kernels for a case.
struct ExpectedDispatch {
  std::string kernel{};
  std::string recipe{};
  std::string skip_reason{};  // why none of them can run it; empty if one can
};

// The settings that every operator has. Fields of configurations have the names of their keys.
struct CommonConfig {
  std::string recipe;
  std::string kernel;
  std::string strides;
  std::string launch;
  int64_t seed;
};

// What the harness knows about the built-in kernels of an operator.
struct BuiltinKernels {
  std::vector<std::string> names{};
  // Settings, other than the common ones, that change how the inputs are launched and not their values.
  std::vector<std::string> launch_keys{};
  // They skip a case in which a declaration or one of these keys is not at its default, or that has one of
  // these values.
  std::vector<std::string> default_only_keys{};
  std::vector<std::pair<std::string, std::string>> unsupported_values{};
  // Adds the default recipe=auto, which resolve_config() must replace with the recipe of the expected kernel.
  bool selects_recipe = false;
};

// The generic interface to one operator and its cases. operator_descriptor.h implements it, and describes
// each function. A `config` has a value for every setting.
class CaseGenerator {
 public:
  virtual ~CaseGenerator() = default;

  const Operator& get_operator() const { return op_; }
  // The operator's own settings, then its declarations, then the common settings.
  const ParameterSpecs& get_settings() const { return settings_; }
  const std::vector<std::string>& get_launch_keys() const { return kernels_.launch_keys; }

  // Replaces `fp8` and whatever else depends on the target, so that the result alone determines the golden.
  virtual void resolve_config(Params& config, const Target& target) const = 0;
  // Includes the declarations that are not at their defaults.
  virtual Call make_call(const Params& config, InputSeed input_seed) const = 0;
  virtual LaunchPlan plan_launch(const Params& config, const ValidatedCall& validated_call) const = 0;
  // Returns nothing if the operator makes no prediction.
  virtual std::optional<ExpectedDispatch> predict_dispatch(const Params& config, const Target& device,
                                                           std::string_view backend) const = 0;
  virtual int64_t estimate_bytes(const Params& config) const = 0;
  virtual bool has_sparse_inputs(const Params& config) const = 0;
  virtual bool needs_gpu(const Params& config) const = 0;

 protected:
  CaseGenerator(const Operator& op, ParameterSpecs operator_settings, BuiltinKernels kernels);

  void resolve_fp8_settings(Params& config, const Target& target) const;
  void copy_declarations(const Params& config, Call& call) const;
  // Returns the prediction that the built-in kernels skip `config`, if they do not implement one of its
  // settings.
  std::optional<ExpectedDispatch> find_unsupported_setting(const Params& config) const;

 private:
  const Operator& op_;
  BuiltinKernels kernels_;
  ParameterSpecs settings_;
};

// The registry, in golden/ops/registry.cpp.
std::vector<const CaseGenerator*> get_all_generators();
const CaseGenerator& find_generator(std::string_view op);

// Adds an operator to a program that links the harness. Define it at namespace scope.
struct OperatorRegistration {
  explicit OperatorRegistration(const CaseGenerator& (*get_generator)());
};

}  // namespace lanecheck
