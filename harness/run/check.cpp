#include "harness/run/check.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <boost/algorithm/string/trim.hpp>
#include <ranges>

#include "harness/diagnosis/diagnose.h"
#include "harness/run/vacuous_pass.h"
#include "harness/verdict/compare.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

PassCriteria make_pass_criteria(const RecordedCall& recorded_call, const std::string& recipe) {
  return {*recorded_call.op, *recorded_call.validated_call, *recorded_call.target,
          recipe.empty() ? nullptr : &recorded_call.op->find_recipe(recipe), nullptr};
}

KernelOutputs collect_outputs(const RecordedCall& recorded_call, const CheckOptions& options) {
  const ValidatedCall& validated_call = *recorded_call.validated_call;
  KernelOutputs outputs{recorded_call.written, {}};
  for (const auto& [name, full_tensor] : recorded_call.full_outputs)
    outputs.add_output(validated_call, validated_call.find_output(name), full_tensor);

  for (const auto& [name, tensor] : options.inputs_after) {
    const Tensor& provided = recorded_call.call.inputs.at(name);
    require(tensor.get_dtype() == provided.get_dtype() && tensor.get_shape() == provided.get_shape(),
            "the call changed the type or shape of {}", name);
    const Tensor& before = validated_call.get_inputs().at(name);
    const Tensor after = tensor.view_with_dtype(before.get_dtype());
    if (!std::ranges::contains(validated_call.get_outputs(), name, &Output::name)) {
      outputs.add_unexpected_write(compare_unwritten_elements(name, after, before, nullptr));
    } else if (!recorded_call.written.contains(name) && !options.omitted.contains(name)) {
      outputs.add_output(validated_call, validated_call.find_output(name), after);
    }
  }
  return outputs;
}

void validate_omitted(const ValidatedCall& validated_call, const std::set<std::string>& omitted) {
  for (const std::string& name : omitted) {
    require(std::ranges::contains(validated_call.get_outputs(), name, &Output::name),
            "omitted names {:?}, but the outputs of this call are {}", name,
            fmt::join(validated_call.get_outputs() | std::views::transform(&Output::name), ", "));
  }
}

std::string format_omitted_hint(const std::vector<std::string>& names) {
  return fmt::format("--omitted {}, or omitted=[{:?}] in Python", fmt::join(names, ","),
                     fmt::join(names, ", "));
}

void require_written_outputs(const ValidatedCall& validated_call, const Tensors& present,
                             const CheckOptions& options) {
  std::vector<std::string> absent;
  for (const Output& output : validated_call.get_outputs()) {
    if (output.written.size() > 0 && !present.contains(output.name) &&
        !options.omitted.contains(output.name) && !options.returned_as_none.contains(output.name))
      absent.push_back(output.name);
  }
  if (absent.empty()) return;
  throw_invalid_input("the call also writes {}; provide each as an output, or leave it unchecked with {}",
                      fmt::join(absent, ", "), format_omitted_hint(absent));
}

// The initial contents of an output with its own buffer are not known. Zeros are assumed.
Tensors infer_initial_values(const ValidatedCall& validated_call, const Tensors& actual,
                             const std::map<std::string, std::string>& aliases) {
  Tensors initial = get_initial_values(validated_call, aliases);
  for (const auto& [name, values] : actual) {
    if (!initial.contains(name)) initial[name] = values.make_zeros_like(values.get_dtype());
  }
  return initial;
}

// An output is vacuous if it would pass unwritten. Lists omitted vacuous outputs as unchecked, and throws
// InvalidInputError for any other.
void reject_vacuous_pass(const PassCriteria& criteria, const Tensors& actual, const CheckOptions& options,
                         Result& result) {
  const Tensors initial = infer_initial_values(criteria.validated_call, actual, options.aliases);
  std::vector<std::string> vacuous;
  bool has_checked_element = false;
  for (const auto& [name, values] : actual) {
    if (values.size() == 0) continue;
    if (!would_pass_unwritten(criteria, actual, name, initial.at(name))) {
      has_checked_element = true;
    } else {
      (options.omitted.contains(name) ? result.unchecked : vacuous).push_back(name);
    }
  }
  if (!vacuous.empty()) {
    throw_invalid_input(
        "no verdict: a kernel that does not write {} would pass, since the expected values are those from "
        "before the call, or all zero; use other inputs{}",
        fmt::join(vacuous, ", "),
        has_checked_element ? ", or leave each unchecked with " + format_omitted_hint(vacuous) : "");
  }
  require(has_checked_element, "no verdict: the call writes no element of the outputs that are checked");
}

}  // namespace

std::set<std::string> parse_omitted(std::string_view names) {
  std::set<std::string> omitted;
  for (const auto name : std::views::split(names, ','))
    omitted.insert(boost::trim_copy(std::string(name.begin(), name.end())));
  omitted.erase("");
  return omitted;
}

CheckOptions make_check_options(const CaseFile& file, const RecordedCall& recorded_call) {
  CheckOptions options{.recipe = file.get_attribute("recipe"),
                       .omitted = parse_omitted(file.get_attribute("omitted"))};
  if (!file.attributes.contains("case")) return options;
  const Tensors initial = infer_initial_values(*recorded_call.validated_call, recorded_call.written, {});
  for (const auto& [name, values] : recorded_call.written) {
    if (values.size() == 0) continue;
    if (has_initial_values(recorded_call.validated_call->find_output(name), values, initial.at(name)))
      options.omitted.insert(name);
  }
  return options;
}

Result check_recorded_call(const RecordedCall& recorded_call, const std::string& id,
                           const CheckOptions& options) {
  validate_omitted(*recorded_call.validated_call, options.omitted);
  const KernelOutputs outputs = collect_outputs(recorded_call, options);
  const PassCriteria criteria = make_pass_criteria(recorded_call, options.recipe);
  Result result{id, recorded_call.op->name, recorded_call.validated_call->get_params()};
  compute_verdict(criteria, outputs, result);
  if (!result.has_failed()) {
    require_written_outputs(criteria.validated_call, outputs.written, options);
    require(result.has_passed(), "{}", result.reason);
    reject_vacuous_pass(criteria, outputs.written, options, result);
  }
  if (options.on_verdict) options.on_verdict(result);
  run_timed_diagnosis(options.diagnosis_seconds, result,
                      [&] { diagnose_mismatch(criteria, outputs, nullptr, result); });
  return result;
}

void require_checkable(const CaseFile& file) {
  const RecordedCall recorded_call = RecordedCall::make_from_file(file, nullptr);
  const CheckOptions options = make_check_options(file, recorded_call);
  require_verifiable(make_pass_criteria(recorded_call, options.recipe), recorded_call.written);
  validate_omitted(*recorded_call.validated_call, options.omitted);
  require_written_outputs(*recorded_call.validated_call, recorded_call.written, options);
}

bool has_mismatch(const CaseFile& file) {
  if (file.outputs.empty()) return false;
  const RecordedCall recorded_call = RecordedCall::make_from_file(file, nullptr);
  Result result{};
  compute_verdict(make_pass_criteria(recorded_call, file.get_attribute("recipe")),
                  collect_outputs(recorded_call, {}), result);
  return result.has_failed();
}

}  // namespace lanecheck
