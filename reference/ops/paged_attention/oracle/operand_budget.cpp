#include <Random123/philox.h>

#include <bit>
#include <cmath>
#include <numbers>

#include "reference/ops/paged_attention/oracle/error_budget.h"
#include "reference/ops/paged_attention/oracle/precision.h"

// An error in a query reaches every key, and its effect depends on how keys and values correlate. It is
// therefore measured, by evaluating the formula at disturbed queries.
namespace lanecheck::attention_oracle {
namespace {

constexpr int kNoiseBits = 12;

// By Box and Muller's method, since std::normal_distribution differs between libraries.
double draw_standard_normal(int64_t row, int64_t probe) {
  const auto bits = r123::Philox4x32()({{static_cast<uint32_t>(row), static_cast<uint32_t>(probe)}}, {{}});
  const auto get_uniform_sample = [&](size_t word_index) { return (bits[word_index] + 0.5) * 0x1p-32; };
  return std::sqrt(-2 * std::log(get_uniform_sample(0))) *
         std::cos(2 * std::numbers::pi * get_uniform_sample(1));
}

// Unit normal numbers, one per probe. Channels with one value and one error round alike, so they share
// theirs.
auto get_probe_noise(double value, double error) {
  static const Matrix noise =
      Matrix::NullaryExpr(1 << kNoiseBits, kProbeCount,
                          [](int64_t row, int64_t probe) { return draw_standard_normal(row, probe); });
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  const uint64_t key = std::bit_cast<uint32_t>(static_cast<float>(std::abs(value))) * kGoldenRatio +
                       std::bit_cast<uint32_t>(static_cast<float>(error));
  return noise.row(static_cast<int64_t>(key * kGoldenRatio >> (64 - kNoiseBits)));
}

// The queries' errors in each of `probes`, one below the other.
Matrix draw_query_errors(const Matrix& queries, const Matrix& max_errors, Range probes) {
  Matrix errors(probes.size() * queries.rows(), queries.cols());
  for (int64_t row = 0; row < queries.rows(); ++row) {
    for (int64_t channel = 0; channel < queries.cols(); ++channel) {
      const double error = std::copysign(max_errors(row, channel), queries(row, channel));
      const auto noise = get_probe_noise(queries(row, channel), max_errors(row, channel));
      for (int64_t i = 0; i < probes.size(); ++i)
        errors(i * queries.rows() + row, channel) = error * noise(probes.begin + i);
    }
  }
  return errors;
}

// The change of Softmax::result when the dot products become `dots`, which may hold several variants of the
// block's rows. Only the change of each weight is multiplied, so that a small one keeps its digits in f32. A
// variant that overflows is not a correct result, so it does not widen the bound.
Matrix compute_result_change(const Block& block, Matrix dots, const StoredCache& values,
                             const Softmax& exact) {
  const ProductPrecision precision = block.get_estimate_precision();
  const int64_t row_count = block.count_rows();
  Softmax change = compute_softmax(block, std::move(dots));
  for (int64_t first = 0; first < change.weights.rows(); first += row_count) {
    change.weights.middleRows(first, row_count) -= exact.weights;
    // The product is NaN where the exact result is not finite, and otherwise 0.
    change.result.middleRows(first, row_count) += 0 * exact.result;
    change.result.middleRows(first, row_count).rightCols(1) -= exact.result.rightCols(1);
  }
  block.for_each_tile([&](Range tile, int64_t column) {
    add_product({change.weights.middleCols(column, tile.size()), precision},
                {values.read_finite_rows(block.sequence, block.kv_head, tile), precision},
                change.result.leftCols(block.attention.value_dim));
  });
  return zero_nonfinite_values(std::move(change.result));
}

std::vector<Matrix> measure_query_probes(const Block& block, const Matrix& queries,
                                         const Matrix& query_errors, const StoredCache& keys,
                                         const StoredCache& values, const Softmax& exact) {
  // Enough rows to amortise reading a key, but few enough for their weights to stay in a cache.
  constexpr int64_t kBatchRowCount = 128;
  const int64_t row_count = block.count_rows();
  const int64_t batch_size = std::max<int64_t>(kBatchRowCount / row_count, 1);
  std::vector<Matrix> changes;
  for (int64_t first = 0; first < kProbeCount; first += batch_size) {
    const Range probes{first, std::min<int64_t>(first + batch_size, kProbeCount)};
    Matrix dots = compute_dot_products(block, draw_query_errors(queries, query_errors, probes), keys,
                                       block.get_estimate_precision());
    // An infinite dot product stays as it is.
    dots = zero_nonfinite_values(std::move(dots));
    for (int64_t i = 0; i < probes.size(); ++i) dots.middleRows(i * row_count, row_count) += exact.dots;
    const Matrix batch = compute_result_change(block, std::move(dots), values, exact);
    for (int64_t i = 0; i < probes.size(); ++i)
      changes.emplace_back(batch.middleRows(i * row_count, row_count));
  }
  return changes;
}

}  // namespace

OperandEffects measure_operand_effects(const Block& block, const Matrix& queries, const Matrix& query_errors,
                                       const StoredCache& keys, const StoredCache& values,
                                       const Softmax& exact) {
  const Attention& attention = block.attention;
  const double scale_error = get_logit_scale_error(attention);
  OperandEffects effects;
  effects.scale_derivative =
      compute_result_change(block, exact.dots * (1 + scale_error), values, exact) / scale_error;
  if (query_errors.sum() > 0)
    effects.query_probes = measure_query_probes(block, queries, query_errors, keys, values, exact);
  if (attention.is_quantized()) {
    const auto compute_change = [&](const StoredCache& variant_keys, const StoredCache& variant_values) {
      return zero_nonfinite_values(compute_attention(block, queries, variant_keys, variant_values).result -
                                   exact.result);
    };
    effects.dequantization = {compute_change(keys.make_rounded_view(), values),
                              compute_change(keys, values.make_rounded_view())};
  }
  return effects;
}

void add_operand_budget(const Attention& attention, const OperandEffects& effects, ErrorBudget& budget) {
  // A common relative error of all logits: from the arithmetic, or from a query's channels all rounding in
  // one direction.
  budget.add_aligned(get_logit_scale_error(attention) * effects.scale_derivative.abs());
  if (!effects.query_probes.empty()) {
    budget.add_row_shared(2 * Precision(attention, attention.activation).relative *
                          effects.scale_derivative.abs());
    Matrix squares = Matrix::Zero(budget.radius.rows(), budget.radius.cols());
    for (const Matrix& probe : effects.query_probes) squares += probe.square();
    // The variance is only estimated; this factor keeps the tail that kSigmaLimit gives a known one.
    budget.add_row_shared((std::expm1(kSigmaLimit * kSigmaLimit / kProbeCount) * squares).sqrt());
  }
  for (const Matrix& change : effects.dequantization) budget.add_aligned(change.abs());
}

}  // namespace lanecheck::attention_oracle
