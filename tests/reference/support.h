#pragma once

#include <doctest/doctest.h>

#include <cstring>

#include "golden/cases/case.h"
#include "harness/verdict/verdict.h"

namespace lanecheck {

inline const Target& get_h100() { return find_target("sm90"); }

inline Call make_test_call(const std::string& text) { return parse_case(text, get_h100()).make_call(); }

inline std::vector<double> get_values(const Tensor& tensor) {
  std::vector<double> values(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) values[i] = tensor.get_value(i);
  return values;
}

inline bool has_same_bits(const Tensor& a, const Tensor& b) {
  return a.get_byte_count() == b.get_byte_count() &&
         std::memcmp(a.get_address(0), b.get_address(0), a.get_byte_count()) == 0;
}

inline Tensors run_default_model(const Operator& op, const Call& call) {
  return op.validate_call(call, get_h100())->run_model(op.recipes.front());
}

// With no recipe declared.
inline Result compute_output_verdict(const Operator& op, const Call& call, const Tensors& written) {
  Result result{};
  compute_verdict({op, *op.validate_call(call, get_h100()), get_h100(), nullptr, nullptr}, {written, {}},
                  result);
  return result;
}

// The message, or nothing if the call is accepted.
inline std::string get_validation_error(const Operator& op, const Call& call) {
  try {
    op.validate_call(call, get_h100());
  } catch (const InvalidInputError& error) {
    return error.what();
  }
  return {};
}

}  // namespace lanecheck
