#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "harness/diagnosis/hypotheses/hypotheses.h"
#include "reference/tensor/strided_layout.h"

namespace lanecheck::diagnosis {
namespace {

using Names = std::vector<std::string>;
using Phase = LaunchContext::Phase;

// Each tensor alone, then those of similar shape, which often share code, then all.
std::vector<Names> group_tensors(const std::map<std::string, Shape>& shapes, const Tensors& inputs) {
  std::vector<Names> groups;
  const auto add_group = [&](const Names& names) {
    if (!names.empty() && !std::ranges::contains(groups, names)) groups.push_back(names);
  };
  for (const auto& [name, shape] : shapes) add_group({name});
  for (const bool separates_outputs : {true, false}) {
    std::map<Shape, Names> similar;
    for (const auto& [name, shape] : shapes) {
      const bool is_separate = separates_outputs && !inputs.contains(name);
      similar[{std::ssize(shape), shape.empty() ? 0 : shape.front(), is_separate ? 1 : 0}].push_back(name);
    }
    for (const auto& [key, names] : similar) add_group(names);
  }
  add_group(shapes | std::views::keys | std::ranges::to<Names>());
  return groups;
}

constexpr int kEveryAxis = -1;

Shape get_assumed_strides(const Shape& shape, Shape strides, int axis) {
  if (axis == kEveryAxis) return make_dense_strides(shape);
  if (axis < std::ssize(shape)) strides[axis] = make_dense_strides(shape)[axis];
  return strides;
}

// Tests kernels that compute one stride, or all strides, of some tensors from their shapes.
class StrideTester {
 public:
  StrideTester(HypothesisTester& tester, const std::map<std::string, Shape>& shapes)
      : tester_(tester), context_(tester.context), launch_(*context_.launch), shapes_(shapes) {}

  // Returns whether the hypothesis for the tensors of `group` and `axis` matches.
  bool test_group(const Names& group, int axis) {
    const LaunchContext::StridesByTensor assumed = list_changed_strides(group, axis);
    if (!tested_strides_.insert(assumed).second) return false;

    Hypothesis hypothesis{.kind = "stride-assumed-dense",
                          .text = "strides are computed from the shape, not taken from the tensor",
                          .calls = {context_.copy_call()}};
    LaunchContext::StridesByTensor inputs;
    for (const auto& [name, strides] : assumed) {
      if (context_.validated_call.get_inputs().contains(name)) inputs[name] = strides;
      if (is_failing(name)) {
        hypothesis.explains_unexpected_writes = true;
        if (const Tensors& outputs = read_outputs(axis); outputs.contains(name))
          hypothesis.actual_outputs[name] = outputs.at(name);
      }
      hypothesis.text += fmt::format("\n{} has strides {}, and is used with {}", name,
                                     format_shape(launch_.strides.at(name)), format_shape(strides));
    }
    if (inputs.empty() && !hypothesis.explains_unexpected_writes) return false;
    for (const auto& [name, tensor] : launch_.read_tensors(Phase::before, inputs))
      hypothesis.calls[0].inputs[name] = tensor;
    return tester_.test_hypothesis(hypothesis);
  }

 private:
  bool is_failing(const std::string& name) const {
    return std::ranges::contains(context_.get_failing_slices(), name, &FailingSlice::output);
  }

  LaunchContext::StridesByTensor list_changed_strides(const Names& names, int axis) const {
    LaunchContext::StridesByTensor assumed;
    for (const std::string& name : names) {
      const Shape strides = get_assumed_strides(shapes_.at(name), launch_.strides.at(name), axis);
      if (strides != launch_.strides.at(name)) assumed[name] = strides;
    }
    return assumed;
  }

  // The written elements of the failing outputs, read through the assumed strides. Each read launches the
  // kernel again, so all groups share one for each axis.
  const Tensors& read_outputs(int axis) {
    if (!outputs_by_axis_.contains(axis)) {
      Names names = shapes_ | std::views::keys | std::ranges::to<Names>();
      std::erase_if(names, [&](const std::string& name) { return !is_failing(name); });
      Tensors& outputs = outputs_by_axis_[axis];
      for (const auto& [name, tensor] : launch_.read_tensors(Phase::after, list_changed_strides(names, axis)))
        outputs[name] = context_.validated_call.find_output(name).gather_written(tensor);
    }
    return outputs_by_axis_.at(axis);
  }

  HypothesisTester& tester_;
  const MismatchContext& context_;
  const LaunchContext& launch_;
  const std::map<std::string, Shape>& shapes_;
  std::set<LaunchContext::StridesByTensor> tested_strides_;
  std::map<int, Tensors> outputs_by_axis_;
};

void test_strides(HypothesisTester& tester) {
  const MismatchContext& context = tester.context;
  std::map<std::string, Shape> shapes = context.validated_call.get_shapes();
  std::erase_if(shapes, [&](const auto& entry) {
    return context.launch->strides.at(entry.first) == make_dense_strides(entry.second);
  });
  // One launch can rule out all the hypotheses.
  if (shapes.empty() || context.passes_with("strides", "dense") == false) return;

  StrideTester stride_tester(tester, shapes);
  for (const Names& group : group_tensors(shapes, context.validated_call.get_inputs())) {
    for (const int axis : {kEveryAxis, 0, 1, 2}) {
      if (stride_tester.test_group(group, axis)) return;
    }
  }
}

void test_stale_inputs(HypothesisTester& tester) {
  const MismatchContext& context = tester.context;
  if (!context.launch->get_priming_inputs || context.passes_with("launch", "once") == false) return;
  const Tensors earlier = context.launch->get_priming_inputs();
  std::map<std::string, Shape> shapes;
  for (const auto& [name, tensor] : earlier) shapes[name] = tensor.get_shape();
  for (const Names& group : group_tensors(shapes, earlier)) {
    Call call = context.copy_call();
    for (const std::string& name : group)
      call.inputs[name] = earlier.at(name).view_with_dtype(call.inputs.at(name).get_dtype());
    const std::string text = fmt::format("{} {} the previous call's values, in the same buffers",
                                         fmt::join(group, ", "), group.size() == 1 ? "keeps" : "keep");
    if (tester.test_hypothesis(Rank::named, "stale-on-replay", text, call)) return;
  }
}

}  // namespace

void test_launch(HypothesisTester& tester) {
  test_strides(tester);
  test_stale_inputs(tester);
}

}  // namespace lanecheck::diagnosis
