#include "golden/cases/model/config_object.h"

#include <cmath>

#include "reference/error.h"

namespace lanecheck::model_config {

using nlohmann::json;

ConfigObject::ConfigObject(json object, std::string key_path)
    : object_(std::move(object)), key_path_(std::move(key_path)) {}

std::string ConfigObject::format_key(const std::string& key) const {
  const std::string quoted = fmt::format("{:?}", key);  // escapes control characters
  return key_path_ + (key_path_.empty() ? "" : ".") + quoted.substr(1, quoted.size() - 2);
}

const char* ConfigObject::find_key(KeyAliases aliases) const {
  for (const char* key : aliases) {
    if (object_.contains(key) && !object_.at(key).is_null()) return key;
  }
  return nullptr;
}

bool ConfigObject::is_enabled(const std::string& key) const {
  if (!object_.contains(key)) return false;
  const json& value = object_.at(key);
  return !value.empty() && value != json(false) && value != json(0);
}

std::optional<double> ConfigObject::get_number(KeyAliases aliases) const {
  const char* key = find_key(aliases);
  if (key == nullptr) return std::nullopt;
  const json& value = object_.at(key);
  require(value != json::array(), "{} is NaN, Infinity or []; it must be a finite number", format_key(key));
  require(value.is_number() && value >= 0, "{} is {}; it must be a number, without quotes, and not negative",
          format_key(key), value.dump());
  return value.get<double>();
}

std::optional<int64_t> ConfigObject::get_count(KeyAliases aliases) const {
  const std::optional<double> value = get_number(aliases);
  if (!value) return std::nullopt;
  require(*value >= 1 && *value <= INT32_MAX && *value == std::floor(*value),
          "{} is {}; it must be a positive integer", format_key(find_key(aliases)), *value);
  return static_cast<int64_t>(*value);
}

std::optional<bool> ConfigObject::get_flag(KeyAliases aliases) const {
  const char* key = find_key(aliases);
  if (key == nullptr) return std::nullopt;
  const json& value = object_.at(key);
  require(value.is_boolean(), "{} is {}; it must be true or false", format_key(key), value.dump());
  return value.get<bool>();
}

std::optional<std::string> ConfigObject::get_string(KeyAliases aliases) const {
  const char* key = find_key(aliases);
  if (key == nullptr) return std::nullopt;
  const json& value = object_.at(key);
  require(value.is_string(), "{} is {}; it must be a string", format_key(key), value.dump());
  return value.get<std::string>();
}

ConfigObject ConfigObject::get_object(KeyAliases aliases) const {
  const char* key = find_key(aliases);
  if (key == nullptr) return ConfigObject(json::object());
  const json& value = object_.at(key);
  require(value.is_object(), "{} is {}; it must be an object", format_key(key), value.dump());
  return ConfigObject(value, format_key(key));
}

}  // namespace lanecheck::model_config
