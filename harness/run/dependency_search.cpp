#include "harness/run/dependency_search.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "reference/error.h"
#include "reference/parallel.h"

namespace lanecheck {
namespace {

struct InputElement {
  const std::string* tensor;
  int64_t index;
  const TracedInput* use;
};

std::string format_element_name(const std::string& tensor, const Shape& shape, int64_t index) {
  return fmt::format("{}[{}]", tensor, fmt::join(unravel_index(index, shape), ","));
}

// The oracle has no trace, so its dependencies are found by changing its inputs.
class OracleProbe {
 public:
  OracleProbe(const RecordedCall& recorded_call, const Output& output, int64_t index)
      : recorded_call_(recorded_call), output_(output), index_(index), value_(compute_value({})) {}

  bool has_finite_value() const { return std::isfinite(value_); }
  bool depends_on_any(std::span<const InputElement> elements) const {
    return compute_value(elements) != value_;
  }

  // By bisection.
  const InputElement* find_dependency(std::span<const InputElement> elements) const {
    if (elements.empty() || !depends_on_any(elements)) return nullptr;
    while (elements.size() > 1) {
      const auto first_half = elements.first(elements.size() / 2);
      elements = depends_on_any(first_half) ? first_half : elements.subspan(first_half.size());
    }
    return depends_on_any(elements) ? elements.data() : nullptr;
  }

 private:
  double compute_value(std::span<const InputElement> changed_elements) const {
    throw_if_cancelled();
    Tensors inputs = recorded_call_.call.inputs;
    const std::string* copied_name = nullptr;
    Tensor tensor;
    for (const InputElement& element : changed_elements) {
      if (std::exchange(copied_name, element.tensor) != element.tensor)
        tensor = inputs.at(*element.tensor) = inputs.at(*element.tensor).make_copy();
      // A bit of the fraction, in every format.
      const uint64_t flipped_bit = tensor.get_element_size() == 1   ? 1
                                   : tensor.get_element_size() == 2 ? 1 << 6
                                                                    : 1 << 20;
      tensor.set_bits(element.index, tensor.get_bits(element.index) ^ flipped_bit);
    }
    return validate_unrounded_call(recorded_call_, inputs)
        ->compute_bounds({})
        .at(output_.name)
        .at(index_)
        .value;
  }

  const RecordedCall& recorded_call_;
  const Output& output_;
  int64_t index_;
  double value_;
};

// Each test is a run of the oracle. A wrong index or mask shows at the ends of a range, if not throughout.
const InputElement* find_extra_use(const OracleProbe& oracle, std::span<const InputElement> used_elements,
                                   const InputElement* missing) {
  constexpr size_t kMaxTestCount = 8;
  const auto is_same_tensor = [](const InputElement& a, const InputElement& b) {
    return a.tensor == b.tensor;
  };
  for (const auto& elements : used_elements | std::views::chunk_by(is_same_tensor)) {
    if (missing != nullptr && elements.front().tensor != missing->tensor) continue;
    for (size_t i = 0; i < std::min(elements.size(), kMaxTestCount); ++i) {
      const InputElement& element = i % 2 == 0 ? *(elements.begin() + i / 2) : *(elements.end() - 1 - i / 2);
      if (!oracle.depends_on_any({&element, 1})) return &element;
    }
  }
  return nullptr;
}

}  // namespace

std::unique_ptr<ValidatedCall> validate_unrounded_call(const RecordedCall& recorded_call,
                                                       const Tensors& inputs) {
  Call call = recorded_call.call;
  call.inputs = inputs;
  call.is_unrounded = true;
  return recorded_call.op->validate_call(call, *recorded_call.target);
}

std::string compare_dependencies(const RecordedCall& recorded_call, const Output& output, int64_t index,
                                 const UseFinder& find_use) {
  const Tensors& inputs = recorded_call.validated_call->get_inputs();
  std::vector<InputElement> used_elements;
  std::vector<InputElement> unused_elements;
  for (const auto& [name, tensor] : inputs) {
    if (!is_float(tensor.get_dtype()) || get_traits(tensor.get_dtype()).bit_width < 8) continue;
    for (const Range& range : tensor.get_resident_ranges()) {
      for (int64_t i = range.begin; i < range.end; ++i) {
        // Changing the bits of a zero may leave the oracle's value as it is.
        if (!std::isnormal(tensor.get_value(i))) continue;
        const TracedInput* use = find_use(name, i);
        (use != nullptr && use->cut_line.empty() ? used_elements : unused_elements)
            .push_back({&name, i, use});
      }
    }
  }
  const auto format_input = [&](const InputElement& element) {
    return format_element_name(*element.tensor, inputs.at(*element.tensor).get_shape(), element.index);
  };
  try {
    const OracleProbe oracle(recorded_call, output, index);
    if (!oracle.has_finite_value()) return {};
    const InputElement* missing = oracle.find_dependency(unused_elements);
    const InputElement* extra = find_extra_use(oracle, used_elements, missing);
    const std::string name =
        format_element_name(output.name, output.shape, output.written.get_flat_index(index));
    if (extra != nullptr) {
      return fmt::format("{} uses {}, loaded by {}; the oracle {}", name, format_input(*extra),
                         extra->use->load,
                         missing != nullptr ? "uses " + format_input(*missing) : "does not use it");
    }
    if (missing == nullptr) return {};
    return fmt::format("{} does not use {}, which the oracle uses{}", name, format_input(*missing),
                       missing->use != nullptr ? fmt::format(": it is loaded by {}, and discarded at {}",
                                                             missing->use->load, missing->use->cut_line)
                                               : "");
  } catch (const InvalidInputError&) {
    return {};  // A changed input is no longer valid, as a scale that must be a power of two.
  }
}

}  // namespace lanecheck
