#include "reference/ops/paged_attention/oracle/key_errors.h"

#include <cmath>
#include <numbers>
#include <ranges>

#include "reference/ops/paged_attention/oracle/error_budget.h"
#include "reference/ops/paged_attention/oracle/multiplicities.h"
#include "reference/ops/paged_attention/oracle/precision.h"
#include "reference/ops/paged_attention/oracle/vector_math.h"

namespace lanecheck::attention_oracle {
namespace {

using Eigen::ArrayXd;

// The keys of one row that have a positive weight. The other arrays in this file follow their order.
struct VisibleKeys {
  int64_t row;
  std::vector<Range> column_runs;
  int64_t count = 0;
  ArrayXd logits;
  ArrayXd weights;
  double min_logit = 0;
  double max_logit = 0;

  VisibleKeys(const Softmax& exact, int64_t row_index) : row(row_index) {
    const auto row_weights = exact.weights.row(row);
    for (int64_t column = 0; column < row_weights.size(); ++column) {
      const int64_t begin = column;
      while (column < row_weights.size() && row_weights[column] > 0) ++column;
      if (column > begin) column_runs.push_back({begin, column});
      count += column - begin;
    }
    if (count == 0) return;
    logits = gather_row(exact.logits);
    weights = gather_row(exact.weights);
    min_logit = logits.minCoeff();
    max_logit = logits.maxCoeff();
  }

  ArrayXd gather_row(const Matrix& matrix) const {
    ArrayXd values(count);
    double* output = values.data();
    for (const Range& run : column_runs) output = std::copy_n(&matrix(row, run.begin), run.size(), output);
    return values;
  }

  void scatter_row(const ArrayXd& values, Matrix& matrix) const {
    const double* input = values.data();
    for (const Range& run : column_runs) {
      std::copy_n(input, run.size(), &matrix(row, run.begin));
      input += run.size();
    }
  }

  std::vector<int64_t> list_columns() const {
    std::vector<int64_t> columns;
    columns.reserve(count);
    for (const Range& run : column_runs) columns.append_range(std::views::iota(run.begin, run.end));
    return columns;
  }

