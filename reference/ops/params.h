#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "reference/numerics/dtype.h"

namespace lanecheck {

using Value = std::variant<int64_t, double, std::string>;

std::string to_string(const Value& value);

// Values by name: the parameters of a call, or the settings of a case. This is the form for files, ids and
// generic code; an operator reads its own values through a ParameterTable. The getters require a set from
// apply_defaults().
struct Params : std::map<std::string, Value> {
  using std::map<std::string, Value>::map;

  int64_t get_integer(const std::string& key) const { return std::get<int64_t>(at(key)); }
  bool get_flag(const std::string& key) const { return get_integer(key) != 0; }
  double get_real(const std::string& key) const { return std::get<double>(at(key)); }
  const std::string& get_string(const std::string& key) const { return std::get<std::string>(at(key)); }
  DType get_dtype(const std::string& key) const { return find_dtype(get_string(key)).value(); }
};

// The allowed values of one key. The type is that of `default_value`.
struct ParameterSpec {
  std::string name;
  Value default_value;
  std::string help;
  std::vector<std::string> choices{};
  double minimum = 0;
  double maximum = 0;
  std::string default_from{};  // an earlier setting whose value is this one's default
  // A declaration describes a kernel's arithmetic instead of instructing it, so no case can detect that a
  // kernel ignores it. Each is also a setting of the operator's cases.
  bool is_declaration = false;

  static ParameterSpec make_integer(std::string name, int64_t default_value, int64_t minimum, int64_t maximum,
                                    std::string help);
  static ParameterSpec make_real(std::string name, double default_value, double minimum, double maximum,
                                 std::string help);
  static ParameterSpec make_flag(std::string name, bool default_value, std::string help);
  // The first choice is the default. Without choices, any text is taken and the default is empty.
  static ParameterSpec make_choice(std::string name, std::vector<std::string> choices, std::string help);

  ParameterSpec take_default_from(std::string other_name) &&;
  ParameterSpec mark_as_declaration() &&;
  const Value& get_default(const Params& params) const {
    return default_from.empty() ? default_value : params.at(default_from);
  }

  // Converts a value from a command line or a file to this type. Throws InvalidInputError if it is not
  // allowed.
  Value convert_value(const Value& provided) const;
};

using ParameterSpecs = std::vector<ParameterSpec>;

const ParameterSpec& find_parameter_spec(const ParameterSpecs& specs, const std::string& name);

// Checks each given value and adds the defaults. Rejects an unknown key.
Params apply_defaults(const ParameterSpecs& specs, const Params& provided);

// Converts other spellings of a type, such as "torch.bfloat16" and "FP16", to the name of the DType.
std::string normalize_type_name(std::string_view spelling);

}  // namespace lanecheck
