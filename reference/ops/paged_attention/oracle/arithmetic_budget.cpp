#include <cmath>

#include "reference/numerics/vector_clones.h"
#include "reference/ops/paged_attention/oracle/error_budget.h"
#include "reference/ops/paged_attention/oracle/key_errors.h"
#include "reference/ops/paged_attention/oracle/precision.h"
#include "reference/ops/paged_attention/oracle/segment_squares.h"

// The denominator is the numerator of a column of ones, so every sum here has that column after V's.
namespace lanecheck::attention_oracle {
namespace {

// A tile of V with the column of ones, and with zeros in place of NaN and infinity.
struct ValueTile {
  ValueTile(const Block& block, const StoredCache& cache, Range positions)
      : precision(block.get_estimate_precision()),
        matrix(append_ones(cache.read_finite_rows(block.sequence, block.kv_head, positions))),
        values(matrix, precision),
        magnitudes(matrix.abs(), precision),
        squares(matrix.square(), precision) {}

  static Matrix append_ones(const Matrix& rows) {
    Matrix extended(rows.rows(), rows.cols() + 1);
    extended.leftCols(rows.cols()) = rows;
    extended.rightCols(1) = 1;
    return extended;
  }

  ProductPrecision precision;
  Matrix matrix;
  Factor values;
  Factor magnitudes;
  Factor squares;
};

// Σ |sum of a segment| over the segments whose keys vary by less than an ulp of that sum, maximised over
// segment lengths of 1, 2, 4, ... tiles. The rounding error of such a partial result is not random: rounding
// removes the variation, as when one key dominates or V is nearly constant.
class CorrelatedRoundingSums {
 public:
  // Sums over the keys, with p a weight and v a value.
  struct Moments {
    Matrix sum;                     // p·v
    Matrix weighted_values;         // p²·v
    Matrix weighted_value_squares;  // p²·v²

    void accumulate_terms(const Moments& other) {
      sum += other.sum;
      weighted_values += other.weighted_values;
      weighted_value_squares += other.weighted_value_squares;
    }
  };

  CorrelatedRoundingSums(const Matrix& zeros, double roundoff) : zeros_(zeros), roundoff_(roundoff) {}

  void add_tile(Moments moments) {
    for (size_t level = 0;; ++level) {
      if (level == levels_.size()) levels_.push_back({zeros_, {}});
      add_correlated_sums(moments, levels_[level].total);
      if ((tile_count_ >> level) % 2 == 0) {
        levels_[level].unpaired = std::move(moments);
        break;
      }
      moments.accumulate_terms(levels_[level].unpaired);
    }
    ++tile_count_;
  }

  Matrix compute_maximum() const {
    Matrix maximum = zeros_;
    Moments remainder{zeros_, zeros_, zeros_};
    for (size_t level = 0; level < levels_.size(); ++level) {
      Matrix total = levels_[level].total;
      add_correlated_sums(remainder, total);
      maximum = maximum.max(total);
      if ((tile_count_ >> level) % 2 != 0) remainder.accumulate_terms(levels_[level].unpaired);
    }
    Matrix total = zeros_;
    add_correlated_sums(remainder, total);
    maximum = maximum.max(total);
    return maximum;
  }

 private:
  struct Level {
    Matrix total;
    Moments unpaired;
  };

  // The denominator stays in f32, so its column gets nothing.
  LANECHECK_VECTOR_CLONES void add_correlated_sums(const Moments& moments, Matrix& total) const {
    const int64_t ones_column = total.cols() - 1;
    const double ulp = 2 * roundoff_;
    for (int64_t row = 0; row < total.rows(); ++row) {
      const double* sums = &moments.sum(row, 0);
      const double* values = &moments.weighted_values(row, 0);
      const double* squares = &moments.weighted_value_squares(row, 0);
      const double weight_squares = squares[ones_column];
      if (!(weight_squares > 0)) continue;
      const double inverse_weight = 1 / sums[ones_column];
      double* totals = &total(row, 0);
#pragma omp simd
      for (int64_t j = 0; j < ones_column; ++j) {
        const double mean = sums[j] * inverse_weight;
        const double variance = squares[j] + mean * (mean * weight_squares - 2 * values[j]);
        const double magnitude = std::abs(sums[j]);
        totals[j] += variance < (ulp * magnitude) * (ulp * magnitude) ? magnitude : 0;
      }
    }
  }

