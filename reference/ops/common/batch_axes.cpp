#include "reference/ops/common/batch_axes.h"

#include "reference/error.h"
#include "reference/tensor/strided_layout.h"

namespace lanecheck {

ParameterSpec make_axes_spec() {
  return ParameterSpec::make_choice("axes", {"", "bhtd", "bthd", "tbhd"},
                                    "the order of batch, token, head and channel in tensors of rank 4");
}

void require_axes_rank(const std::string& name, const Tensor& tensor, std::string_view axes) {
  if (axes.empty()) {
    require(tensor.get_rank() != 4, "{} has shape {}; give the parameter axes, which is bhtd, bthd or tbhd",
            name, format_shape(tensor.get_shape()));
    return;
  }
  require(tensor.get_rank() == 4 && tensor.size() > 0,
          "{} has shape {}; with axes={} it must have rank 4, and not be empty", name,
          format_shape(tensor.get_shape()), axes);
}

Footprint make_token_footprint(const Shape& shape, std::string_view axes) {
  if (axes.empty()) return Footprint::make_full_footprint(shape);
  const Shape strides = make_dense_strides(shape);
  const auto list_offsets = [&](char outer_axis, char inner_axis) {
    std::vector<int64_t> offsets;
    for (int64_t outer = 0; outer < get_axis_size(shape, axes, outer_axis); ++outer) {
      for (int64_t inner = 0; inner < get_axis_size(shape, axes, inner_axis); ++inner)
        offsets.push_back(outer * strides[axes.find(outer_axis)] + inner * strides[axes.find(inner_axis)]);
    }
    return offsets;
  };
  return {list_offsets('b', 't'), list_offsets('h', 'd')};
}

Tensor gather_token_rows(const Tensor& tensor, std::string_view axes) {
  if (axes.empty()) return tensor;
  const Tensor rows = make_token_footprint(tensor.get_shape(), axes).gather_elements(tensor);
  return rows.view_with_shape(
      {rows.get_dim(0), get_axis_size(tensor.get_shape(), axes, 'h'), tensor.get_dim(-1)});
}

Output make_token_output(std::string name, DType dtype, const Shape& shape, std::string_view axes) {
  return {.name = std::move(name),
          .kind = Output::Kind::out_of_place,
          .dtype = dtype,
          .shape = shape,
          .written = make_token_footprint(shape, axes),
          .is_permuted = !axes.empty()};
}

}  // namespace lanecheck
