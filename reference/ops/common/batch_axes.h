#pragma once

#include "reference/ops/operator.h"

// Tensors of rank 4, whose axes are batch, token, head and channel in the order that the parameter `axes`
// spells, such as "bhtd". Their tokens are numbered by sequence, then by position.
namespace lanecheck {

ParameterSpec make_axes_spec();

// Throws InvalidInputError unless `tensor` has rank 4 exactly if `axes` is given.
void require_axes_rank(const std::string& name, const Tensor& tensor, std::string_view axes);

// `axis` is 'b', 't', 'h' or 'd'.
inline int64_t get_axis_size(const Shape& shape, std::string_view axes, char axis) {
  return shape.at(axes.find(axis));
}

// A row for each token. Without `axes`, the tokens are the first axis.
Footprint make_token_footprint(const Shape& shape, std::string_view axes);

// A copy of shape (tokens, heads, D); without `axes`, the tensor itself.
Tensor gather_token_rows(const Tensor& tensor, std::string_view axes);

// An out-of-place output with that footprint.
Output make_token_output(std::string name, DType dtype, const Shape& shape, std::string_view axes);

}  // namespace lanecheck
