#include "golden/cases/matrix.h"

#include <toml++/toml.h>

#include <algorithm>
#include <optional>
#include <set>

#include "golden/cases/pairwise.h"
#include "golden/files/text_limits.h"

namespace lanecheck {
namespace {

constexpr double kMaxCaseCount = 1'000'000;

Value convert_toml_value(const toml::node& node, std::string_view key) {
  if (node.is_string()) return *node.value<std::string>();
  if (node.is_floating_point()) return *node.value<double>();
  require(node.is_integer() || node.is_boolean(), "{:?} must be a number, a string, or a list of those", key);
  return *node.value<int64_t>();
}

// One [[cases]] table.
class CaseGroup {
 public:
  CaseGroup(const toml::table& table, const Target& target, const Params& model)
      : generator_(find_generator(table["op"].value_or(std::string_view()))), target_(target), model_(model) {
    for (const auto& [key, node] : table) {
      if (key == "pairs") {
        pair_coverage_ = node.value_or(0);
        require(pair_coverage_ >= 1,
                "pairs must be a positive integer, without quotes: the coverage of each pair of values");
      } else if (key != "op" && key != "added") {
        add_choices(key.str(), node, 0);
      }
    }
    if (const toml::node* new_rows = table.get("added")) read_additions(*new_rows);
  }

  const CaseGenerator& get_generator() const { return generator_; }

  // A double, since a product of lists can pass 2^63.
  double estimate_max_case_count() const {
    double combination_count = 1;
    double choice_count = 0;
    double pair_count = 0;
    for (const Axis& axis : axes_) {
      const auto size = static_cast<double>(axis.choices.size());
      combination_count *= size;
      pair_count += choice_count * size;
      choice_count += size;
    }
    return is_pairwise() ? pair_count : combination_count;
  }

  std::vector<Case> expand_cases(std::vector<std::string>* omissions) {
    try {
      return is_pairwise() ? expand_pairwise() : expand_product();
    } catch (const InvalidInputError& error) {
      if (model_.empty()) throw;
      report_omission(fmt::format("a group of {} cases is left out for this model: {}",
                                  generator_.get_operator().name, error.what()),
                      omissions);
      return {};
    }
  }

 private:
  bool is_pairwise() const { return pair_coverage_ > 0 && axes_.size() > 1; }

  void read_additions(const toml::node& new_rows) {
    require(new_rows.is_array_of_tables(), "added must be written as [[cases.added]]");
    int stage = 0;
    for (const toml::node& addition : *new_rows.as_array()) {
      ++stage;
      for (const auto& [key, node] : *addition.as_table()) add_choices(key.str(), node, stage);
    }
  }

  void add_choices(std::string_view name, const toml::node& node, int stage) {
    auto axis = std::ranges::find(axes_, name, &Axis::name);
    if (axis == axes_.end()) axis = axes_.insert(axis, {std::string(name), {}});
    if (const toml::array* values = node.as_array()) {
      require(!values->empty(), "{} is an empty list", name);
      for (const toml::node& value : *values) axis->choices.push_back(make_choice(name, value, stage));
    } else {
      axis->choices.push_back(make_choice(name, node, stage));
    }
  }

  Choice make_choice(std::string_view axis, const toml::node& node, int stage) {
    Choice choice{std::string(axis), {}, stage};
    const auto add_setting = [&](const std::string& key, const toml::node& value_node) {
      const ParameterSpec& spec = find_parameter_spec(generator_.get_settings(), key);
      const std::string& owning_axis = axis_of_key_.try_emplace(key, axis).first->second;
      require(owning_axis == axis, "{} is set by both {} and {}", key, owning_axis, axis);
      const Value value = convert_toml_value(value_node, key);
      if (value == Value("default")) return;
      choice.settings[key] = spec.convert_value(value);
      choice.label += fmt::format(",{}={}", key, to_string(choice.settings[key]));
    };
    if (const toml::table* nested_table = node.as_table()) {
      for (const auto& [key, value] : *nested_table) add_setting(std::string(key.str()), value);
    } else {
      add_setting(std::string(axis), node);
    }
    return choice;
  }

  // Every combination is requested explicitly, so an invalid one is an error.
  std::vector<Case> expand_product() const {
    Shape sizes;
    for (const Axis& axis : axes_) sizes.push_back(std::ssize(axis.choices));
    const int64_t count = count_elements(sizes);
    std::vector<Case> cases;
    for (int64_t index = 0; index < count; ++index) {
      const Shape selections = unravel_index(index, sizes);
      Params settings;
      for (size_t i = 0; i < axes_.size(); ++i)
        settings.merge(Params(axes_[i].choices[selections[i]].settings));
      try {
        cases.push_back(make_case(generator_, settings, target_, model_));
      } catch (const UnsupportedTargetError&) {
        continue;
      }
    }
    return cases;
  }

