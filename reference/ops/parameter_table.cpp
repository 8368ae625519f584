#include "reference/ops/parameter_table.h"

#include <algorithm>

namespace lanecheck {

void load_field(const Value& value, int64_t& field) { field = std::get<int64_t>(value); }

void load_field(const Value& value, bool& field) { field = std::get<int64_t>(value) != 0; }

void load_field(const Value& value, double& field) {
  const auto* integer = std::get_if<int64_t>(&value);
  field = integer != nullptr ? static_cast<double>(*integer) : std::get<double>(value);
}

void load_field(const Value& value, std::string& field) { field = std::get<std::string>(value); }

void load_field(const Value& value, DType& field) {
  // A setting may name a type that is not public.
  field = std::ranges::find(kDTypeTraits, std::get<std::string>(value), &DTypeTraits::name)->type;
}

void load_field(const Value& value, std::optional<DType>& field) {
  field = find_dtype(std::get<std::string>(value));
}

Value make_value(std::optional<DType> field) { return std::string(field ? get_name(*field) : ""); }

}  // namespace lanecheck
