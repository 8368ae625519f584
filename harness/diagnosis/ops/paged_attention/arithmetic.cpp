// A declaration widens the bound, so advising it for another fault could turn that fault into a pass.
#include <fmt/format.h>

#include <numbers>
#include <ranges>

#include "harness/diagnosis/ops/paged_attention/rows.h"
#include "reference/numerics/convert.h"
#include "reference/numerics/rows.h"

namespace lanecheck::diagnosis::attention {
namespace {

// Changes a row as some arithmetic does, and returns the weights. None rounds the scale itself, since that
// change correlates with a wrong scale or factor.
using Simulation = std::function<ArrayXd(Row&)>;

struct Declaration {
  std::string parameter;
  std::string value;
  std::string description;
  std::vector<Simulation> simulations{};  // one for each way in which kernels implement it
};

struct SampledRow {
  Row row;
  ArrayXd weights;
  ArrayXd expected;
  ArrayXd error;
  double noise;  // the squared error that admitted roundings give
  double lse;    // natural; NaN if it is not observed
};

// The products of q.k, each rounded to `dtype`.
FloatMatrix round_products(const Row& row, DType dtype) {
  FloatMatrix products = row.block->keys * row.query.asDiagonal();
  round_row(dtype, products.data(), products.size());
  return products;
}

// The orders in which rounded products are added differ too much to simulate, so they are added exactly.
Declaration make_rounded_logits(DType dtype, bool rounds_products) {
  Declaration declaration{
      "qk_rounding", rounds_products ? "products" : "logits",
      fmt::format(
          fmt::runtime(rounds_products ? "the products in q.k are rounded to {}, and so are the logits"
                                       : "the logits are rounded to {}"),
          get_name(dtype))};
  for (const auto& [before_scale, after_scale] : {std::pair{true, true}, {true, false}, {false, true}}) {
    declaration.simulations.emplace_back([=](Row& row) {
      const auto round_step = [&](const ArrayXd& x) { return after_scale ? round_array(dtype, x) : x; };
      if (rounds_products) row.dots = round_products(row, dtype).rowwise().sum().cast<double>();
      row.dots =
          round_step(std::exchange(row.scale, 1) * (before_scale ? round_array(dtype, row.dots) : row.dots));
      if (const double softcap = std::exchange(row.softcap, 0); softcap > 0)
        row.dots = round_step(softcap * round_step(round_step(row.dots / softcap).tanh()));
      return row.compute_weights();
    });
  }
  return declaration;
}

// The query times `factor` is rounded.
Simulation make_rounded_query(DType dtype, double factor) {
  return [=](Row& row) {
    row.set_query(round_array(dtype, factor * row.query.array().cast<double>()).cast<float>());
    row.scale /= factor;
    return row.compute_weights();
  };
}

// Kernels differ in what they divide the weights by before the rounding: get_unit(row, the largest weight of
// the tile, or so far).
Declaration make_fp8_probabilities(DType dtype) {
  Declaration declaration{"p_dtype", std::string(get_name(dtype)), "the probabilities are rounded to FP8"};
  const auto add_simulation = [&](int64_t tile_size, bool is_running,
                                  const std::function<double(const Row&, double)>& get_unit) {
    declaration.simulations.emplace_back([=](Row& row) {
      ArrayXd weights = row.compute_weights();
      double maximum = 0;
      for (int64_t begin = row.visible.begin; begin < row.visible.end; begin += tile_size) {
        auto tile = weights.segment(begin, std::min(tile_size, row.visible.end - begin));
        maximum = std::max(is_running ? maximum : 0, tile.maxCoeff());
        if (const double unit = get_unit(row, maximum); unit > 0)
          tile = unit * round_array(dtype, tile / unit);
      }
      return weights;
    });
  };
  add_simulation(INT32_MAX, false, [](const Row&, double) { return 1.0; });
  add_simulation(INT32_MAX, false, [](const Row& row, double maximum) {
    const double power_of_two = std::exp(-row.compute_log_sum());
    return power_of_two * std::exp2(std::floor(std::log2(maximum / power_of_two)));
  });
  for (const auto& [multiplier, tile_size, is_running] : std::views::cartesian_product(
           std::array{1, 240, 448}, std::array{16, 32, 64, 128, INT32_MAX}, std::array{false, true}))
    add_simulation(tile_size, is_running,
                   [divisor = multiplier](const Row&, double maximum) { return maximum / divisor; });
  return declaration;
}

// The declarations that the call lacks, the narrowest first.
std::vector<Declaration> list_declarations(const Attention& attention, const Target& target) {
  const DType activation = attention.activation;
  std::vector<Declaration> declarations;
  if (attention.qk_rounding < QkRounding::scaled_query) {
    declarations.push_back({"qk_rounding",
                            "scaled_query",
                            fmt::format("the query is rounded to {} after scaling, which moves the logits",
                                        get_name(activation)),
                            {make_rounded_query(activation, attention.scale),
                             make_rounded_query(activation, attention.scale * std::numbers::log2e)}});
  }
  if (attention.qk_rounding < QkRounding::logits)
    declarations.push_back(make_rounded_logits(activation, false));
  if (attention.qk_rounding < QkRounding::products)
    declarations.push_back(make_rounded_logits(activation, true));
  for (const DType dtype : {target.e4m3, DType::e5m2}) {
    if (!attention.query_cast_type && !is_fp8(attention.query.tensor.get_dtype()))
      declarations.push_back({"q_dtype",
                              std::string(get_name(dtype)),
                              "the query is converted to FP8",
                              {make_rounded_query(dtype, 1)}});
    if (!is_fp8(attention.probability_type)) declarations.push_back(make_fp8_probabilities(dtype));
  }
  return declarations;
}

std::vector<SampledRow> sample_rows(const RowTester& tester, RowLoader& loader) {
  const Attention& attention = tester.attention;
  const Tensors& written = tester.tester.context.outputs.written;
  std::vector<SampledRow> sample;
  for (const int64_t index : tester.sample_all_rows(std::clamp<int64_t>(tester.max_row_count / 8, 2, 32))) {
    Row row = loader.load_row(index / attention.q_head_count, index % attention.q_head_count);
    const ArrayXd weights = row.compute_weights();
    const ArrayXd expected = row.mix_values(weights);
    const ArrayXd error =
        ArrayXd::NullaryExpr(
            expected.size(),
            [&](int64_t c) { return written.at("output").get_value(index * expected.size() + c); }) -
        expected;
    const double noise = std::pow(get_ulp(attention.activation, 1), 2) * expected.square().sum() / 4;
    const double lse = written.contains("lse")
                           ? written.at("lse").get_value(index) * std::log(attention.lse_base.value_or(0))
                           : NAN;
    if (noise > 0 && std::isfinite(error.sum()))
      sample.push_back({std::move(row), weights, expected, error, noise, lse});
  }
  return sample;
}

// Many faults act as a factor, so agreement along the output identifies no arithmetic.
ArrayXd remove_component(const ArrayXd& values, const ArrayXd& direction) {
  return values - direction * ((values * direction).sum() / direction.square().sum());
}

// −ln of the probability that unrelated errors correlate so well with the simulation's. 0 if sizes differ.
double compute_evidence(const std::vector<SampledRow>& sample, const Simulation& simulation) {
  constexpr double kMaxSizeRatio = 2;
  constexpr double kMinCorrelation = 0.3;
  double products = 0;
  double errors = 0;
  double changes = 0;
  double change_variance = 0;
  double lse_evidence = 0;
  for (const auto& [original, weights, expected, full_error, noise, lse] : sample) {
    throw_if_cancelled();
    Row row = original;
    const ArrayXd weight_changes = simulation(row) - weights;
    const ArrayXd transform = remove_component(row.mix_values(weight_changes), expected);
    const ArrayXd error = remove_component(full_error, expected);
    // lse is stored in f32, so it shows a change of the logits to many digits.
    if (std::isfinite(lse))
      lse_evidence += std::log((std::abs(lse - original.compute_log_sum()) + 1e-6) /
                               (std::abs(lse - row.compute_log_sum()) + 1e-6));
    // Each row counts alike, unless its error is mostly that of admitted roundings.
    const double norm = error.square().sum() + transform.square().sum() + noise;
    const double share = transform.square().sum() / norm;
    products += (error * transform).sum() / norm;
    errors += error.square().sum() / norm;
    changes += share;
    if (share == 0) continue;
    const double key_count =
        std::pow(weight_changes.square().sum(), 2) / weight_changes.square().square().sum();
    change_variance += share * share / std::clamp(key_count - 1, 1.0, static_cast<double>(error.size()));
  }
  const double correlation = products / std::sqrt(errors * changes);
  if (!(correlation > kMinCorrelation) || std::abs(std::log(errors / changes)) > 2 * std::log(kMaxSizeRatio))
    return 0;
  const double degrees_of_freedom = changes * changes / change_variance;
  return std::fmax(lse_evidence, 0) - (degrees_of_freedom - 1) / 2 * std::log1p(-correlation * correlation);
}

// Tests declarations in addition to `earlier`, which `call` already has. Returns whether one fits.
bool test_declarations(RowTester& tester, const Call& call, const Declaration* earlier) {
  constexpr double kLikelyCorrelationEvidence = 6;
  constexpr double kConfirmedCorrelationEvidence = 12;
  const MismatchContext& context = tester.tester.context;
  Attention attention = tester.attention;
  if (earlier != nullptr) attention.query_cast_type = find_dtype(earlier->value);
  std::optional<RowLoader> cast_loader;
  const std::vector<SampledRow> sample =
      sample_rows(tester, earlier != nullptr ? cast_loader.emplace(attention) : tester.loader);

  const std::vector<Declaration> declarations = list_declarations(attention, context.criteria.target);
  std::multimap<double, const Declaration*, std::greater<>> candidates;
  for (const Declaration& declaration : declarations) {
    double evidence = 0;
    for (const Simulation& simulation : declaration.simulations)
      evidence = std::fmax(evidence, compute_evidence(sample, simulation));
    if (evidence > kLikelyCorrelationEvidence) candidates.emplace(evidence, &declaration);
  }
  for (const auto& [evidence, declaration] : candidates) {
    Call declared = call;
    declared.params[declaration->parameter] = declaration->value;
    if (tester.tester.test_hypothesis(
            {.kind = "rounding-point-moved",
             .text = fmt::format(
                 "{}{}\nif that is intended, declare {}{}={}",
                 earlier != nullptr ? earlier->description + ", and " : "", declaration->description,
                 earlier != nullptr ? fmt::format("{}={} and ", earlier->parameter, earlier->value) : "",
                 declaration->parameter, declaration->value),
             .rank = Rank::parameter,
             .calls = {declared},
             .is_bound_only = true,
             .is_symptom = evidence <= kConfirmedCorrelationEvidence}))
      return true;
    // The cast is part of the formula, so the error that remains can be tested in turn.
    if (declaration->parameter == "q_dtype" && test_declarations(tester, declared, declaration)) return true;
  }
  return false;
}

}  // namespace

void test_accumulators(RowTester& tester) {
  const DType dtype = tester.attention.activation;
  const auto make_hypothesis = [&](const std::string& text) {
    return Hypothesis{"low-precision-intermediate",
                      fmt::format("{} accumulated in {}", text, get_name(dtype)), Rank::parameter};
  };
  for (const int64_t size : std::set<int64_t>{2, 4, 8, 16, 32, tester.attention.head_dim}) {
    tester.test_change(make_hypothesis(fmt::format("each group of {} products in q.k is", size)),
                       [&](Row& row) {
                         const FloatMatrix products = round_products(row, dtype);
                         row.dots = 0;
                         for (int64_t first = 0; first < products.cols(); first += size) {
                           ArrayXd sums = ArrayXd::Zero(products.rows());
                           for (int64_t c = first; c < std::min(first + size, products.cols()); ++c)
                             sums = round_array(dtype, sums + products.col(c).array().cast<double>());
                           row.dots += sums;
                         }
                       });
  }
  for (const bool is_denominator : {false, true}) {
    tester.test_model(
        make_hypothesis(is_denominator ? "the denominator is" : "the weighted sum of V is"),
        [&](const Row& row) -> ArrayXd {
          const ArrayXd weights = row.compute_weights();
          if (!(weights > 0).any()) return row.mix_values(weights);
          const double unit = weights.maxCoeff();
          ArrayXd sum = ArrayXd::Zero(is_denominator ? 1 : row.channel_count);
          for (int64_t j = row.visible.begin; j < row.visible.end; ++j) {
            const ArrayXd terms =
                is_denominator
                    ? ArrayXd::Ones(1).eval()
                    : row.block->values.row(j).head(sum.size()).transpose().cast<double>().array().eval();
            sum = round_array(dtype, sum + weights[j] / unit * terms);
          }
          return is_denominator ? (row.mix_values(weights) / (sum[0] * unit)).eval() : (sum * unit).eval();
        });
  }
}

void test_declarable_arithmetic(RowTester& tester) {
  if (tester.tester.accepts_rank(Rank::fitted) &&
      test_declarations(tester, tester.tester.context.copy_call(), nullptr))
    tester.tester.tests_generic_factors = false;
}

}  // namespace lanecheck::diagnosis::attention
