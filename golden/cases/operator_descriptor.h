#pragma once

#include "golden/cases/case_generator.h"
#include "reference/ops/parameter_table.h"

namespace lanecheck {

// All that generic code knows about one operator. `Config` derives from CommonConfig, and has a field for
// each setting.
template <class Config>
struct OperatorDescriptor {
  const Operator& op;
  ParameterTable<Config> settings;
  // Committed digests depend on the result, so for an existing configuration it must never change.
  Call (*make_call)(const Config& config, InputSeed input_seed);
  // The approximate device memory that the case spans.
  int64_t (*estimate_bytes)(const Config& config);

  // The remaining members are optional.

  // Throws InvalidInputError for an invalid configuration, or UnsupportedTargetError. It may change `config`.
  void (*resolve_config)(Config& config, const Target& target) = nullptr;
  // The default is make_default_launch_plan().
  LaunchPlan (*plan_launch)(const Config& config, const ValidatedCall& validated_call) = nullptr;
  // Whether most of estimate_bytes() is address space that the case does not touch.
  bool (*has_sparse_inputs)(const Config& config) = nullptr;
  // Whether the emulator would take too long, and so omits the case from a matrix.
  bool (*needs_gpu)(const Config& config) = nullptr;
  // Lets `verify` fail a built-in kernel that dispatch should not have chosen. `device` is the case's target,
  // with the shared memory size of the actual device.
  ExpectedDispatch (*predict_dispatch)(const Config& config, const Target& device,
                                       std::string_view backend) = nullptr;
  BuiltinKernels kernels{};
};

ParameterTable<CommonConfig> make_common_settings(const Operator& op, const BuiltinKernels& kernels);

template <class Config>
class TypedCaseGenerator final : public CaseGenerator {
 public:
  explicit TypedCaseGenerator(OperatorDescriptor<Config> descriptor)
      : CaseGenerator(descriptor.op, get_specs(descriptor.settings), descriptor.kernels),
        descriptor_(std::move(descriptor)) {
    descriptor_.settings.append_range(make_common_settings(descriptor_.op, descriptor_.kernels));
  }

  void resolve_config(Params& config, const Target& target) const override {
    resolve_fp8_settings(config, target);
    if (descriptor_.resolve_config == nullptr) return;
    Config fields = load_config(config);
    descriptor_.resolve_config(fields, target);
    config = store_fields(descriptor_.settings, fields, std::move(config));
  }

  Call make_call(const Params& config, InputSeed input_seed) const override {
    Call call = descriptor_.make_call(load_config(config), input_seed);
    copy_declarations(config, call);
    return call;
  }

  LaunchPlan plan_launch(const Params& config, const ValidatedCall& validated_call) const override {
    const Config fields = load_config(config);
    return descriptor_.plan_launch ? descriptor_.plan_launch(fields, validated_call)
                                   : make_default_launch_plan(fields.strides, validated_call);
  }

  std::optional<ExpectedDispatch> predict_dispatch(const Params& config, const Target& device,
                                                   std::string_view backend) const override {
    if (descriptor_.predict_dispatch == nullptr) return std::nullopt;
    if (auto skipped = find_unsupported_setting(config)) return skipped;
    return descriptor_.predict_dispatch(load_config(config), device, backend);
  }

  int64_t estimate_bytes(const Params& config) const override {
    return descriptor_.estimate_bytes(load_config(config));
  }

  bool has_sparse_inputs(const Params& config) const override {
    return descriptor_.has_sparse_inputs && descriptor_.has_sparse_inputs(load_config(config));
  }

  bool needs_gpu(const Params& config) const override {
    return descriptor_.needs_gpu && descriptor_.needs_gpu(load_config(config));
  }

 private:
  Config load_config(const Params& config) const { return load_fields(descriptor_.settings, config); }

  OperatorDescriptor<Config> descriptor_;
};

}  // namespace lanecheck
