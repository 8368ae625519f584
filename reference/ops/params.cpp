#include "reference/ops/params.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>
#include <charconv>
#include <cmath>
#include <ranges>

#include "reference/error.h"

namespace lanecheck {
namespace {

// NaN for text that is no number.
double convert_to_number(const Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return static_cast<double>(*integer);
  if (const auto* real = std::get_if<double>(&value)) return *real;
  const std::string text = boost::to_lower_copy(std::get<std::string>(value));
  if (text == "true" || text == "false") return text == "true" ? 1 : 0;
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc{} && end == text.data() + text.size() ? number : NAN;
}

}  // namespace

std::string to_string(const Value& value) {
  return std::visit([](const auto& alternative) { return fmt::to_string(alternative); }, value);
}

ParameterSpec ParameterSpec::make_integer(std::string name, int64_t default_value, int64_t minimum,
                                          int64_t maximum, std::string help) {
  return {std::move(name),
          default_value,
          std::move(help),
          {},
          static_cast<double>(minimum),
          static_cast<double>(maximum)};
}

ParameterSpec ParameterSpec::make_real(std::string name, double default_value, double minimum, double maximum,
                                       std::string help) {
  return {std::move(name), default_value, std::move(help), {}, minimum, maximum};
}

ParameterSpec ParameterSpec::make_flag(std::string name, bool default_value, std::string help) {
  return make_integer(std::move(name), default_value ? 1 : 0, 0, 1, std::move(help));
}

ParameterSpec ParameterSpec::make_choice(std::string name, std::vector<std::string> choices,
                                         std::string help) {
  std::string default_value = choices.empty() ? "" : choices.front();
  return {std::move(name), std::move(default_value), std::move(help), std::move(choices)};
}

ParameterSpec ParameterSpec::take_default_from(std::string other_name) && {
  default_from = std::move(other_name);
  return std::move(*this);
}

ParameterSpec ParameterSpec::mark_as_declaration() && {
  is_declaration = true;
  return std::move(*this);
}

Value ParameterSpec::convert_value(const Value& provided) const {
  const std::string text = to_string(provided);
  if (std::holds_alternative<std::string>(default_value)) {
    std::string choice = boost::to_lower_copy(text);
    if (!std::ranges::contains(choices, choice)) choice = normalize_type_name(text);
    // The empty string represents an omitted parameter.
    auto listed_choices =
        choices | std::views::filter([](const std::string& spelling) { return !spelling.empty(); });
    require(choices.empty() || std::ranges::contains(choices, choice), "{} is {:?}; it must be one of {}",
            name, text, fmt::join(listed_choices, ", "));
    return choice;
  }
  const double number = convert_to_number(provided);
  const bool is_integer = std::holds_alternative<int64_t>(default_value);
  require(number >= minimum && number <= maximum && (!is_integer || number == std::floor(number)),
          "{} is {:?}; it must be {} from {} to {}", name, text, is_integer ? "an integer" : "a number",
          minimum, maximum);
  return is_integer ? Value(static_cast<int64_t>(number)) : Value(number);
}

const ParameterSpec& find_parameter_spec(const ParameterSpecs& specs, const std::string& name) {
  const auto spec = std::ranges::find(specs, name, &ParameterSpec::name);
  require(spec != specs.end(), "unknown key {:?}; the keys are {}", name,
          fmt::join(specs | std::views::transform(&ParameterSpec::name), ", "));
  return *spec;
}

Params apply_defaults(const ParameterSpecs& specs, const Params& provided) {
  Params params;
  for (const auto& [name, value] : provided)
    params[name] = find_parameter_spec(specs, name).convert_value(value);
  for (const ParameterSpec& spec : specs) params.try_emplace(spec.name, spec.get_default(params));
  return params;
}

std::string normalize_type_name(std::string_view spelling) {
  static const std::map<std::string, std::string> kAliases{{"bfloat16", "bf16"}, {"float16", "f16"},
                                                           {"fp16", "f16"},      {"half", "f16"},
                                                           {"float32", "f32"},   {"fp32", "f32"}};
  std::string text = boost::to_lower_copy(std::string(spelling));
  for (const std::string_view prefix : {"torch.", "float8_"}) {
    if (text.starts_with(prefix)) text.erase(0, prefix.size());
  }
  const auto alias = kAliases.find(text);
  return alias == kAliases.end() ? text : alias->second;
}

}  // namespace lanecheck
