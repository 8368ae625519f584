#include "golden/files/recorded_call.h"

#include <algorithm>

#include "golden/files/digest.h"
#include "golden/files/readers.h"
#include "reference/numerics/convert.h"
#include "reference/numerics/store_overflow.h"
#include "reference/ops/common/validation.h"
#include "reference/tensor/public_view.h"

namespace lanecheck {
namespace {

// Larger inputs are regenerated instead of stored, and only the written rows of a larger cache are stored.
constexpr int64_t kMaxStoredInputBytes = 128 << 10;
// A cache with unexpected writes is stored in full up to this size, since the written rows do not show them.
constexpr int64_t kMaxCorruptedCacheBytes = 64 << 20;

void regenerate_inputs(const CaseFile& file, const Target& target, Tensors& inputs) {
  require(file.attributes.contains("case"),
          "some inputs have the attribute generated, but the root attribute case is missing");
  const Tensors generated_inputs = parse_case(file.get_attribute("case"), target).make_call().inputs;
  for (const auto& [name, digest] : file.generated_inputs) {
    require(generated_inputs.contains(name) && compute_digest(generated_inputs.at(name)) == digest,
            "the regenerated input {:?} does not match its digest in the file", name);
    inputs[name] = generated_inputs.at(name);
  }
}

Tensor validate_output(const Output& output, const Tensor& stored, bool is_compact) {
  Tensor tensor = stored.get_dtype() == DType::uint8 && stored.get_rank() > 0 &&
                          (is_fp8(output.dtype) || is_microscaling(output.dtype))
                      ? stored.view_with_dtype(output.dtype)
                      : stored;
  require(tensor.get_dtype() == output.dtype, "output {} has type {}; it must be {}", output.name,
          get_name(tensor.get_dtype()), get_name(output.dtype));
  // A rank-3 output may be stored with its last two axes flattened, and a rank-2 one with its last axis
  // split.
  const bool is_flattened = output.kind == Output::Kind::out_of_place &&
                            tensor.get_rank() + output.shape.size() == 5 && tensor.get_rank() >= 2 &&
                            tensor.get_dim(0) == output.shape.front() &&
                            tensor.size() == count_elements(output.shape);
  if (is_flattened && !is_compact) return tensor.view_with_shape(output.shape);
  require_shape("output " + output.name, tensor, is_compact ? output.written.get_shape() : output.shape);
  return tensor;
}

// Otherwise the outputs would be checked with a default that the file's author did not intend.
void reject_misplaced_params(const CaseFile& file, const Params& effective_params) {
  const auto is_defaulted = [&](const std::string& name) {
    return effective_params.contains(name) && !file.params.contains(name);
  };
  for (const std::string& name : file.other_attributes)
    require(!is_defaulted(name), "{} is a root attribute; parameters must be attributes of /params", name);
  for (const auto& [path, text] : file.other_values) {
    const std::string name = get_lowercase_name(path);
    require(!is_defaulted(name) || text == to_string(effective_params.at(name)),
            "{:?} is named like a parameter; parameters must be attributes of /params", path);
  }
}

}  // namespace

Tensors round_oracle_values(const ValidatedCall& validated_call) {
  const Bounds bounds = validated_call.compute_bounds({});
  Tensors written;
  for (const Output& output : validated_call.get_outputs()) {
    const Tensor& values = written[output.name] = Tensor(output.dtype, output.written.get_shape());
    const Overflow overflow = get_store_overflow(output.dtype);
    const auto& output_bounds = bounds.at(output.name);
    for (int64_t i = 0; i < values.size(); ++i)
      values.set_bits(i, narrow_bits(output.dtype, static_cast<float>(output_bounds[i].value), overflow));
  }
  return written;
}

RecordedCall RecordedCall::make_from_model(const Case& test_case, const Target& target) {
  RecordedCall recorded_call{
      &test_case.generator->get_operator(), &target, test_case.make_call(), nullptr, {}, {}};
  try {
    recorded_call.validated_call = recorded_call.op->validate_call(recorded_call.call, target);
    const auto is_supported = [&](const Recipe& recipe) {
      return recorded_call.validated_call->check_recipe_support(recipe).has_value();
    };
    if (std::ranges::any_of(recorded_call.op->recipes, is_supported)) {
      recorded_call.run_model(test_case.get_recipe().name);
    } else {
      recorded_call.written = round_oracle_values(*recorded_call.validated_call);
    }
  } catch (const InvalidInputError& error) {
    throw_invalid_input("{}: {}", test_case.id, error.what());
  }
  return recorded_call;
}

const Recipe& RecordedCall::run_model(const std::string& recipe) {
  const Recipe* selected = recipe.empty() ? &op->recipes.front() : &op->find_recipe(recipe);
  const auto is_supported = [&](const Recipe& candidate) {
    return validated_call->check_recipe_support(candidate).has_value();
  };
  if (const auto first = std::ranges::find_if(op->recipes, is_supported);
      recipe.empty() && first != op->recipes.end())
    selected = &*first;
  validated_call->require_recipe_support(*selected);
  written = validated_call->run_model(*selected);
  full_outputs.clear();
  return *selected;
}

Tensors RecordedCall::get_full_outputs() const {
  Tensors outputs = full_outputs;
  for (const auto& [name, values] : written) {
    if (!outputs.contains(name))
      outputs[name] = validated_call->make_full_output(validated_call->find_output(name), values);
  }
  for (auto& [name, tensor] : outputs) tensor = view_with_public_dtype(tensor);
  return outputs;
}

CaseFile RecordedCall::make_case_file(const Case& test_case) const {
  CaseFile file;
  file.attributes = {{"op", op->name}, {"target", std::string(target->name)}, {"case", test_case.id}};
  file.params = validated_call->get_params();
  for (const auto& [name, tensor] : call.inputs) {
    if (tensor.get_byte_count() > kMaxStoredInputBytes) {
      file.generated_inputs[name] = compute_digest(tensor);
    } else {
      file.inputs[name] = tensor;
    }
  }
  for (const auto& [name, values] : written) {
    if (full_outputs.contains(name) && full_outputs.at(name).get_byte_count() <= kMaxCorruptedCacheBytes) {
      file.outputs[name] = full_outputs.at(name);
    } else if (file.generated_inputs.contains(name)) {
      file.compact_outputs.insert(name);
      file.outputs[name] = values;
    } else {
      file.outputs[name] = validated_call->make_full_output(validated_call->find_output(name), values);
    }
    file.outputs[name] = view_with_public_dtype(file.outputs[name]);
  }
  return file;
}

RecordedCall RecordedCall::make_from_file(const CaseFile& file, const Target* target,
                                          std::set<std::string> observed_names) {
  if (target == nullptr)
    target = &find_target(file.attributes.contains("target") ? file.get_attribute("target") : kDefaultTarget);
  RecordedCall recorded_call{&find_generator(file.get_attribute("op")).get_operator(),
                             target,
                             {file.params, file.inputs, std::move(observed_names)},
                             nullptr,
                             {},
                             {}};
  if (!file.generated_inputs.empty()) regenerate_inputs(file, *target, recorded_call.call.inputs);
  for (const auto& [name, tensor] : file.outputs) recorded_call.call.recorded_outputs.insert(name);
  recorded_call.validated_call = recorded_call.op->validate_call(recorded_call.call, *target);
  reject_misplaced_params(file, recorded_call.validated_call->get_params());

  for (const auto& [name, stored] : file.outputs) {
    const Output& output = recorded_call.validated_call->find_output(name);
    const bool is_compact = file.compact_outputs.contains(name);
    const Tensor tensor = validate_output(output, stored, is_compact);
    recorded_call.written[name] = is_compact ? tensor : output.gather_written(tensor);
    if (!is_compact) recorded_call.full_outputs[name] = tensor;
  }
  return recorded_call;
}

CaseFile materialize_tensors(CaseFile file) {
  const bool is_materialized = file.generated_inputs.empty() && file.compact_outputs.empty();
  if (is_materialized && file.other_attributes.empty() && file.other_values.empty()) return file;
  const RecordedCall recorded_call = RecordedCall::make_from_file(file, nullptr);
  if (is_materialized) return file;
  file.inputs = recorded_call.call.inputs;
  file.outputs = recorded_call.get_full_outputs();
  file.generated_inputs.clear();
  file.compact_outputs.clear();
  return file;
}

}  // namespace lanecheck
