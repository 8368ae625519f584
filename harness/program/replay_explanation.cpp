#include "harness/program/replay_explanation.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "harness/explain/influence.h"
#include "harness/program/replay_verdict.h"
#include "harness/worker/protocol.h"
#include "reference/error.h"
#include "reference/tensor/strided_layout.h"

namespace lanecheck {
namespace {

class ReplayExplainer {
 public:
  ReplayExplainer(const NamedElement& element, LaunchReplay& replay, emulator::ptx::LaunchOptions options)
      : replay_(replay), options_(std::move(options)), output_(find_tensor(element.tensor)) {
    require(std::ranges::equal(element.coordinates, output_.shape,
                               [](int64_t index, int64_t size) { return index >= 0 && index < size; }),
            "{} has shape {}, and so no element [{}]", output_.name, format_shape(output_.shape),
            fmt::join(element.coordinates, ","));
    const Shape strides = make_dense_strides(output_.shape);
    index_ = std::inner_product(strides.begin(), strides.end(), element.coordinates.begin(), int64_t{0});
    address_ = map_captured_tensor(output_).get_element_address(index_);
  }

  Explanation build_explanation() {
    SliceRequest request{compress_into_ranges({{output_.name, {index_}}})};
    ReportedSlice slice = trace_dataflow(request);
    const std::vector<std::byte> value = read_element();

    Elements inputs;
    Elements indices;
    // Poison is NaN only in a floating-point type, and cannot change an output that is NaN.
    bool is_filtered = !is_nan(value);
    for (auto& [name, loaded] : expand_element_ranges(slice.inputs)) {
      const std::optional<DType> dtype = find_captured_dtype(find_tensor(name));
      const bool is_index = dtype == DType::int32 || dtype == DType::int64;
      is_filtered = is_filtered && (is_index || (dtype && is_float(*dtype)));
      (is_index ? indices : inputs)[name] = std::move(loaded);
    }
    if (is_filtered) {
      for (auto& [name, loaded] : inputs) loaded = filter_input(find_tensor(name), loaded, value);
      request.inputs = compress_into_ranges(inputs);
      slice = trace_dataflow(request);
    }
    const std::string_view expected = find_gpu_bytes(replay_.get_launch(), address_, value.size());
    Explanation explanation{
        .element = format_elements({{output_.name, {index_}}}).front(),
        .actual_value = format_captured_value(output_, value),
        .expected_value = format_captured_value(output_, std::as_bytes(std::span(expected))),
        .steps = {},
        .inputs = format_elements(inputs),
        .indices = format_elements(indices),
        .is_filtered = is_filtered};
    for (const ReportedSliceStep& step : slice.steps)
      explanation.steps.push_back({step, format_elements(expand_element_ranges(step.elements))});
    return explanation;
  }

 private:
  const CapturedTensor& find_tensor(const std::string& name) const {
    const std::vector<CapturedTensor>& tensors = replay_.get_launch().tensors;
    const auto tensor = std::ranges::find(tensors, name, &CapturedTensor::name);
    require(tensor != tensors.end(), "the launch has no tensor {:?}, but {}", name,
            fmt::join(std::views::transform(tensors, &CapturedTensor::name), ", "));
    return *tensor;
  }

  ReportedSlice trace_dataflow(const SliceRequest& request) {
    replay_.run_launch({.slice_query = serialize_slice_request(request)}, options_);
    ReportedSlice slice = get_emulator_report(replay_).slice.value_or(ReportedSlice());
    require(!slice.exceeded_event_limit, "the launch makes over {} accesses; capture a smaller one",
            slice.exceeded_event_limit.value_or(0));
    return slice;
  }

  std::vector<std::byte> read_element() const {
    return {std::from_range, replay_.get_memory(address_, output_.element_bytes)};
  }

  bool is_nan(const std::vector<std::byte>& value) const {
    const std::optional<Tensor> element = make_captured_element(output_, value);
    return element && std::isnan(element->get_value(0));
  }

  std::vector<int64_t> filter_input(const CapturedTensor& input, const std::vector<int64_t>& loaded,
                                    const std::vector<std::byte>& value) {
    const emulator::MappedTensor mapped = map_captured_tensor(input);
    emulator::ptx::LaunchOptions unchecked = options_;
    unchecked.is_checked = false;
    return find_influential_elements(loaded, input.shape, [&](const std::vector<int64_t>& subset) {
      replay_.run_launch({}, unchecked, [&] {
        for (const int64_t index : subset) {
          std::ranges::fill(replay_.get_memory(mapped.get_element_address(index), input.element_bytes),
                            std::byte{emulator::kPoisonByte});
        }
      });
      return read_element() != value;
    });
  }

  std::vector<std::string> format_elements(const Elements& elements) const {
    std::vector<std::string> names;
    for (const auto& [name, indices] : elements)
      names.append_range(format_boxes(name, find_tensor(name).shape, indices));
    return names;
  }

  LaunchReplay& replay_;
  emulator::ptx::LaunchOptions options_;
  const CapturedTensor& output_;
  int64_t index_ = 0;
  uint64_t address_ = 0;
};

}  // namespace

Explanation explain_captured_element(const NamedElement& element, LaunchReplay& replay,
                                     const emulator::ptx::LaunchOptions& options) {
  return ReplayExplainer(element, replay, options).build_explanation();
}

}  // namespace lanecheck