  // Invalid combinations are skipped. A choice that is in no valid combination is an error, because it would
  // be untested.
  std::vector<Case> expand_pairwise() const {
    std::set<const Choice*> valid_choices;
    std::map<const Choice*, std::string> errors;
    std::set<const Choice*> unsupported_choices;
    const auto make_row_case = [&](const std::vector<const Choice*>& row) -> std::optional<Case> {
      // Such a row can give neither a case nor a newly valid choice, and each pair would try hundreds.
      if (std::ranges::any_of(row,
                              [&](const Choice* choice) { return unsupported_choices.contains(choice); }) &&
          std::ranges::all_of(row, [&](const Choice* choice) { return valid_choices.contains(choice); }))
        return std::nullopt;
      Params settings;
      for (const Choice* choice : row) settings.merge(Params(choice->settings));
      std::optional<Case> test_case;
      try {
        test_case = make_case(generator_, settings, target_, model_);
      } catch (const UnsupportedSettingError& error) {
        for (const Choice* choice : row) {
          if (choice->settings.contains(error.key)) unsupported_choices.insert(choice);
        }
      } catch (const UnsupportedTargetError&) {
        test_case.reset();
      } catch (const InvalidInputError& error) {
        for (const Choice* choice : row) errors[choice] = error.what();
        return std::nullopt;
      }
      valid_choices.insert(row.begin(), row.end());
      return test_case;
    };
    std::vector<Case> cases = expand_pairs(axes_, pair_coverage_, make_row_case);
    for (const auto& [choice, message] : errors) {
      require(valid_choices.contains(choice), "no valid case has {}: {}",
              choice->label.substr(choice->label.find(',') + 1), message);
    }
    return cases;
  }

  const CaseGenerator& generator_;
  const Target& target_;
  const Params& model_;
  int pair_coverage_ = 0;
  std::vector<Axis> axes_;
  std::map<std::string, std::string> axis_of_key_;
};

toml::table parse_matrix_file(const std::filesystem::path& file) {
  require(std::filesystem::is_regular_file(file),
          "{}: no such file; a matrix is smoke, full, conventions, forms, bench or a TOML file",
          file.string());
  try {
    require_file_size_at_most(file, kMaxSettingsMiB);
    return toml::parse_file(file.string());
  } catch (const InvalidInputError& error) {
    throw_invalid_input("{}: {}", file.string(), error.what());
  } catch (const toml::parse_error& error) {
    throw_invalid_input("{}:{}: not valid TOML: {:?}", file.string(), error.source().begin.line,
                        error.description());
  }
}

// Applies the same settings to the cases of a matrix, and counts the cases that they make invalid.
class Overrides {
 public:
  Overrides(const Params& overrides, const Target& target) : overrides_(overrides), target_(target) {}

  std::optional<Case> apply_to_case(Case test_case) {
    if (overrides_.empty()) return test_case;
    Params provided = overrides_;
    provided.merge(test_case.provided);
    try {
      return make_case(*test_case.generator, provided, target_);
    } catch (const InvalidInputError& error) {
      ++invalid_counts_[error.what()];
      return std::nullopt;
    }
  }

  void report_invalid_cases(std::vector<std::string>* omissions) const {
    for (const auto& [reason, count] : invalid_counts_)
      report_omission(fmt::format("cases left out for the provided settings ({}): {}", count, reason),
                      omissions);
  }

 private:
  const Params& overrides_;
  const Target& target_;
  std::map<std::string, int64_t> invalid_counts_;
};

}  // namespace

void report_omission(const std::string& line, std::vector<std::string>* omissions) {
  fmt::print(stderr, "lanecheck: {}\n", line);
  if (omissions != nullptr) omissions->push_back(line);
}

std::vector<Case> expand_matrix(const std::filesystem::path& file, const Target& target,
                                const std::string& op, const Params& model,
                                std::vector<std::string>* omissions, const Params& overrides) {
  for (const auto& [key, value] : overrides)
    find_parameter_spec(find_generator(op).get_settings(), key).convert_value(value);
  const toml::table matrix = parse_matrix_file(file);
  require(matrix.size() == 1 && matrix["cases"].is_array_of_tables(),
          "{}: a matrix holds [[cases]] tables and nothing else", file.string());

  const auto for_each_group = [&](const auto& visit) {
    for (const toml::node& table : *matrix["cases"].as_array()) {
      try {
        CaseGroup group(*table.as_table(), target, model);
        if (op.empty() || group.get_generator().get_operator().name == op) visit(group);
      } catch (const InvalidInputError& error) {
        throw_invalid_input("{}:{}: {}", file.string(), table.source().begin.line, error.what());
      }
    }
  };

  double maximum = 0;
  for_each_group([&](const CaseGroup& group) {
    maximum += group.estimate_max_case_count();
    require(maximum <= kMaxCaseCount,
            "up to {} cases are over the limit of {}; try pairs = 1, or shorter lists", maximum,
            kMaxCaseCount);
  });

  std::vector<Case> cases;
  std::set<std::string> ids;
  Overrides applied_overrides(overrides, target);
  for_each_group([&](CaseGroup& group) {
    for (Case& original : group.expand_cases(omissions)) {
      std::optional<Case> test_case = applied_overrides.apply_to_case(std::move(original));
      if (test_case && ids.insert(test_case->id).second) cases.push_back(std::move(*test_case));
    }
  });
  applied_overrides.report_invalid_cases(omissions);
  return cases;
}

}  // namespace lanecheck
