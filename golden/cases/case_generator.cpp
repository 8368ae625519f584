#include "golden/cases/case_generator.h"

#include <algorithm>

#include "golden/cases/operator_descriptor.h"

namespace lanecheck {

ParameterTable<CommonConfig> make_common_settings(const Operator& op, const BuiltinKernels& kernels) {
  std::vector<std::string> recipe_names = op.get_recipe_names();
  if (kernels.selects_recipe) recipe_names.insert(recipe_names.begin(), "auto");
  std::vector<std::string> kernel_names{"auto"};
  kernel_names.append_range(kernels.names);
  return {
      {&CommonConfig::recipe,
       ParameterSpec::make_choice("recipe", recipe_names,
                                  kernels.selects_recipe
                                      ? "of the golden; auto for that of the kernel that is expected"
                                      : "the arithmetic that the kernel must reproduce")},
      {&CommonConfig::kernel,
       ParameterSpec::make_choice("kernel", kernel_names, "the kernel to run; auto lets the plugin choose")},
      {&CommonConfig::strides,
       ParameterSpec::make_choice("strides", {"dense", "packed", "padded", "odd"},
                                  "packed: slices of shared buffers; padded: padding between rows; odd: "
                                  "padding that breaks alignment")},
      {&CommonConfig::launch,
       ParameterSpec::make_choice("launch", {"once", "twice", "graph"},
                                  "twice, graph: after a call or a capture with other values")},
      {&CommonConfig::seed,
       ParameterSpec::make_integer("seed", 0, 0, INT32_MAX, "selects other random inputs")}};
}

CaseGenerator::CaseGenerator(const Operator& op, ParameterSpecs operator_settings, BuiltinKernels kernels)
    : op_(op), kernels_(std::move(kernels)), settings_(std::move(operator_settings)) {
  for (const ParameterSpec& parameter : op.parameters) {
    if (parameter.is_declaration && !std::ranges::contains(settings_, parameter.name, &ParameterSpec::name))
      settings_.push_back(parameter);
  }
  for (ParameterSpec& setting : settings_) {
    if (setting.is_declaration) setting.help = "declaration: " + setting.help;
  }
  settings_.append_range(get_specs(make_common_settings(op, kernels_)));
}

void CaseGenerator::resolve_fp8_settings(Params& config, const Target& target) const {
  for (const ParameterSpec& setting : settings_) {
    if (std::ranges::contains(setting.choices, std::string_view("fp8")) &&
        config.get_string(setting.name) == "fp8")
      config[setting.name] = make_value(target.e4m3);
  }
}

void CaseGenerator::copy_declarations(const Params& config, Call& call) const {
  for (const ParameterSpec& setting : settings_) {
    if (setting.is_declaration && config.at(setting.name) != setting.default_value)
      call.params[setting.name] = config.at(setting.name);
  }
}

std::optional<ExpectedDispatch> CaseGenerator::find_unsupported_setting(const Params& config) const {
  const auto make_skip = [&](const std::string& key) {
    return ExpectedDispatch{.skip_reason = fmt::format("the built-in kernels do not implement {}={}", key,
                                                       to_string(config.at(key)))};
  };
  for (const ParameterSpec& setting : settings_) {
    const bool is_default_only =
        setting.is_declaration || std::ranges::contains(kernels_.default_only_keys, setting.name);
    if (is_default_only && config.at(setting.name) != setting.get_default(config))
      return make_skip(setting.name);
  }
  for (const auto& [key, value] : kernels_.unsupported_values) {
    if (config.get_string(key) == value) return make_skip(key);
  }
  return std::nullopt;
}

}  // namespace lanecheck
