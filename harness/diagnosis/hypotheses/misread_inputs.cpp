// Each hypothesis is the call with some inputs replaced by what a faulty kernel would read from them.
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <ranges>
#include <span>

#include "harness/diagnosis/hypotheses/hypotheses.h"
#include "reference/numerics/convert.h"

namespace lanecheck::diagnosis {
namespace {

using Names = std::vector<std::string>;
using Misread = std::function<Tensor(const Tensor&)>;

// Element i is the element get_source(i), or 0 if that is outside the tensor.
Tensor gather_elements(const Tensor& tensor, const std::function<int64_t(int64_t)>& get_source) {
  Tensor result(tensor.get_dtype(), tensor.get_shape());
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const int64_t source = get_source(i);
    if (source >= 0 && source < tensor.size()) result.set_bits(i, tensor.get_bits(source));
  }
  return result;
}

// The values that a pointer to `other` reads, in the tensor's own type. They are 0 past its end.
Tensor read_as_type(const Tensor& tensor, DType other) {
  const Tensor source(other, tensor.get_shape());
  std::memcpy(source.get_address(0), tensor.get_address(0),
              std::min(source.get_byte_count(), tensor.get_byte_count()));
  Tensor result(tensor.get_dtype(), tensor.get_shape());
  for (int64_t i = 0; i < tensor.size(); ++i)
    result.set_bits(i, is_float(other)
                           ? narrow_bits(tensor.get_dtype(), static_cast<float>(source.get_value(i)))
                           : source.get_integer(i));
  return result;
}

// Tests the misreads of some inputs that have one type.
class GroupTester {
 public:
  GroupTester(HypothesisTester& tester, Names names)
      : tester_(tester),
        names_(std::move(names)),
        first_(tester.context.validated_call.get_inputs().at(names_.front())),
        declaration_(*tester.context.criteria.op.find_tensor(names_.front())) {}

  void test_scales() const {
    if (declaration_.role != TensorRole::scale || first_.get_dtype() != DType::f32) return;
    const bool is_kv_scale = names_.front() == "k_scale" || names_.front() == "v_scale";
    for (const ScaleFault& fault : kScaleFaults) {
      test_misread(
          is_kv_scale ? "kv-scale-miscounted" : "wrong-parameter", fault.description,
          [&](const Tensor& scales) { return pow_scales(scales, fault.power); }, Rank::named);
    }
  }

  void test_type_views() const {
    const DType dtype = first_.get_dtype();
    const bool is_written = std::ranges::any_of(
        tester_.context.get_failing_slices(),
        [&](const FailingSlice& slice) { return std::ranges::contains(names_, slice.output); });
    if (declaration_.role == TensorRole::cache && is_quantized(dtype) && !is_written) return;
    for (const DType other : list_types_of_same_width(dtype)) {
      test_misread(
          get_type_fault_kind(dtype, other),
          fmt::format("{} as {}, and the type is {}", is_written ? "written" : "read", get_name(other),
                      get_name(dtype)),
          [&](const Tensor& tensor) { return tensor.view_with_dtype(other); },
          is_fp8(dtype) ? Rank::named : Rank::parameter);
    }
  }

  void test_pointer_types() const {
    const DType dtype = first_.get_dtype();
    for (const DType other : {DType::f16, DType::bf16, DType::f32, DType::int32}) {
      if (other == dtype || is_quantized(dtype) || is_float(other) != is_float(dtype) ||
          get_traits(dtype).bit_width < 16)
        continue;
      test_misread("wrong-type",
                   fmt::format("read as {}, and the type is {}", get_name(other), get_name(dtype)),
                   [&](const Tensor& tensor) { return read_as_type(tensor, other); });
    }
  }

