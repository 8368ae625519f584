#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "reference/ops/params.h"

namespace lanecheck::model_config {

// One key, as different models spell it.
using KeyAliases = std::initializer_list<const char*>;

// Typed access to an object of config.json. Transformers writes null for a disabled feature, so a null value
// counts as absent. A value of the wrong type throws InvalidInputError.
class ConfigObject {
 public:
  // `key_path` locates the object in messages.
  explicit ConfigObject(nlohmann::json object, std::string key_path = {});

  const nlohmann::json& get_json() const { return object_; }
  std::string format_key(const std::string& key) const;

  // The first alias that is present, or null.
  const char* find_key(KeyAliases aliases) const;
  // Whether the key has a value other than false, 0, or an empty list or object.
  bool is_enabled(const std::string& key) const;

  std::optional<double> get_number(KeyAliases aliases) const;
  std::optional<int64_t> get_count(KeyAliases aliases) const;
  std::optional<bool> get_flag(KeyAliases aliases) const;
  std::optional<std::string> get_string(KeyAliases aliases) const;
  // An empty object if the key is absent.
  ConfigObject get_object(KeyAliases aliases) const;

 private:
  nlohmann::json object_;
  std::string key_path_;
};

struct UnappliedKey {
  std::string key;
  std::string reason;
};

// The result of reading a configuration.
struct ModelSettings {
  Params settings;
  std::vector<UnappliedKey> unapplied_keys;
};

}  // namespace lanecheck::model_config
