#include <fmt/ranges.h>

#include "harness/cli/commands/json_output.h"
#include "reference/error.h"

namespace lanecheck {
namespace {

using nlohmann::json;

json list_cases(const ListOptions& options) {
  const Target& target = select_target(options.target);
  CaseSelection selection = options.cases;
  if (selection.arguments == std::vector<std::string>{"cases"}) selection.arguments.clear();
  json cases = json::array();
  for (const Case& test_case : select_cases(options.installation, selection, target)) {
    fmt::print("{}\n", test_case.id);
    cases.push_back(convert_to_json(test_case));
  }
  return {{"target", target.name}, {"cases", cases}};
}

json list_targets() {
  constexpr std::string_view kTargetRow = "{:<9}{:<6}{:<10}{:<12}{:<11}{:<13}{:<19}{}\n";
  fmt::print(kTargetRow, "target", "wave", "fp8", "shared KiB", "those are", "conversions",
             "special functions", "matrix unit");
  json targets = json::array();
  for (const Target& target : get_all_targets()) {
    const std::string_view matrix_unit = target.has_mma() ? get_name(target.matrix_unit) : "not modelled";
    fmt::print(kTargetRow, target.name, target.wave_size, get_name(target.e4m3),
               target.shared_memory_bytes >> 10, get_name(target.geometry), get_name(target.conversions),
               get_name(target.special_functions), matrix_unit);
    targets.push_back({{"name", target.name},
                       {"wave_size", target.wave_size},
                       {"fp8", get_name(target.e4m3)},
                       {"shared_memory_bytes", target.shared_memory_bytes},
                       {"evidence",
                        {{"geometry", get_name(target.geometry)},
                         {"conversions", get_name(target.conversions)},
                         {"special_functions", get_name(target.special_functions)},
                         {"matrix_unit", matrix_unit}}}});
  }
  return {{"targets", targets}};
}

std::vector<const CaseGenerator*> select_generators(const std::string& op) {
  return op.empty() ? get_all_generators() : std::vector{&find_generator(op)};
}

json list_recipes(const std::string& op) {
  json recipes = json::array();
  for (const CaseGenerator* generator : select_generators(op)) {
    for (const Recipe& recipe : generator->get_operator().recipes) {
      fmt::print("{:<17}{:<12}{}\n", generator->get_operator().name, recipe.name, recipe.summary);
      recipes.push_back(
          {{"op", generator->get_operator().name}, {"name", recipe.name}, {"summary", recipe.summary}});
    }
  }
  return {{"recipes", recipes}};
}

json list_keys(const std::string& op) {
  json keys = json::array();
  for (const CaseGenerator* generator : select_generators(op)) {
    fmt::print("{}\n", generator->get_operator().name);
    for (const ParameterSpec& setting : generator->get_settings()) {
      const std::string default_text =
          setting.default_from.empty() ? to_string(setting.default_value) : "as " + setting.default_from;
      const std::string choices =
          setting.choices.empty() ? "" : fmt::format(" [{}]", fmt::join(setting.choices, " "));
      fmt::print("  {:<21}{:<13}{}{}\n", setting.name, default_text, setting.help, choices);
      keys.push_back({{"op", generator->get_operator().name},
                      {"name", setting.name},
                      {"default", default_text},
                      {"choices", setting.choices},
                      {"help", setting.help}});
    }
  }
  return {{"keys", keys}};
}

json list_topic(const ListOptions& options) {
  const std::vector<std::string>& arguments = options.cases.arguments;
  const std::string topic = arguments.empty() ? "" : arguments.front();
  if (topic == "targets") {
    require(arguments.size() == 1, "list targets takes no operator or settings");
    return list_targets();
  }
  if (topic != "recipes" && topic != "keys") return list_cases(options);
  require(arguments.size() <= (options.cases.op.empty() ? 2 : 1),
          "list {} takes one operator and no settings", topic);
  const std::string& op = arguments.size() == 2 ? arguments.back() : options.cases.op;
  return topic == "recipes" ? list_recipes(op) : list_keys(op);
}

}  // namespace

ExitStatus run_list_command(const ListOptions& options) {
  write_json_report(options, list_topic(options));
  return kPassed;
}

}  // namespace lanecheck
