#pragma once

// Binds named values to the fields of a struct, so that the compiler checks each use of a parameter.
#include <optional>
#include <ranges>

#include "reference/ops/params.h"

namespace lanecheck {

template <class Fields>
struct ParameterBinding {
  // An integer, a flag, a real, a choice, a choice of types, or one that also has the empty choice.
  using Member = std::variant<int64_t Fields::*, bool Fields::*, double Fields::*, std::string Fields::*,
                              DType Fields::*, std::optional<DType> Fields::*>;

  ParameterBinding(Member bound_member, ParameterSpec bound_spec)
      : member(bound_member), spec(std::move(bound_spec)) {}

  // Lets a table include the table of a base class.
  template <class Base>
  ParameterBinding(const ParameterBinding<Base>& binding)
      : member(std::visit([](auto base_member) { return Member(base_member); }, binding.member)),
        spec(binding.spec) {}

  Member member;
  ParameterSpec spec;
};

template <class Fields>
using ParameterTable = std::vector<ParameterBinding<Fields>>;

void load_field(const Value& value, int64_t& field);
void load_field(const Value& value, bool& field);
void load_field(const Value& value, double& field);
void load_field(const Value& value, std::string& field);
void load_field(const Value& value, DType& field);
void load_field(const Value& value, std::optional<DType>& field);

inline Value make_value(const Value& field) { return field; }
Value make_value(std::optional<DType> field);

template <class Fields>
ParameterSpecs get_specs(const ParameterTable<Fields>& table) {
  return {std::from_range, table | std::views::transform(&ParameterBinding<Fields>::spec)};
}

// `params` has a valid value for each key of the table, as apply_defaults() ensures.
template <class Fields>
Fields load_fields(const ParameterTable<Fields>& table, const Params& params) {
  Fields fields{};
  for (const ParameterBinding<Fields>& binding : table)
    std::visit([&](auto member) { load_field(params.at(binding.spec.name), fields.*member); },
               binding.member);
  return fields;
}

// Returns `params` with each key of the table set from its field.
template <class Fields>
Params store_fields(const ParameterTable<Fields>& table, const Fields& fields, Params params) {
  for (const ParameterBinding<Fields>& binding : table)
    params[binding.spec.name] =
        std::visit([&](auto member) { return make_value(fields.*member); }, binding.member);
  return params;
}

}  // namespace lanecheck
