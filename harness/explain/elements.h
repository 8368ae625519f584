#pragma once

#include "harness/worker/emulator_report.h"
#include "reference/tensor/tensor.h"

namespace lanecheck {

// Sorted row-major indices, by tensor.
using Elements = std::map<std::string, std::vector<int64_t>>;

// The emulator exchanges them as ranges.
Elements expand_element_ranges(const ElementRanges& ranges);
ElementRanges compress_into_ranges(const Elements& elements);

// As few boxes, such as "q[0,2-3,16-19]".
std::vector<std::string> format_boxes(const std::string& tensor, const Shape& shape,
                                      const std::vector<int64_t>& indices);

struct NamedElement {
  std::string tensor;
  Shape coordinates;
};

// From "q_out[0,0,16]". Throws InvalidInputError.
NamedElement parse_element(const std::string& text);

}  // namespace lanecheck
