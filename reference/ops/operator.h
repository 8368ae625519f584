#pragma once

#include <expected>
#include <memory>
#include <optional>
#include <set>

#include "reference/ops/params.h"
#include "reference/targets/target.h"
#include "reference/tensor/footprint.h"
#include "reference/tensor/tensor.h"

namespace lanecheck {

// An order of operations and rounding points, which fixes every bit.
struct Recipe {
  std::string name;
  std::string summary;
  bool uses_special_functions = false;
  bool uses_matrix_unit = false;
  std::string hazards{};  // inputs on which it gives wrong results, as the modelled kernel does
};

// The unvalidated arguments of an operator.
struct Call {
  Params params;
  Tensors inputs;
  std::set<std::string> recorded_outputs{};  // names of the outputs in a case file; some select a mode
  // The bounds are for an unrounded run, which keeps f32 values in place of narrower floats.
  bool is_unrounded = false;
};

enum class TensorRole {
  data,    // activations and results
  weight,  // learned parameters
  table,   // precomputed rows that an index selects
  cache,   // state that outlives the call
  scale,   // dequantisation factors
  index,   // integers that select or count elements of other tensors
};

struct TensorDeclaration {
  std::string name;
  TensorRole role;
  // An input's logical axes, which a layout may reorder, split or flatten. For an output, the axes of its
  // written elements.
  std::vector<std::string> axes{};
  std::string scale_name{};  // the tensor that dequantises this one, in calls that have it
};

struct NamedAxis {
  std::string name;
  int64_t size;
};

struct Output {
  enum class Kind {
    out_of_place,       // a separate tensor
    partial_overwrite,  // updates the input of its name, and does not read what it overwrites
    in_place,           // updates the input of its name from that input's values
  };

  std::string name;
  Kind kind;
  DType dtype;
  Shape shape;
  Footprint written;
  // If not 0, each run of this many written elements shares an error term, such as that of a common divisor.
  int64_t error_group_size = 0;
  Footprint unspecified{};   // elements outside `written` that may have any value after the call
  bool is_permuted = false;  // for out_of_place: whether `written` has another order than the tensor

  // Set by ValidatedCall::add_output(), from the declaration.
  TensorRole role = TensorRole::data;
  std::vector<NamedAxis> axes{};  // of the written elements, in row-major order

  // The written elements of the whole tensor, in the form that a model gives.
  Tensor gather_written(const Tensor& full_tensor) const {
    return kind == Kind::out_of_place && !is_permuted ? full_tensor.view_with_shape(written.get_shape())
                                                      : written.gather_elements(full_tensor);
  }
};

// The oracle's result for one written element.
struct Bound {
  double value;  // exact, before the final rounding
  float low;     // range of stored values that the allowed arithmetic can give; NaN if empty
  float high;
  float systematic_error;  // allowed change of magnitude that many elements may share
  bool may_be_nan;         // whether it can give NaN

  float group_systematic_error = 0;  // the part of systematic_error that varies between error groups
  bool is_rejected = false;          // the observed value is in a group that fails a test of the oracle's own
};

// By output name, in the order of the output's footprint.
using Bounds = std::map<std::string, std::vector<Bound>>;

// The result of the statistical tests that an oracle applies to an observed output.
struct TestSummary {
  double limit_used = 0;  // the largest statistic as a fraction of its limit
  std::string failure{};  // describes that test if it failed; follows the count of rejected elements
};

struct Assessment {
  Bounds bounds;
  std::map<std::string, TestSummary> tests{};  // by output name
};

// The minimum number of bytes that a kernel must read and write.
struct Traffic {
  int64_t read_bytes;
  int64_t written;
};

// The error says why a recipe does not define a call.
using RecipeSupport = std::expected<void, std::string>;

struct Operator;

// The result of validating a call. An operator derives a struct from it, with the data that its model and
// oracle read.
class ValidatedCall {
 public:
  // Applies the defaults. Throws InvalidInputError for an unknown input, or an unknown or invalid parameter.
  ValidatedCall(const Operator& op, const Call& call);
  ValidatedCall(const ValidatedCall&) = default;
  ValidatedCall(ValidatedCall&&) = default;
  virtual ~ValidatedCall() = default;