  Matrix zeros_;
  double roundoff_;
  std::vector<Level> levels_;
  int64_t tile_count_ = 0;
};

// The error of summing weight × value in f32, from the first key or from the last.
class Accumulation {
 public:
  Accumulation(const Matrix& total, const Eigen::ArrayXd& tied_fraction, int64_t key_count)
      : total_(total),
        tied_fraction_(tied_fraction),
        independent_fraction_(kSigmaLimit / std::sqrt(static_cast<double>(key_count))),
        prefix_sum_(Matrix::Zero(total.rows(), total.cols())),
        forward_(prefix_sum_),
        backward_(prefix_sum_),
        rate_sum_(prefix_sum_) {}

  LANECHECK_VECTOR_CLONES void add_tile(const Matrix& values, const Matrix& sum, const Matrix& magnitude) {
    // A matrix unit truncates its accumulator by up to 2^-23 every 8 keys. Each key may lose 2^-24 of it
    // besides, and those losses add up where the keys share a sign or repeat.
    constexpr double kAccumulatorFraction = 0.25;
    // The error of an addition is at most a small multiple of its term.
    constexpr double kMaxErrorPerTerm = 4;
    const auto key_count = static_cast<double>(values.rows());
    const int64_t column_count = values.cols();
    Eigen::ArrayXd imbalances = Eigen::ArrayXd::Zero(column_count);
    double* imbalance = imbalances.data();
    for (int64_t key = 0; key < values.rows(); ++key) {
      const double* value = &values(key, 0);
#pragma omp simd
      for (int64_t j = 0; j < column_count; ++j)
        imbalance[j] += (value[j] > 0 ? 1.0 : 0.0) - (value[j] < 0 ? 1.0 : 0.0);
    }
    imbalances = imbalances.abs() / key_count + independent_fraction_;

    for (int64_t row = 0; row < sum.rows(); ++row) {
      const double tied_fraction = tied_fraction_[row];
      const double* totals = &total_(row, 0);
      const double* sums = &sum(row, 0);
      const double* magnitudes = &magnitude(row, 0);
      double* rate_sums = &rate_sum_(row, 0);
      double* prefix_sums = &prefix_sum_(row, 0);
      double* forward = &forward_(row, 0);
      double* backward = &backward_(row, 0);
#pragma omp simd
      for (int64_t j = 0; j < column_count; ++j) {
        const double rate =
            key_count * kF32Ulp / 2 * (kAccumulatorFraction + std::min(imbalance[j] + tied_fraction, 1.0));
        const double max_error = kMaxErrorPerTerm * magnitudes[j];
        rate_sums[j] += rate;
        forward[j] += std::min(rate * (std::abs(prefix_sums[j]) + magnitudes[j]), max_error);
        prefix_sums[j] += sums[j];
        backward[j] += std::min(rate * (std::abs(totals[j] - prefix_sums[j]) + magnitudes[j]), max_error);
      }
    }
  }

  Matrix compute_error() const { return forward_.max(backward_); }

  // The mean loss per key in each row's worst channel, as a fraction of the accumulator.
  Eigen::ArrayXd get_rate(int64_t key_count) const {
    return rate_sum_.leftCols(rate_sum_.cols() - 1).rowwise().maxCoeff() / static_cast<double>(key_count);
  }

 private:
  const Matrix& total_;
  const Eigen::ArrayXd& tied_fraction_;
  double independent_fraction_;
  Matrix prefix_sum_;
  Matrix forward_;
  Matrix backward_;
  Matrix rate_sum_;
};

// The error from subnormal weights. Which weights a kernel flushes depends on its running maximum, so a
// segment of keys may lose them or not.
class UnderflowError {
 public:
  UnderflowError(const Underflow& errors, const Matrix& zeros)
      : errors_(errors), variance_(zeros), worst_case_(zeros), flushed_(zeros), biased_squares_(zeros) {}

  void add_tile(int64_t column, const ValueTile& tile) {
    if (errors_.worst_case.size() == 0) return;
    const auto get_tile = [&](const Matrix& weights) {
      return weights.middleCols(column, tile.matrix.rows());
    };
    // Every subnormal weight has a worst case.
    if (!(get_tile(errors_.worst_case).rowwise().sum() > 0).any()) {
      flushed_.add_zero_tile();
      biased_squares_.add_zero_tile();
      return;
    }
    add_product({get_tile(errors_.variance), tile.precision}, tile.squares, variance_);
    add_product({get_tile(errors_.worst_case), tile.precision}, tile.magnitudes, worst_case_);
    for (const auto& [weights, segments] :
         {std::pair(&errors_.flushable, &flushed_), std::pair(&errors_.bias, &biased_squares_)}) {
      if (get_tile(*weights).sum() > 0) {
        segments->add_tile(multiply_matrices({get_tile(*weights), tile.precision}, tile.values));
      } else {
        segments->add_zero_tile();
      }
    }
  }

