#include "golden/cases/launch_plan.h"

#include "reference/tensor/strided_layout.h"

namespace lanecheck {
namespace {

Shape make_padded_strides(const Shape& shape, size_t padded_axis_count, int64_t padding) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size() - 1; axis-- > 0;) {
    strides[axis] = strides[axis + 1] * shape[axis + 1] + (axis < padded_axis_count ? padding : 0);
  }
  return strides;
}

}  // namespace

void LaunchPlan::assign_strides(const std::string& strides, const ValidatedCall& validated_call,
                                const std::vector<std::string>& names, size_t padded_axis_count) {
  if (strides == "dense") return;
  const auto shapes = validated_call.get_shapes();
  std::vector<std::string> present_names;
  for (const std::string& name : names) {
    if (shapes.contains(name) && !aliases.contains(name)) present_names.push_back(name);
  }

  if (strides == "packed") {
    int64_t row = 0;
    for (const std::string& name : present_names) {
      placements[name] = {present_names.front(), row, make_dense_strides(shapes.at(name))};
      row += placements[name].strides.front();
    }
    for (const std::string& name : present_names) placements[name].strides.front() = row;
    return;
  }

  for (const std::string& name : present_names) {
    // Consecutive tensors get different padding, to detect a kernel that uses one tensor's stride for
    // another.
    const int64_t padding_index = std::ssize(placements) % 3;
    const int64_t padding = strides == "odd" ? 1 + 2 * padding_index : 16 * (1 + padding_index);
    placements[name] = {name, padding, make_padded_strides(shapes.at(name), padded_axis_count, padding)};
  }
}

LaunchPlan make_default_launch_plan(const std::string& strides, const ValidatedCall& validated_call) {
  LaunchPlan plan;
  for (const auto& [name, shape] : validated_call.get_shapes()) {
    const TensorRole role = validated_call.get_operator().find_tensor(name)->role;
    if (shape.size() >= 2 &&
        (role == TensorRole::data || role == TensorRole::weight || role == TensorRole::table))
      plan.assign_strides(strides, validated_call, {name}, shape.size() - 1);
  }
  return plan;
}

}  // namespace lanecheck
