#include "reference/ops/operator.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "reference/error.h"
#include "reference/ops/operator_functions.h"

namespace lanecheck {

ValidatedCall::ValidatedCall(const Operator& op, const Call& call)
    : op_(op),
      params_(apply_defaults(op.parameters, call.params)),
      inputs_(call.inputs),
      is_unrounded_(call.is_unrounded) {
  for (const auto& [name, tensor] : inputs_) {
    require(std::ranges::contains(op.inputs, name, &TensorDeclaration::name),
            "unknown input {:?}; the inputs are {}", name,
            fmt::join(op.inputs | std::views::transform(&TensorDeclaration::name), ", "));
  }
}

RecipeSupport ValidatedCall::check_recipe_support(const Recipe& recipe) const {
  for (const std::string& form : forms_) {
    if (!op_.recipe_forms.contains(form)) return std::unexpected("it does not define the form " + form);
  }
  return op_.implementation->check_recipe_support(*this, recipe);
}

void ValidatedCall::require_recipe_support(const Recipe& recipe) const {
  if (const RecipeSupport support = check_recipe_support(recipe); !support)
    throw_invalid_input("recipe {} does not apply: {}", recipe.name, support.error());
}

Tensors ValidatedCall::run_model(const Recipe& recipe) const {
  if (!forms_.empty()) require_recipe_support(recipe);
  return op_.implementation->run_model(*this, recipe);
}

std::optional<Tensors> ValidatedCall::run_model_until_difference(const Recipe& recipe,
                                                                 const Tensors& observed) const {
  require_recipe_support(recipe);
  return op_.implementation->run_model_until_difference(*this, recipe, observed);
}

Assessment ValidatedCall::assess_outputs(const Tensors& observed) const {
  return op_.implementation->run_oracle(*this, observed);
}

Bounds ValidatedCall::compute_containment_bounds(const Tensors& observed) const {
  return op_.implementation->compute_containment_bounds(*this, observed);
}

Traffic ValidatedCall::get_traffic() const {
  return {op_.implementation->count_read_bytes(*this), count_written_bytes()};
}

Output& ValidatedCall::add_output(Output output, const Shape& axis_sizes) {
  const auto declaration = std::ranges::find(op_.outputs, output.name, &TensorDeclaration::name);
  const Shape& sizes = axis_sizes.empty() ? output.shape : axis_sizes;
  if (declaration == op_.outputs.end() || declaration->axes.size() != sizes.size() ||
      count_elements(sizes) != output.written.size())
    throw std::logic_error(
        fmt::format("output {} of {} does not match its declaration", output.name, op_.name));
  output.role = declaration->role;
  for (const auto& [name, size] : std::views::zip(declaration->axes, sizes))
    output.axes.push_back({name, size});
  return outputs_.emplace_back(std::move(output));
}

void ValidatedCall::set_input_dtype(const std::string& name, DType dtype) {
  inputs_.at(name) = inputs_.at(name).view_with_dtype(dtype);
}

const Output& ValidatedCall::find_output(const std::string& name) const {
  const auto output = std::ranges::find(outputs_, name, &Output::name);
  require(output != outputs_.end(), "unknown output {:?}; this call's outputs are {}", name,
          fmt::join(outputs_ | std::views::transform(&Output::name), ", "));
  return *output;
}

std::map<std::string, Shape> ValidatedCall::get_shapes() const {
  std::map<std::string, Shape> shapes;
  for (const auto& [name, tensor] : inputs_) shapes[name] = tensor.get_shape();
  for (const Output& output : outputs_) shapes[output.name] = output.shape;
  return shapes;
}

Tensor ValidatedCall::make_full_output(const Output& output, const Tensor& values) const {
  const bool is_separate = output.kind == Output::Kind::out_of_place;
  if (is_separate && !output.is_permuted) return values.view_with_shape(output.shape);
  Tensor tensor = is_separate ? Tensor(output.dtype, output.shape) : inputs_.at(output.name).make_copy();
  output.written.scatter_elements(values, tensor);
  return tensor;
}

Tensors ValidatedCall::allocate_outputs() const {
  Tensors results;
  for (const Output& output : outputs_)
    results[output.name] = Tensor(output.dtype, output.written.get_shape());
  return results;
}

Bounds ValidatedCall::allocate_bounds() const {
  Bounds bounds;
  for (const Output& output : outputs_) bounds[output.name].resize(output.written.size());
  return bounds;
}

int64_t ValidatedCall::count_written_bytes() const {
  int64_t bytes = 0;
  for (const Output& output : outputs_) bytes += count_storage_bytes(output.dtype, output.written.size());
  return bytes;
}

int64_t count_input_bytes(const ValidatedCall& call) {
  int64_t byte_count = 0;
  for (const auto& [name, tensor] : call.get_inputs()) byte_count += tensor.get_byte_count();
  return byte_count;
}

std::unique_ptr<ValidatedCall> Operator::validate_call(const Call& call, const Target& target) const {
  return implementation->validate_call(call, target);
}

const TensorDeclaration* Operator::find_tensor(std::string_view tensor_name) const {
  for (const auto* declarations : {&inputs, &outputs}) {
    const auto declaration = std::ranges::find(*declarations, tensor_name, &TensorDeclaration::name);
    if (declaration != declarations->end()) return &*declaration;
  }
  return nullptr;
}

const Recipe& Operator::find_recipe(const std::string& recipe_name) const {
  const auto recipe = std::ranges::find(recipes, recipe_name, &Recipe::name);
  if (recipe == recipes.end())
    throw_invalid_input("{} has no recipe {:?}; its recipes are {}", name, recipe_name,
                        fmt::join(get_recipe_names(), ", "));
  return *recipe;
}

std::vector<std::string> Operator::get_recipe_names() const {
  return {std::from_range, recipes | std::views::transform(&Recipe::name)};
}

}  // namespace lanecheck
