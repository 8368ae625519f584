#include "harness/run/shrink.h"

#include <algorithm>
#include <optional>
#include <set>

namespace lanecheck {
namespace {

constexpr size_t kMaxTrialCount = 300;

// Each accepted step lowers the cost, so the search terminates.
std::pair<int64_t, int64_t> get_case_cost(const Case& test_case) {
  return {test_case.estimate_bytes(), std::ranges::count(test_case.id, '=')};
}

// Returns nullopt, for the default, then smaller values in ascending order.
std::vector<std::optional<Value>> list_replacement_values(const ParameterSpec& setting,
                                                          const Value& current_value) {
  std::vector<std::optional<Value>> values{std::nullopt};
  if (const auto* number = std::get_if<int64_t>(&current_value)) {
    const auto minimum = static_cast<int64_t>(setting.minimum);
    for (const int64_t smaller :
         std::set{minimum, minimum + 1, *number / 8, *number / 2, *number - *number / 4, *number - 1}) {
      if (smaller >= minimum && smaller < *number) values.emplace_back(smaller);
    }
  }
  return values;
}

std::optional<Case> replace_setting(const Case& test_case, const std::string& key,
                                    const std::optional<Value>& value, const Target& target) {
  // Settings at their defaults are omitted, so that a default taken from another setting is recomputed.
  Params provided;
  for (const ParameterSpec& setting : test_case.generator->get_settings()) {
    const Value& current_value = test_case.config.at(setting.name);
    if (setting.name != key && current_value != setting.get_default(test_case.config))
      provided[setting.name] = current_value;
  }
  if (value) provided[key] = *value;
  try {
    return make_case(*test_case.generator, provided, target);
  } catch (const InvalidInputError&) {
    return std::nullopt;
  }
}

}  // namespace

Case shrink_case(Case failing_case, const Target& target,
                 const std::function<bool(const Case&)>& is_failing) {
  std::set<std::string> tried_ids;
  for (bool has_shrunk = true; std::exchange(has_shrunk, false);) {
    for (const ParameterSpec& setting : failing_case.generator->get_settings()) {
      for (const std::optional<Value>& value :
           list_replacement_values(setting, failing_case.config.at(setting.name))) {
        const std::optional<Case> trial = replace_setting(failing_case, setting.name, value, target);
        if (!trial || get_case_cost(*trial) >= get_case_cost(failing_case) ||
            tried_ids.size() == kMaxTrialCount || !tried_ids.insert(trial->id).second)
          continue;
        if (!is_failing(*trial)) continue;
        failing_case = *trial;
        has_shrunk = true;
        break;
      }
    }
  }
  return failing_case;
}

}  // namespace lanecheck