  const Operator& get_operator() const { return op_; }
  // Every parameter, including defaults and inferred values.
  const Params& get_params() const { return params_; }
  // An FP8 tensor that was passed as uint8 has its FP8 type here.
  const Tensors& get_inputs() const { return inputs_; }
  const std::vector<Output>& get_outputs() const { return outputs_; }
  bool is_unrounded() const { return is_unrounded_; }
  const Output& find_output(const std::string& name) const;
  std::map<std::string, Shape> get_shapes() const;  // of the inputs and outputs

  // The names of the call's optional forms, which docs/forms.md lists. A kernel or a recipe that does not
  // know one would misread the call, so it gets the call only if it declares each of them.
  const std::set<std::string>& get_forms() const { return forms_; }

  RecipeSupport check_recipe_support(const Recipe& recipe) const;
  void require_recipe_support(const Recipe& recipe) const;

  // The written elements of each output, shaped as its footprint.
  Tensors run_model(const Recipe& recipe) const;
  // The same, but the model may stop at the first element that differs from `observed`, and return nothing.
  std::optional<Tensors> run_model_until_difference(const Recipe& recipe, const Tensors& observed) const;

  // `observed` holds some or all of a kernel's outputs, in the form that run_model() gives. A bound may
  // depend on them, as that of FP8 codes does on the stored scale.
  Bounds compute_bounds(const Tensors& observed) const { return assess_outputs(observed).bounds; }
  // The same, with the details of the tests that set Bound::is_rejected.
  Assessment assess_outputs(const Tensors& observed) const;
  // Only for testing whether `observed` is within its bounds. Where it is, these may be narrower than those
  // of compute_bounds(), and cheaper.
  Bounds compute_containment_bounds(const Tensors& observed) const;

  Traffic get_traffic() const;

  // The full tensor after a call that writes `values`.
  Tensor make_full_output(const Output& output, const Tensor& values) const;

  // For an operator's validation function. `axis_sizes` are those of the output's declared axes, and default
  // to its shape.
  Output& add_output(Output output, const Shape& axis_sizes = {});
  void set_params(Params params) { params_ = std::move(params); }
  void set_input_dtype(const std::string& name, DType dtype);
  void add_form(const std::string& name) { forms_.insert(name); }

  // For an operator's model, oracle and traffic function.
  Tensors allocate_outputs() const;
  Bounds allocate_bounds() const;
  int64_t count_written_bytes() const;

 private:
  const Operator& op_;
  Params params_;
  Tensors inputs_;
  bool is_unrounded_;
  std::vector<Output> outputs_;
  std::set<std::string> forms_;
};

class OperatorImplementation;

struct Operator {
  std::string name;
  std::vector<TensorDeclaration> inputs;
  std::vector<TensorDeclaration> outputs;
  ParameterSpecs parameters;
  std::vector<Recipe> recipes;                                   // the default first
  std::shared_ptr<const OperatorImplementation> implementation;  // from bind_functions()
  // Whether the oracle propagates an interval through the recipes' own steps, so that none can exceed the
  // bound.
  bool bound_encloses_recipes = false;
  std::string wide_bound_advice{};       // how to change a call whose bound is too wide for a verdict
  std::set<std::string> recipe_forms{};  // the optional forms that the recipes define

  // Throws InvalidInputError, naming the invalid tensor or parameter.
  std::unique_ptr<ValidatedCall> validate_call(const Call& call, const Target& target) const;

  // Searches the inputs, then the outputs. Returns null for an unknown name.
  const TensorDeclaration* find_tensor(std::string_view tensor_name) const;
  const Recipe& find_recipe(const std::string& recipe_name) const;
  std::vector<std::string> get_recipe_names() const;
};

}  // namespace lanecheck
