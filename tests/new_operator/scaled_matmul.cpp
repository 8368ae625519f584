// An operator that shares no shape, tensor or parameter with the built-in ones. docs/architecture.md explains
// it.
//
//   c = alpha · a_scale · b_scale · a bᵀ, with a and b in FP8 and c in bf16
#include <cfloat>
#include <cmath>

#include "golden/cases/operator_descriptor.h"
#include "golden/inputs/values.h"
#include "reference/numerics/convert.h"
#include "reference/ops/common/interval.h"
#include "reference/ops/common/validation.h"
#include "reference/ops/operator_functions.h"

namespace lanecheck {
namespace {

struct MatmulParameters {
  double alpha;
};

const ParameterTable<MatmulParameters> kParameters{
    {&MatmulParameters::alpha, ParameterSpec::make_real("alpha", 1, -1e30, 1e30, "multiplies the product")}};

struct Matmul final : ValidatedCall {
  using ValidatedCall::ValidatedCall;

  MatmulParameters parameters{};
  Tensor a;
  Tensor b;
  double a_scale = 0;
  double b_scale = 0;
};

const Operator& get_matmul_operator();

Matmul validate_matmul(const Call& call, const Target& /*target*/) {
  Matmul matmul(get_matmul_operator(), call);
  matmul.parameters = load_fields(kParameters, matmul.get_params());
  const InputReader reader(matmul);
  matmul.a = reader.read_input("a", {DType::e4m3fn}, {kAnySize, kAnySize});
  matmul.b = reader.read_input("b", {DType::e4m3fn}, {kAnySize, matmul.a.get_dim(1)});
  matmul.a_scale = reader.read_input("a_scale", {DType::f32}, {1}).get_value(0);
  matmul.b_scale = reader.read_input("b_scale", {DType::f32}, {1}).get_value(0);
  const Shape shape{matmul.a.get_dim(0), matmul.b.get_dim(0)};
  matmul.add_output(
      {"c", Output::Kind::out_of_place, DType::bf16, shape, Footprint::make_full_footprint(shape)});
  return matmul;
}

Tensors run_matmul_model(const Matmul& matmul, const Recipe& /*recipe*/) {
  const auto [row_count, column_count, depth] =
      std::tuple(matmul.a.get_dim(0), matmul.b.get_dim(0), matmul.a.get_dim(1));
  const float scale = static_cast<float>(matmul.parameters.alpha) * static_cast<float>(matmul.a_scale) *
                      static_cast<float>(matmul.b_scale);
  Tensors outputs = matmul.allocate_outputs();
  for (int64_t row = 0; row < row_count; ++row) {
    for (int64_t column = 0; column < column_count; ++column) {
      float sum = 0;
      for (int64_t k = 0; k < depth; ++k)
        sum +=
            static_cast<float>(matmul.a.get_value(row * depth + k) * matmul.b.get_value(column * depth + k));
      outputs.at("c").set_bits(row * column_count + column, narrow_bits(DType::bf16, sum * scale));
    }
  }
  return outputs;
}

Assessment run_matmul_oracle(const Matmul& matmul, const Tensors& /*observed*/) {
  const int64_t column_count = matmul.b.get_dim(0);
  const int64_t depth = matmul.a.get_dim(1);
  const double scale = matmul.parameters.alpha * matmul.a_scale * matmul.b_scale;
  Bounds bounds = matmul.allocate_bounds();
  for (auto&& [index, bound] : std::views::enumerate(bounds.at("c"))) {
    double value = 0;
    double magnitude = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const double term = scale * matmul.a.get_value(index / column_count * depth + k) *
                          matmul.b.get_value(index % column_count * depth + k);
      value += term;
      magnitude += std::abs(term);
    }
    // One f32 ulp for each addition, in any order, and for each scale factor.
    const double radius = static_cast<double>(depth + 4) * FLT_EPSILON * magnitude;
    bound = Interval{value, value - radius, value + radius, std::isnan(value)}.make_store_bound(DType::bf16);
  }
  return {std::move(bounds)};
}

const Operator& get_matmul_operator() {
  using enum TensorRole;
  static const Operator op{
      .name = "scaled_matmul",
      .inputs = {{"a", data, {"row", "depth"}, "a_scale"},
                 {"b", data, {"column", "depth"}, "b_scale"},
                 {"a_scale", scale},
                 {"b_scale", scale}},
      .outputs = {{"c", data, {"row", "column"}}},
      .parameters = get_specs(kParameters),
      .recipes = {{"sequential", "summed in f32 in the order of the depth, then scaled"}},
      .implementation = bind_functions<Matmul>({.validate_call = validate_matmul,
                                                .run_model = run_matmul_model,
                                                .run_oracle = run_matmul_oracle})};
  return op;
}

struct MatmulConfig : CommonConfig {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  double alpha;
};

Call make_matmul_call(const MatmulConfig& config, InputSeed input_seed) {
  const auto make_random = [&](std::string_view name) { return Random(input_seed.seed, name); };
  return {{{"alpha", config.alpha}},
          {{"a", make_normal_tensor(make_random("a"), DType::e4m3fn, {config.rows, config.depth}, 16)},
           {"b", make_normal_tensor(make_random("b"), DType::e4m3fn, {config.columns, config.depth}, 16)},
           {"a_scale", make_random_scales(make_random("a_scale"), {1}, 0.07F)},
           {"b_scale", make_random_scales(make_random("b_scale"), {1}, 0.02F)}}};
}

int64_t estimate_matmul_bytes(const MatmulConfig& config) {
  return (config.rows + config.columns) * config.depth + 2 * config.rows * config.columns;
}

const CaseGenerator& get_matmul_generator() {
  static const TypedCaseGenerator<MatmulConfig> generator(
      {.op = get_matmul_operator(),
       .settings = {{&MatmulConfig::rows, ParameterSpec::make_integer("rows", 33, 1, 4096, "of a and c")},
                    {&MatmulConfig::columns, ParameterSpec::make_integer("columns", 40, 1, 4096, "of c")},
                    {&MatmulConfig::depth,
                     ParameterSpec::make_integer("depth", 64, 1, 4096, "terms in a sum")},
                    {&MatmulConfig::alpha, kParameters.front().spec}},
       .make_call = make_matmul_call,
       .estimate_bytes = estimate_matmul_bytes});
  return generator;
}

const OperatorRegistration kRegistration(get_matmul_generator);

}  // namespace
}  // namespace lanecheck
