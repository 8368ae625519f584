#pragma once

#include "harness/diagnosis/diagnoser.h"
#include "harness/diagnosis/launch_context.h"
#include "harness/verdict/verdict.h"

namespace lanecheck::diagnosis {

// A slice that has wrong elements, or whose tensor has an unexpected write.
struct FailingSlice : OutputSlice {
  Tensor actual;                     // all written elements of the output
  const std::vector<Bound>* bounds;  // of the same
  std::vector<bool> is_wrong;        // by the same index
  // Empty if the only fault is a write elsewhere in the tensor.
  std::vector<int64_t> wrong_indices{};
  // The segments that have wrong elements, by index / channel_count, in ascending order.
  std::vector<int64_t> wrong_segments{};

  const Bound& get_bound(int64_t index) const { return (*bounds)[index]; }
  // The formula's value, saturated as the output is.
  double get_reference_value(int64_t index) const;
};

// The data on one mismatch that hypotheses are tested against.
class MismatchContext {
 public:
  MismatchContext(const PassCriteria& pass_criteria, const KernelOutputs& kernel_outputs,
                  const LaunchContext* launch_context, const OperatorDiagnoser& operator_diagnoser);

  const PassCriteria& criteria;
  const ValidatedCall& validated_call;
  const KernelOutputs& outputs;
  const LaunchContext* launch;
  const OperatorDiagnoser& diagnoser;

  // The call as it was made, for a hypothesis to modify.
  Call copy_call() const { return {validated_call.get_params(), validated_call.get_inputs()}; }
  const std::vector<OutputSlice>& get_slices() const { return slices_; }
  const std::vector<FailingSlice>& get_failing_slices() const { return failing_slices_; }
  const std::vector<Bound>& get_bounds(const std::string& output) const { return bounds_.at(output); }
  int64_t count_wrong_elements() const;

  // Whether the values violate the bound. If not, they only differ from a recipe, and "wrong" means that.
  bool violates_bound() const { return violates_bound_; }
  // Whether the verdict counted the element as wrong.
  bool is_mismatch(const FailingSlice& slice, int64_t index) const;

  // An output's full tensor. An out-of-place output's initial contents are known only if `launch` is set.
  const Tensor& get_tensor_before(const std::string& output) const;
  const Tensor& get_tensor_after(const std::string& output) const;

  std::optional<bool> passes_with(const std::string& key, const Value& value) const;

 private:
  bool differs_from_recipe(const std::string& output, int64_t index) const;

  std::vector<OutputSlice> slices_;
  std::vector<FailingSlice> failing_slices_;
  Bounds bounds_;
  Tensors expected_;  // under a declared recipe
  bool violates_bound_ = false;
  mutable Tensors before_;
  mutable Tensors after_;
};

// The index of the input element that an element of a slice is computed from.
inline int64_t get_input_index(const OutputSlice& slice, const Tensor& input, int64_t index) {
  return slice.row_coordinates[slice.get_row(index)] * (input.size() / input.get_dim(0)) +
         slice.input_column + index % slice.width - slice.column;
}

inline bool has_role(const MismatchContext& context, const std::string& tensor, TensorRole role) {
  const TensorDeclaration* declaration = context.criteria.op.find_tensor(tensor);
  return declaration != nullptr && declaration->role == role;
}

// 0, 1, ..., count - 1.
std::vector<int64_t> make_indices(int64_t count);

}  // namespace lanecheck::diagnosis