  void test_index_maps(int axis) const {
    const int64_t size = first_.get_dim(axis);
    const int64_t stride = count_elements({first_.get_shape().begin() + axis + 1, first_.get_shape().end()});
    const auto test_map = [&](const std::string& formula, const std::function<int64_t(int64_t)>& map) {
      test_gather(fmt::format("read at {} in place of index i on axis {}", formula, axis),
                  [&](int64_t i) { return i + (map(i / stride % size) - i / stride % size) * stride; });
    };
    if (size == 1) return;
    test_map("0", [](int64_t) { return 0; });
    test_map("i + 1", [](int64_t i) { return i + 1; });
    test_map("i - 1", [](int64_t i) { return i - 1; });
    for (int64_t k = 2; k < size && declaration_.role != TensorRole::cache; ++k) {
      if ((size % k != 0 || k > 16) && !std::has_single_bit<uint64_t>(k)) continue;
      test_map(fmt::format("i % {}", k), [&](int64_t i) { return i % k; });
      test_map(fmt::format("i / {}", k), [&](int64_t i) { return i / k; });
    }
    if (axis == 0) return;
    const int64_t outer = first_.get_dim(axis - 1);
    test_gather(fmt::format("read with axes {} and {} transposed", axis - 1, axis), [&](int64_t i) {
      const int64_t flat = i / stride % (outer * size);
      return i + (flat % size * outer + flat / size - flat) * stride;
    });
    for (int64_t other = 1;
         declaration_.role == TensorRole::index && other <= std::min<int64_t>(2 * size, 64); ++other)
      test_gather(fmt::format("read with the row stride {}, not {}", other, size),
                  [&](int64_t i) { return i / size * other + i % size; });
  }

 private:
  void test_gather(const std::string& text, const std::function<int64_t(int64_t)>& get_source) const {
    test_misread("wrong-index", text,
                 [&](const Tensor& tensor) { return gather_elements(tensor, get_source); });
  }

  void test_misread(const std::string& kind, const std::string& text, const Misread& misread,
                    Rank rank = Rank::parameter) const {
    if (!tester_.accepts_rank(rank == Rank::named ? rank : Rank::fitted)) return;
    Call call = tester_.context.copy_call();
    for (const std::string& name : names_) call.inputs[name] = misread(call.inputs.at(name));
    for (const std::string& parameter : tester_.context.diagnoser.cache_dtype_parameters)
      call.params.erase(parameter);
    tester_.test_hypothesis(
        {.kind = kind,
         .text = fmt::format("{} {} {}", fmt::join(names_, " and "), names_.size() == 1 ? "is" : "are", text),
         .rank = rank,
         .calls = {call},
         .needs_evidence = rank != Rank::named});
  }

  HypothesisTester& tester_;
  Names names_;
  const Tensor& first_;
  const TensorDeclaration& declaration_;
};

void test_substitutions(HypothesisTester& tester, const Names& names) {
  const Call original = tester.context.copy_call();
  for (const auto& [name, other] : std::views::cartesian_product(names, names)) {
    if (name == other || !tester.accepts_rank(Rank::fitted)) continue;
    Hypothesis hypothesis{.kind = "wrong-parameter",
                          .text = fmt::format("{} is used in place of {}", other, name),
                          .rank = Rank::parameter,
                          .calls = {original},
                          .needs_evidence = true};
    hypothesis.calls[0].inputs[name] = original.inputs.at(other);
    // A swap also matches if only one of the two outputs is wrong, so it follows both single substitutions.
    if (tester.test_hypothesis(hypothesis) || name < other) continue;
    hypothesis.calls[0].inputs[other] = original.inputs.at(name);
    hypothesis.text += ", and the reverse";
    tester.test_hypothesis(hypothesis);
  }
}

// A case file holds dense copies, so a view's strides are known only from the usual order of a projection.
void test_packed_views(HypothesisTester& tester) {
  const Tensor packed = pack_data_inputs(tester.context);
  if (!packed || !tester.accepts_rank(Rank::fitted)) return;
  Call call = tester.context.copy_call();
  int64_t column = 0;
  for (const TensorDeclaration& input : tester.context.criteria.op.inputs) {
    if (input.role != TensorRole::data || !call.inputs.contains(input.name)) continue;
    const Tensor& tensor = call.inputs[input.name] = call.inputs.at(input.name).make_copy();
    std::memcpy(tensor.get_address(0), packed.get_address(column), tensor.get_byte_count());
    column += tensor.size() / tensor.get_dim(0);
  }
  tester.test_hypothesis(
      {.kind = "stride-assumed-dense",
       .text = "the inputs are views of one packed tensor, and are read with dense token strides",
       .rank = Rank::parameter,
       .calls = {call},
       .needs_evidence = true});
}

}  // namespace