  const Matrix& get_variance() const { return variance_; }

  // For the numerator, with the denominator's in the last column.
  ErrorBudget make_error_budget(const Eigen::ArrayXd& channel_correlation) const {
    const Matrix segments = flushed_.compute_maximum() + biased_squares_.compute_maximum();
    Matrix shared = variance_.colwise() * channel_correlation.square();
    shared.rightCols(1) = variance_.rightCols(1);
    return {(kSigmaLimit * (variance_ + segments).sqrt()).min(worst_case_),
            (2 * segments).sqrt().min(worst_case_),
            (kSigmaLimit * (shared + segments).sqrt()).min(worst_case_)};
  }

 private:
  const Underflow& errors_;
  Matrix variance_;
  Matrix worst_case_;
  SegmentSquares flushed_;
  SegmentSquares biased_squares_;
};

// Sums over the keys, with p a weight and v a value.
struct Sums {
  Matrix magnitude;          // p·|v|
  Matrix rounding_variance;  // KeyErrors::rounding_variance·v²
  Matrix segment_squares;
  Matrix tile_squares;
  Matrix logit_squares;            // KeyErrors::logit_variance·v²
  Matrix logit_cross;              // KeyErrors::logit_variance·v
  Eigen::ArrayXd common_variance;  // KeyErrors::rounding_variance·(v's mean along the output's signs)²
  Matrix aligned;                  // errors that are bounded by their worst case
  UnderflowError underflow;
  Matrix weighted_squares{};  // p²·v²
  Matrix correlated_sums{};
  Matrix accumulation{};
  Eigen::ArrayXd accumulation_rate{};
};

Sums sum_over_keys(const Block& block, const StoredCache& values, const Softmax& exact,
                   const KeyErrors& errors) {
  const int64_t value_dim = block.attention.value_dim;
  const Matrix zeros = Matrix::Zero(block.count_rows(), value_dim + 1);
  Matrix total = zero_nonfinite_values(exact.result);
  total.col(value_dim) = exact.weights.rowwise().sum();

  Matrix direction = total.sign() / static_cast<double>(value_dim);
  direction.col(value_dim) = 0;

  Sums sums{zeros, zeros, zeros, zeros, zeros, zeros, zeros.col(0), zeros, {errors.underflow, zeros}};
  sums.weighted_squares = zeros;
  SegmentSquares segments(zeros);
  const double roundoff = Precision(block.attention, block.attention.activation).relative;
  CorrelatedRoundingSums correlated_sums(zeros, roundoff);
  Accumulation accumulation(total, errors.tied_fraction, block.keys.size());
  const ProductPrecision precision = block.get_estimate_precision();
  const Factor direction_factor(direction, precision);
  // compute_logit_error() subtracts the logits' sums from each other. What f32 loses there is negligible only
  // if each sum is below the variance of a rounding.
  const bool has_small_logit_errors = (errors.logit_variance.rowwise().sum() <=
                                       roundoff * roundoff * errors.rounding_variance.rowwise().sum())
                                          .all();
  block.for_each_tile([&](Range positions, int64_t column) {
    const auto get_tile = [&](const Matrix& matrix) { return matrix.middleCols(column, positions.size()); };
    const ValueTile tile(block, values, positions);
    const Factor weights(get_tile(exact.weights), precision);
    const Matrix sum = multiply_matrices(weights, tile.values);
    const Matrix magnitude = multiply_matrices(weights, tile.magnitudes);
    segments.add_tile(sum);
    accumulation.add_tile(tile.matrix, sum, magnitude);
    sums.magnitude += magnitude;

    // In f64, since the variance of nearly equal values is a difference of these moments.
    const Factor weight_squares(get_tile(exact.weights).square());
    CorrelatedRoundingSums::Moments moments{sum, multiply_matrices(weight_squares, tile.values),
                                            multiply_matrices(weight_squares, tile.squares)};
    sums.weighted_squares += moments.weighted_value_squares;
    correlated_sums.add_tile(std::move(moments));

    sums.underflow.add_tile(column, tile);
    add_product({get_tile(errors.rounding_variance), precision}, tile.squares, sums.rounding_variance);
    const Matrix means = multiply_by_transpose(direction_factor, tile.values);
    sums.common_variance += (get_tile(errors.rounding_variance) * means.square()).rowwise().sum();
    const Factor logit_variance(get_tile(errors.logit_variance),
                                has_small_logit_errors ? precision : ProductPrecision::f64);
    add_product(logit_variance, tile.squares, sums.logit_squares);
    add_product(logit_variance, tile.values, sums.logit_cross);
    if (errors.worst_case.size() > 0 && get_tile(errors.worst_case).sum() > 0)
      add_product({get_tile(errors.worst_case), precision}, tile.magnitudes, sums.aligned);
    const Matrix uncertainty = values.read_uncertainty(block.sequence, block.kv_head, positions).maximum;
    if (uncertainty.size() > 0)
      add_product(weights, {uncertainty, precision}, sums.aligned.leftCols(value_dim));
  });
  sums.segment_squares = segments.compute_maximum().max(sums.rounding_variance);
  sums.tile_squares = segments.get_single_tile_squares();
  sums.correlated_sums = correlated_sums.compute_maximum();
  sums.accumulation = accumulation.compute_error();
  sums.accumulation_rate = accumulation.get_rate(block.keys.size());
  return sums;
}

// Roundings of each weight, and of whatever a segment of keys shares: a factor, or a partial result.
struct Roundings {
  std::vector<double> per_key;
  std::vector<double> per_segment;

