#pragma once

#include "reference/ops/operator.h"

namespace lanecheck {

// The location of a tensor in device memory, in elements.
struct TensorPlacement {
  std::string buffer;
  int64_t offset;
  Shape strides;
};

// The memory layout and options with which a case is passed to a kernel.
struct LaunchPlan {
  std::map<std::string, TensorPlacement> placements;  // a tensor without one is dense, in a buffer of its own
  std::map<std::string, std::string> aliases;         // out-of-place outputs that overwrite an input
  Params launch_options;                              // passed to the plugin beside the operator's parameters

  // Assigns placements according to the setting `strides`. The tensors must have the same element size and
  // first dimension. `packed` interleaves them along the first axis; `padded` and `odd` pad the first
  // `padded_axis_count` axes. Names that the call lacks are ignored.
  void assign_strides(const std::string& strides, const ValidatedCall& validated_call,
                      const std::vector<std::string>& names, size_t padded_axis_count);
};

// Applies the setting `strides` to each data, weight and table tensor of rank 2 or more, in a buffer of its
// own.
LaunchPlan make_default_launch_plan(const std::string& strides, const ValidatedCall& validated_call);

}  // namespace lanecheck