Tensor pow_scales(const Tensor& scales, int power) {
  Tensor result = scales.make_copy();
  for (const Range& range :
       result.get_dtype() == DType::f32 ? result.get_resident_ranges() : std::vector<Range>()) {
    for (float& scale : std::span(result.get_data<float>() + range.begin, range.size()))
      scale = scale == 0 && power != 0 ? 0 : static_cast<float>(std::pow(scale, power));
  }
  return result;
}

Tensor pack_data_inputs(const MismatchContext& context) {
  const Tensors& inputs = context.validated_call.get_inputs();
  std::vector<Tensor> parts;
  int64_t size = 0;
  for (const TensorDeclaration& input : context.criteria.op.inputs) {
    if (input.role != TensorRole::data || !inputs.contains(input.name)) continue;
    const Tensor& part = parts.emplace_back(inputs.at(input.name));
    if (part.get_rank() == 0 || part.get_dtype() != parts[0].get_dtype() ||
        part.get_dim(0) != parts[0].get_dim(0))
      return {};
    size += part.size();
  }
  if (parts.size() < 2 || size == 0) return {};
  Tensor packed(parts[0].get_dtype(), {size});
  std::byte* destination = packed.get_address(0);
  for (int64_t token = 0; token < parts[0].get_dim(0); ++token) {
    for (const Tensor& part : parts) {
      const int64_t row_bytes = part.get_byte_count() / part.get_dim(0);
      destination = std::copy_n(part.get_address(0) + token * row_bytes, row_bytes, destination);
    }
  }
  return packed;
}

void test_misread_inputs(HypothesisTester& tester) {
  // Each hypothesis copies its inputs and runs a model.
  constexpr int64_t kMaxElementCount = int64_t{1} << 20;
  const MismatchContext& context = tester.context;
  if (!tester.tests_misread_inputs || !context.violates_bound()) return;
  const Tensors& inputs = context.validated_call.get_inputs();
  // Inputs of one role, type and shape often share code, and so do all those of one type.
  std::map<std::tuple<TensorRole, DType, Shape>, Names> similar;
  std::map<DType, Names> same_type;
  std::vector<Names> groups;
  for (const auto& [name, tensor] : inputs) {
    groups.push_back({name});
    similar[{context.criteria.op.find_tensor(name)->role, tensor.get_dtype(), tensor.get_shape()}].push_back(
        name);
    same_type[tensor.get_dtype()].push_back(name);
  }
  for (const auto& [key, names] : similar) {
    if (names.size() > 1) groups.push_back(names);
  }
  for (const auto& [dtype, names] : same_type) GroupTester(tester, names).test_type_views();
  for (const Names& names : groups) GroupTester(tester, names).test_scales();
  for (const Names& names : groups) test_substitutions(tester, names);
  if (context.get_failing_slices().front().size() > kMaxElementCount) return;
  test_packed_views(tester);
  for (const Names& names : groups) {
    const Tensor& first = inputs.at(names.front());
    const bool is_only_written =
        std::ranges::any_of(context.validated_call.get_outputs(), [&](const Output& output) {
          return output.name == names.front() && output.kind == Output::Kind::partial_overwrite;
        });
    if (first.size() > kMaxElementCount || is_only_written || get_traits(first.get_dtype()).bit_width < 8)
      continue;
    const GroupTester group_tester(tester, names);
    group_tester.test_pointer_types();
    for (int axis = 0; axis < first.get_rank(); ++axis) group_tester.test_index_maps(axis);
  }
}

}  // namespace lanecheck::diagnosis
