// Converts structs to and from JSON. Only the few files that serialise include this header.
//
// A struct opts in with an overload of map_fields(mapper, value), which serves both directions, and an enum
// with an overload of get_enum_names(value).
#pragma once

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>
#include <variant>

#include "reference/error.h"
#include "reference/ops/params.h"

namespace lanecheck {

template <class T>
nlohmann::json write_json(const T& value);

// Throws InvalidInputError, which names `key`, if `source` does not have the type of `value`.
template <class T>
void read_json(const nlohmann::json& source, std::string_view key, T& value);

template <class T>
concept OptionalType = std::same_as<T, std::optional<typename T::value_type>>;

class FieldWriter {
 public:
  template <class T>
  void map_field(const char* key, const T& value) {
    object[key] = write_json(value);
  }

  template <class T>
  void map_required_field(const char* key, const T& value) {
    map_field(key, value);
  }

  // Omits the key if `value` is nullopt, or an empty string or container.
  template <class T>
  void map_optional_field(const char* key, const T& value) {
    if constexpr (OptionalType<T>) {
      if (value) map_field(key, *value);
    } else {
      if (!value.empty()) map_field(key, value);
    }
  }

  nlohmann::json object = nlohmann::json::object();
};

// Ignores unknown keys. A field whose key is absent keeps its value, unless it is required.
class FieldReader {
 public:
  explicit FieldReader(const nlohmann::json& object) : object_(object) {}

  template <class T>
  void map_field(const char* key, T& value) {
    if (const auto member = object_.find(key); member != object_.end()) read_json(*member, key, value);
  }

  template <class T>
  void map_required_field(const char* key, T& value) {
    require(object_.contains(key), "the key {} is missing", key);
    map_field(key, value);
  }

  template <class T>
  void map_optional_field(const char* key, T& value) {
    if constexpr (OptionalType<T>) {
      if (object_.contains(key)) map_field(key, value.emplace());
    } else {
      map_field(key, value);
    }
  }

 private:
  const nlohmann::json& object_;
};

template <class T>
nlohmann::json write_json(const T& value) {
  if constexpr (std::is_arithmetic_v<T> || std::same_as<T, std::string>) {
    return value;
  } else if constexpr (std::is_enum_v<T>) {
    return get_enum_names(value).at(std::to_underlying(value));
  } else if constexpr (std::same_as<T, Value>) {
    return std::visit([](const auto& alternative) { return nlohmann::json(alternative); }, value);
  } else if constexpr (requires { typename T::mapped_type; }) {
    nlohmann::json object = nlohmann::json::object();
    for (const auto& [key, member] : value) object[key] = write_json(member);
    return object;
  } else if constexpr (std::ranges::range<T>) {
    nlohmann::json array = nlohmann::json::array();
    for (const auto& element : value) array.push_back(write_json(element));
    return array;
  } else {
    FieldWriter writer;
    map_fields(writer, const_cast<T&>(value));
    return std::move(writer.object);
  }
}

inline void require_json_type(bool has_type, std::string_view key, std::string_view type_name) {
  require(has_type, "{} must be {}", key, type_name);
}

template <class T>
void read_json(const nlohmann::json& source, std::string_view key, T& value) {
  if constexpr (std::same_as<T, bool>) {
    require_json_type(source.is_boolean(), key, "true or false");
    value = source.get<bool>();
  } else if constexpr (std::is_integral_v<T>) {
    require_json_type(source.is_number_unsigned()
                          ? std::in_range<T>(source.get<uint64_t>())
                          : source.is_number_integer() && std::in_range<T>(source.get<int64_t>()),
                      key, "an integer within its range");
    value = source.get<T>();
  } else if constexpr (std::same_as<T, double>) {
    // A number that is not finite is written as null.
    require_json_type(source.is_number() || source.is_null(), key, "a number");
    value = source.is_null() ? std::numeric_limits<double>::infinity() : source.get<double>();
  } else if constexpr (std::same_as<T, std::string>) {
    require_json_type(source.is_string(), key, "a string");
    value = source.get_ref<const std::string&>();
  } else if constexpr (std::is_enum_v<T>) {
    std::string name;
    read_json(source, key, name);
    const auto& names = get_enum_names(value);
    const auto index = std::ranges::find(names, name) - names.begin();
    require(index < std::ssize(names), "unknown {} {:?}", key, name);
    value = static_cast<T>(index);
  } else if constexpr (std::same_as<T, Value>) {
    if (source.is_string()) {
      value = source.get<std::string>();
    } else if (source.is_number_integer()) {
      read_json(source, key, value.template emplace<int64_t>());
    } else {
      read_json(source, key, value.template emplace<double>());
    }
  } else if constexpr (requires { typename T::mapped_type; }) {
    require_json_type(source.is_object(), key, "an object");
    for (const auto& [name, member] : source.get_ref<const nlohmann::json::object_t&>())
      read_json(member, name, value[name]);
  } else if constexpr (std::ranges::range<T>) {
    require_json_type(source.is_array(), key, "an array");
    for (const nlohmann::json& source_element : source.get_ref<const nlohmann::json::array_t&>()) {
      typename T::value_type element{};
      read_json(source_element, key, element);
      value.insert(value.end(), std::move(element));
    }
  } else {
    require_json_type(source.is_object(), key, "an object");
    FieldReader reader(source);
    map_fields(reader, value);
  }
}

// Bytes that are not UTF-8, which a plugin's message may contain, become U+FFFD.
inline std::string serialize_json(const nlohmann::json& value, int indent = -1) {
  return value.dump(indent, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace lanecheck
