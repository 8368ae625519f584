#pragma once

#include "harness/verdict/result.h"

// Bit-for-bit comparisons. Each returns a Difference whose count is 0 if there is none.
namespace lanecheck {

// "1.5 (0x3fc0)"
std::string format_element(const Tensor& tensor, int64_t index);

Difference compare_written(const Output& output, const Tensor& actual, const Tensor& expected);

// Raw bits of a whole tensor, outside the written and unspecified elements of `output` if it is not null.
Difference compare_unwritten_elements(const std::string& name, const Tensor& after, const Tensor& before,
                                      const Output* output);

}  // namespace lanecheck
