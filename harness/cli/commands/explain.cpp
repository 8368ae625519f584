#include "harness/cli/commands/json_output.h"
#include "harness/cli/commands/replay.h"
#include "harness/cli/commands/worker_selection.h"
#include "harness/explain/explanation.h"
#include "harness/report/text.h"
#include "harness/run/case_run.h"
#include "harness/run/worker.h"
#include "harness/text_format.h"

namespace lanecheck {
namespace {

struct CaseWithGolden {
  Case test_case;
  RecordedCall golden;
};

CaseWithGolden load_generated_case(const ExplainOptions& options) {
  const Target& target = select_backend_target(options, options.kernels);
  CaseSelection selection;
  selection.arguments = options.arguments;
  const Case test_case = select_cases(options.installation, selection, target).front();
  return {test_case,
          open_golden_store(options.kernels.golden_directory).load_golden(test_case, target).recorded_call};
}

// Moves the settings that control the launch from `arguments` to the result.
Params extract_launch_settings(const CaseGenerator& generator, Params& arguments) {
  std::vector<std::string> keys = generator.get_launch_keys();
  keys.insert(keys.end(), {"recipe", "kernel", "strides", "launch"});
  Params settings;
  for (const std::string& key : keys) {
    if (const auto argument = arguments.extract(key))
      settings[key] = find_parameter_spec(generator.get_settings(), key).convert_value(argument.mapped());
  }
  return settings;
}

bool have_equal_shapes(const Tensors& left, const Tensors& right) {
  return std::ranges::equal(left, right, [](const auto& left_entry, const auto& right_entry) {
    return left_entry.first == right_entry.first &&
           left_entry.second.get_dtype() == right_entry.second.get_dtype() &&
           left_entry.second.get_shape() == right_entry.second.get_shape();
  });
}

// The call is the file's, with its parameters overridden by the arguments, as for `check`. The launch
// settings are those of the file's attribute `case`, if it has one, overridden by the other arguments.
CaseWithGolden load_case_from_file(const ExplainOptions& options) {
  CaseFile file = read_case_file(options.arguments.front());
  const CaseGenerator& generator = find_generator(file.get_attribute("op"));
  Params arguments = parse_params({options.arguments.begin() + 1, options.arguments.end()});
  const Params launch_settings = extract_launch_settings(generator, arguments);
  for (const auto& [key, value] : arguments) file.params[key] = value;
  RecordedCall golden =
      RecordedCall::make_from_file(file, options.target.empty() ? nullptr : &find_target(options.target));

  const bool has_case_id = file.attributes.contains("case");
  Case test_case = has_case_id ? parse_case(file.get_attribute("case"), *golden.target)
                               : Case{&generator, apply_defaults(generator.get_settings(), {}),
                                      generator.get_operator().name};
  require(test_case.generator == &generator, "the attribute case is not of {}",
          generator.get_operator().name);
  test_case.is_generated = false;
  Params& config = test_case.config;
  const auto override_settings = [&](const Params& settings) {
    for (const auto& [key, value] : settings) {
      if (config.contains(key)) config[key] = value;
    }
  };
  // The settings of a case id also generate its priming call, so the call's parameters do not replace them.
  if (!has_case_id) override_settings(golden.validated_call->get_params());
  override_settings(launch_settings);

  const bool has_recipe =
      (has_case_id || launch_settings.contains("recipe")) && config.get_string("recipe") != "auto";
  config["recipe"] = golden.run_model(has_recipe ? config.get_string("recipe") : "").name;
  require(config.get_string("launch") == "once" ||
              (has_case_id &&
               have_equal_shapes(test_case.make_call(/*is_priming=*/true).inputs, golden.call.inputs)),
          "launch={} needs other inputs of the same shapes, which only a case can make",
          config.get_string("launch"));
  return {std::move(test_case), std::move(golden)};
}

CaseWithGolden load_explained_case(const ExplainOptions& options) {
  const std::string& op_or_file = options.arguments.front();
  const auto get_op_name = [](const CaseGenerator* generator) { return generator->get_operator().name; };
  if (std::ranges::contains(get_all_generators(), op_or_file, get_op_name))
    return load_generated_case(options);
  try {
    return load_case_from_file(options);
  } catch (const InvalidInputError& error) {
    throw_invalid_input("{}: {}", op_or_file, error.what());
  }
}

WorkerOptions make_worker_options(const ExplainOptions& options, const RecordedCall& golden, bool is_traced) {
  return {options.installation,       options.kernels.backend,
          options.kernels.plugin,     std::string(golden.target->name),
          options.kernels.time_limit, is_traced};
}

// The search for dependencies launches the kernel up to hundreds of times. A kernel without findings behaves
// the same without the trace, and runs several times faster.
Explanation explain_with_untraced_perturbations(const ExplainOptions& options, const NamedElement& element,
                                                const Case& test_case, const RecordedCall& golden,
                                                CaseRun& traced_run) {
  Worker worker(make_worker_options(options, golden, /*is_traced=*/false));
  CaseRun untraced_run(test_case, golden, worker, kDefaultGuardBytes);
  const bool has_passed = untraced_run.verify_outputs().has_passed();
  return explain_element(element, *golden.validated_call, traced_run, has_passed ? untraced_run : traced_run);
}

}  // namespace

ExitStatus run_explain_command(const ExplainOptions& options) {
  if (const auto capture = read_capture_argument(options.arguments.front()))
    return explain_capture(options, *capture);
  require(options.launch_number == 0, "--launch applies only to a capture");
  const NamedElement element = parse_element(options.element);
  const auto [test_case, golden] = load_explained_case(options);
  Worker worker(make_worker_options(options, golden, /*is_traced=*/true));
  CaseRun run(test_case, golden, worker, kDefaultGuardBytes);
  Result result = run.verify_outputs();
  run.diagnose_result(result, /*is_deterministic=*/true, options.diagnosis_seconds);
  if (!test_case.is_generated) {
    result.id = options.arguments.front();
    result.config = golden.validated_call->get_params();
  }
  std::vector reports{make_case_report(result)};
  const ExitStatus status = get_exit_status(reports);

  std::string text = reports.front().text;
  if (result.verdict != Verdict::error) {
    require(run.get_emulator_report() && run.get_emulator_report()->is_traced,
            "the kernels were not built for the traced emulator");
    reports.front().explanation =
        result.has_passed() ? explain_with_untraced_perturbations(options, element, test_case, golden, run)
                            : explain_element(element, *golden.validated_call, run, run);
    text += escape_control_characters(format_explanation(*reports.front().explanation), "\n");
  }
  fmt::print("{}", text);
  write_json_report(options, {{"backend", options.kernels.backend},
                              {"target", golden.target->name},
                              {"cases", convert_to_json(reports)}});
  return status;
}

}  // namespace lanecheck