  double compute_worst_case() const {
    double growth = 1;
    for (const double error : per_key) growth *= 1 + error;
    for (const double error : per_segment) growth *= 1 + error;
    return growth - 1;
  }

  Matrix compute_error(const Matrix& rounding_variance, const Matrix& segment_squares,
                       const Matrix& magnitude) const {
    Matrix variance = Matrix::Zero(segment_squares.rows(), segment_squares.cols());
    for (const double error : per_key) variance += error * error * rounding_variance;
    for (const double error : per_segment) variance += error * error * segment_squares;
    return (kSigmaLimit * (kRoundingVariance * variance).sqrt()).min(compute_worst_case() * magnitude);
  }
  Matrix compute_error(const Sums& sums, const Matrix& segment_squares) const {
    return compute_error(sums.rounding_variance, segment_squares, sums.magnitude);
  }
};

// A weight is rounded, then multiplied by its tile's rounded factor and rounded again. A warp's partial
// result is rounded, and so is a split's.
Roundings get_numerator_roundings(const Attention& attention) {
  const double roundoff = Precision(attention, attention.activation).relative;
  return {{Precision(attention, attention.probability_type).relative, roundoff},
          {roundoff, roundoff, roundoff}};
}

// Logit errors move the result only as far as a key's value differs from it.
Matrix compute_logit_error(const Sums& sums, const KeyErrors& errors, const Matrix& output) {
  const int64_t ones_column = output.cols() - 1;
  const Eigen::ArrayXd weights = sums.logit_squares.col(ones_column) + errors.sink_logit_variance;
  const Matrix variance =
      sums.logit_squares - 2 * output * sums.logit_cross + output.square().colwise() * weights;
  Matrix deviation = variance.max(0).sqrt();
  deviation.col(ones_column) = weights.sqrt();
  return kSigmaLimit * deviation;
}

// The error of the quotient, and of the denominator's logarithm.
Matrix compute_quotient_error(const Matrix& numerator, const Eigen::ArrayXd& denominator,
                              const Matrix& output) {
  Matrix error = numerator + output.abs().colwise() * denominator;
  error.rightCols(1) = denominator;
  return error;
}

}  // namespace

Matrix compute_inner_radius(const Block& block, const StoredCache& values, const Softmax& softmax) {
  // Covers the errors of `softmax` and of the products here.
  constexpr double kMargin = 0.99;
  const int64_t value_dim = block.attention.value_dim;
  const ProductPrecision precision = block.get_estimate_precision();
  Matrix squares = Matrix::Zero(block.count_rows(), value_dim);
  block.for_each_tile([&](Range tile, int64_t column) {
    add_product({softmax.weights.middleCols(column, tile.size()).square(), precision},
                {values.read_finite_rows(block.sequence, block.kv_head, tile).square(), precision}, squares);
  });
  // Each multiplicity is at least 1, the whole row is one segment, and Σp·|v| is at least √Σp²v² and |Σp·v|.
  const Matrix segment_squares = squares.max(softmax.result.leftCols(value_dim).square());
  return kMargin * get_numerator_roundings(block.attention)
                       .compute_error(squares, segment_squares, segment_squares.sqrt());
}

std::pair<ErrorBudget, ChannelErrors> compute_arithmetic_budget(const Block& block, const StoredCache& values,
                                                                const Softmax& exact,
                                                                const KeyErrors& errors) {
  const Attention& attention = block.attention;
  const int64_t ones_column = attention.value_dim;
  const Sums sums = sum_over_keys(block, values, exact, errors);
  const Matrix output = zero_nonfinite_values(exact.result);

  const Precision activation(attention, attention.activation);
  const double roundoff = activation.relative;
  const double probability_roundoff = Precision(attention, attention.probability_type).relative;
  const Roundings weight_roundings{{probability_roundoff, roundoff}, {roundoff}};
  const Roundings numerator_roundings = get_numerator_roundings(attention);
  // With one logit throughout, even the weights round by segments.
  const Roundings flat_row_roundings{{}, {probability_roundoff, roundoff, roundoff, roundoff, roundoff}};
  const Matrix tied = errors.tied_fraction.replicate(1, ones_column + 1);
  const Matrix numerator = numerator_roundings.compute_error(sums, sums.segment_squares)
                               .max(tied * flat_row_roundings.compute_error(sums, sums.segment_squares));
  // The denominator sums the weights as they are before or after their own roundings.
  const Eigen::ArrayXd denominator = weight_roundings.compute_error(sums, sums.tile_squares)
                                         .col(ones_column)
                                         .max(errors.tied_fraction * weight_roundings.compute_worst_case());

  // One weight's error moves all channels' magnitudes together as far as they hold like values.
  const Eigen::ArrayXd channel_correlation =
      zero_nonfinite_values(sums.common_variance /
                            sums.rounding_variance.leftCols(ones_column).rowwise().mean())
          .sqrt();

  const Matrix zeros = Matrix::Zero(block.count_rows(), ones_column + 1);
  ErrorBudget budget{compute_quotient_error(numerator, denominator, output), zeros,
                     compute_quotient_error(numerator.colwise() * channel_correlation, denominator, output)};
  const Matrix logit_errors = compute_logit_error(sums, errors, output);
  budget.add_row_shared(logit_errors);
  if (errors.rows_share_logit_errors) budget.aligned += logit_errors.colwise() * channel_correlation;
  const Matrix aligned = sums.aligned + sums.accumulation;
  budget.add_aligned(compute_quotient_error(aligned, aligned.col(ones_column), output));

  const ErrorBudget underflow = sums.underflow.make_error_budget(channel_correlation);
  for (const auto part : {&ErrorBudget::radius, &ErrorBudget::aligned, &ErrorBudget::row_shared})
    budget.*part += compute_quotient_error(underflow.*part, (underflow.*part).col(ones_column), output);

  // The reciprocal or logarithm, the last products, and partial results that are subnormal.
  Matrix epilogue_errors = 8 * kF32Ulp * output.abs() + 2 * activation.absolute;
  epilogue_errors.col(ones_column) = 8 * kF32Ulp * (1 + output.col(ones_column).abs());
  // Truncation biases every rounding in one direction. A sink or a scale may be applied to an already rounded
  // output.
  const double bias = attention.narrowing.may_truncate ? numerator_roundings.compute_worst_case() : 0;
  budget.add_aligned(
      epilogue_errors +
      compute_quotient_error(zeros, Eigen::ArrayXd::Constant(block.count_rows(), bias), output));
  if (!attention.sinks.empty() || attention.is_quantized())
    budget.radius.leftCols(ones_column) += roundoff * output.leftCols(ones_column).abs();

  // Even with underflow, the denominator keeps its largest weight, which is at least Σp².
  const Eigen::ArrayXd min_denominator =
      (1 - denominator - aligned.col(ones_column) - underflow.radius.col(ones_column))
          .max(exact.weights.square().rowwise().sum() / 2);
  budget.radius.colwise() /= min_denominator;

  ChannelErrors channels{
      .key_variance = get_weight_variance(attention) * sums.rounding_variance +
                      sums.underflow.get_variance() + (logit_errors / kSigmaLimit).square(),
      .partial_variance = 2 * kRoundingVariance * roundoff * roundoff * sums.segment_squares,
      .mean_square_value =
          zero_nonfinite_values(sums.weighted_squares.colwise() / sums.weighted_squares.col(ones_column)),
      .aligned = sums.aligned + underflow.aligned + roundoff * sums.correlated_sums,
      .accumulation = sums.accumulation,
      .accumulation_rate = sums.accumulation_rate};
  channels.aligned.leftCols(ones_column) += epilogue_errors.leftCols(ones_column);
  return {std::move(budget), std::move(channels)};
}

}  // namespace lanecheck::attention_oracle