  // With one logit throughout, a segment of keys shares one error, which the sums over segments allow for.
  bool is_flat() const { return min_logit == max_logit; }
};

ArrayXd count_equal_roundings(const Attention& attention, const VisibleKeys& keys) {
  const auto count_for_rounding = [&](double rounding) {
    return compute_multiplicities(keys.logits, rounding / 4, 16 * rounding);
  };
  ArrayXd counts = count_for_rounding(Precision(attention, attention.probability_type).relative);
  const double max_magnitude = std::max(std::abs(keys.min_logit), std::abs(keys.max_logit));
  // Rounded logits have coarser steps than their weights.
  if (attention.qk_rounding >= QkRounding::logits && max_magnitude > 1)
    counts =
        counts.max(count_for_rounding(max_magnitude * Precision(attention, attention.activation).relative));
  return counts;
}

// The maximum change of each weight when its logit changes by the shift.
ArrayXd compute_max_weight_changes(const ArrayXd& weights, ArrayXd shifts) {
  apply_expm1({shifts.data(), static_cast<size_t>(shifts.size())});
  // In this order, a NaN gives 1.
  return ArrayXd::Ones(weights.size()).min(weights * shifts);
}

// From the sum with the maximum, the change of base, and ex2.approx.
template <class Logits>
auto compute_exponential_deviation(const Logits& logits, double max_logit) {
  using std::abs;
  return kF32Ulp * (abs(logits) + (2 + abs(max_logit)));
}

// `magnitudes` is the scale times the sum of the products' magnitudes.
ArrayXd compute_logit_deviations(const Attention& attention, const ArrayXd& logits, ArrayXd magnitudes) {
  ArrayXd deviations = std::move(magnitudes);
  deviations *= std::sqrt(static_cast<double>(attention.head_dim)) * kF32Ulp;
  if (const double softcap = attention.softcap; softcap > 0)
    deviations = deviations * (1 - (logits / softcap).square()) + 2 * kF32Ulp * softcap;
  deviations += get_logit_scale_error(attention) / std::numbers::sqrt3 * logits.abs();
  return deviations;
}

// From qk_rounding. `product_squares` is the sum of the squares of the scaled products.
double compute_declared_deviation(const Attention& attention, double logit, double bias, double max_logit,
                                  double product_squares) {
  // q·k is rounded, scaled and rounded again. A soft cap has three more steps, and the maximum may be
  // subtracted in the same type.
  double squares = (attention.softcap > 0 ? 5 : 2) * logit * logit + std::pow(logit + bias - max_logit, 2);
  // So is a bias, and its sum with the logit.
  if (bias != 0) squares += bias * bias + std::pow(logit + bias, 2);
  // Each level of a tree of additions rounds sums that are as large as the products, or that add up to q·k.
  if (attention.qk_rounding == QkRounding::products)
    squares += (1 + std::log2(static_cast<double>(attention.head_dim))) * product_squares + logit * logit;
  return Precision(attention, attention.activation).relative * std::sqrt(squares / 3);
}

// `unit` is the largest weight that a kernel may hold as 1. Within a split it may hold any smaller one so.
void add_underflow(const Block& block, const VisibleKeys& keys, const ArrayXd& equal_rounding_counts,
                   double unit, Underflow& underflow) {
  const Attention& attention = block.attention;
  const Precision probability(attention, attention.probability_type);
  const double first_rounding_error = unit * probability.absolute;
  const double second_rounding_error = unit * Precision(attention, attention.activation).absolute;

  if (!(keys.weights.minCoeff() < unit * probability.min_normal)) return;

  // In steps between subnormals. Below one step only a weight's order of magnitude matters.
  std::vector<int64_t> subnormal_keys;
  ArrayXd coordinates(keys.count);
  for (int64_t key = 0; key < keys.count; ++key) {
    if (!(keys.weights[key] < unit * probability.min_normal)) continue;
    const double steps = keys.weights[key] / (2 * first_rounding_error);
    coordinates[std::ssize(subnormal_keys)] = steps < 1 ? 1 + std::log(steps) : steps;
    subnormal_keys.push_back(key);
  }
  coordinates.conservativeResize(std::ssize(subnormal_keys));
  if (underflow.worst_case.size() == 0) {
    for (Matrix* matrix : {&underflow.variance, &underflow.flushable, &underflow.bias, &underflow.worst_case})
      matrix->setZero(block.count_rows(), block.keys.size());
  }

  // A distribution of weights that ends within a step has a bias of up to 1/8 step, and kSigmaLimit times
  // this constant exceeds that.
  constexpr double kMinBias = 1.0 / 16;
  const ArrayXd multiplicities = compute_multiplicities(coordinates, 0.125, 1.5);
  const std::vector<int64_t> columns = keys.list_columns();
  const int64_t row = keys.row;
  for (const auto [i, key] : std::views::enumerate(subnormal_keys)) {
    const int64_t j = columns[key];
    const double weight = keys.weights[key];
    const double multiplicity = std::max(multiplicities[i], equal_rounding_counts[key]);
    underflow.variance(row, j) =
        (keys.is_flat() ? 1 : multiplicity) *
        std::min(
            (first_rounding_error * first_rounding_error + second_rounding_error * second_rounding_error) / 3,
            weight * weight);
    if (weight <= first_rounding_error) {
      underflow.flushable(row, j) = weight;
    } else {
      underflow.bias(row, j) = first_rounding_error * std::max(kMinBias, 1 - 1 / multiplicity);
    }
    underflow.worst_case(row, j) = std::min(3 * weight, first_rounding_error + 2 * second_rounding_error);
  }
}

// The contributions of the keys' magnitudes and uncertainties to each logit.
struct LogitSums {
  Matrix magnitude;
  Matrix max_uncertainty{};  // these two are empty if every key is known
  Matrix uncertainty_deviation{};
  Matrix product_squares{};  // empty unless the products are rounded
};

LogitSums compute_logit_sums(const Block& block, const Matrix& queries, const StoredCache& keys) {
  const Matrix query_magnitudes = std::abs(block.attention.scale) * zero_nonfinite_values(queries).abs();
  const ProductPrecision precision = block.get_estimate_precision();
  const Factor query_factor(query_magnitudes, precision);
  const Factor square_factor(query_magnitudes.square(), precision);
  LogitSums sums{Matrix(block.count_rows(), block.keys.size())};
  if (block.attention.qk_rounding == QkRounding::products) sums.product_squares.resizeLike(sums.magnitude);
  block.for_each_tile([&](Range tile, int64_t column) {
    const Matrix key_magnitudes = keys.read_rows(block.sequence, block.kv_head, tile).abs();
    multiply_by_transpose(query_factor, {key_magnitudes, precision},
                          sums.magnitude.middleCols(column, tile.size()));
    if (sums.product_squares.size() > 0)
      sums.product_squares.middleCols(column, tile.size()) =
          zero_nonfinite_values(multiply_by_transpose(square_factor, {key_magnitudes.square(), precision}));
    const StoredCache::Uncertainty uncertainty = keys.read_uncertainty(block.sequence, block.kv_head, tile);
    if (uncertainty.maximum.size() == 0) return;
    if (sums.max_uncertainty.size() == 0)
      sums.max_uncertainty = sums.uncertainty_deviation = Matrix::Zero(block.count_rows(), block.keys.size());
    sums.max_uncertainty.middleCols(column, tile.size()) =
        multiply_by_transpose(query_factor, {uncertainty.maximum, precision});
    sums.uncertainty_deviation.middleCols(column, tile.size()) =
        multiply_by_transpose(square_factor, {uncertainty.deviation.square(), precision}).sqrt();
  });
  sums.magnitude = zero_nonfinite_values(std::move(sums.magnitude));
  return sums;
}

// Both sums over a row's unobserved keys are valid bounds, unless their roundings are all biased in one
// direction.
bool can_add_uncertainty_as_variance(const Attention& attention, const Softmax& exact, const LogitSums& sums,
                                     int64_t row) {
  if (sums.max_uncertainty.size() == 0 || attention.narrowing.may_truncate) return false;
  const auto weights = exact.weights.row(row);
  return kSigmaLimit * std::sqrt((weights * sums.uncertainty_deviation.row(row)).square().sum()) <
         (weights * sums.max_uncertainty.row(row)).sum();
}

// The standard deviation of each logit under the allowed arithmetic. `max_logit` includes the sink.
ArrayXd compute_arithmetic_deviations(const Block& block, const LogitSums& sums, const VisibleKeys& keys,
                                      double max_logit) {
  const Attention& attention = block.attention;
  const bool rounds_logits = attention.qk_rounding >= QkRounding::logits;
  ArrayXd biases = ArrayXd::Zero(keys.count);
  if (attention.has_logit_bias()) {
    std::ranges::transform(keys.list_columns(), biases.data(), [&](int64_t column) {
      return block.get_bias(keys.row, block.keys.begin + column);
    });
  }
  // Kernels measure ALiBi's distance from position 0 or from the first query, which shifts a row's logits.
  const double alibi_offset = std::abs(attention.get_alibi_slope(block.sequence, block.get_head(keys.row))) *
                              static_cast<double>(block.sequence.length);
  ArrayXd deviations =
      compute_logit_deviations(attention, keys.logits - biases, keys.gather_row(sums.magnitude));
  deviations +=
      compute_exponential_deviation(keys.logits, max_logit) + kF32Ulp * (biases.abs() + alibi_offset);
  if (!rounds_logits) return deviations;

  const ArrayXd product_squares =
      sums.product_squares.size() > 0 ? keys.gather_row(sums.product_squares) : ArrayXd::Zero(keys.count);
  for (int64_t i = 0; i < keys.count; ++i)
    deviations[i] =
        std::hypot(deviations[i], compute_declared_deviation(attention, keys.logits[i] - biases[i], biases[i],
                                                             max_logit, product_squares[i]));
  return deviations;
}

}  // namespace

KeyErrors compute_key_errors(const Block& block, const Matrix& queries, const StoredCache& keys,
                             const Softmax& exact) {
  const Attention& attention = block.attention;
  const LogitSums sums = compute_logit_sums(block, queries, keys);
  const auto zeros = Matrix::Zero(block.count_rows(), block.keys.size());
  KeyErrors errors{zeros, zeros, {}, ArrayXd::Zero(block.count_rows()), ArrayXd::Zero(block.count_rows())};
  if (sums.max_uncertainty.size() > 0) errors.worst_case = zeros;
  for (int64_t row = 0; row < block.count_rows(); ++row) {
    const VisibleKeys visible(exact, row);
    if (visible.count == 0) continue;
    const ArrayXd equal_rounding_counts = count_equal_roundings(attention, visible);
    const double max_logit = std::max(visible.max_logit, block.get_sink(row));
    const double lse = exact.result(row, attention.value_dim);

    ArrayXd deviations = compute_arithmetic_deviations(block, sums, visible, max_logit);
    if (can_add_uncertainty_as_variance(attention, exact, sums, row)) {
      errors.rows_share_logit_errors = true;
      deviations += visible.gather_row(sums.uncertainty_deviation);
    } else if (sums.max_uncertainty.size() > 0) {
      visible.scatter_row(
          compute_max_weight_changes(visible.weights, visible.gather_row(sums.max_uncertainty)),
          errors.worst_case);
    }
    const ArrayXd weight_changes = compute_max_weight_changes(visible.weights, kSigmaLimit * deviations);
    const auto repeat_counts = equal_rounding_counts.min(visible.is_flat() ? 1 : INFINITY);
    visible.scatter_row(repeat_counts * visible.weights.square(), errors.rounding_variance);
    visible.scatter_row(repeat_counts * (weight_changes * (1 / kSigmaLimit)).square(), errors.logit_variance);
    errors.tied_fraction(row) = (visible.weights * (1 - equal_rounding_counts.inverse())).sum();
    // A kernel may start its maximum from the sink, and round it up to a power of two.
    add_underflow(block, visible, equal_rounding_counts, 2 * std::exp(max_logit - lse), errors.underflow);
    if (std::isfinite(block.get_sink(row))) {
      errors.sink_logit_variance(row) = std::pow(
          std::exp(block.get_sink(row) - lse) * compute_exponential_deviation(block.get_sink(row), max_logit),
          2);
    }
  }
  return errors;
}

}  // namespace lanecheck::attention_oracle
