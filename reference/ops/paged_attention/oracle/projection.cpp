#include "reference/ops/paged_attention/oracle/projection.h"

#include <cmath>
#include <numbers>
#include <tuple>
#include <utility>

#include "reference/numerics/vector_clones.h"
#include "reference/ops/paged_attention/oracle/precision.h"
#include "reference/ops/paged_attention/oracle/segment_squares.h"

namespace lanecheck::attention_oracle {
namespace {

// The largest number of a row's channels that hold one magnitude, and so make one rounding error.
double count_duplicate_channels(const MatrixView& row) {
  std::vector<float> magnitudes;
  for (const double value : row.row(0)) {
    if (value != 0) magnitudes.push_back(static_cast<float>(std::abs(value)));
  }
  std::ranges::sort(magnitudes);
  int max_count = 1;
  int count = 1;
  for (size_t i = 1; i < magnitudes.size(); ++i) {
    count = magnitudes[i] == magnitudes[i - 1] ? count + 1 : 1;
    max_count = std::max(max_count, count);
  }
  return max_count;
}

// Sums over the keys of a variance times t², where t is a key's value projected on a direction. In the
// centered sums the projected output is subtracted from t, as it is if the denominator shares the error.
struct KeySums {
  double rounding = 0;
  double centered_rounding = 0;
  double tied = 0;
  double centered_tied = 0;
  double centered_logit = 0;
  double centered_segment = 0;

  // The accumulator's projection, and the sum of its magnitude over the keys from either end.
  double accumulator = 0;
  double forward_magnitude = 0;
  double backward_magnitude = 0;
};

// One row's part of a tile. Each array has an element for each key.
struct TileKeys {
  int64_t count;
  const double* weights;
  const double* rounding_variance;
  const double* tied_variance;
  const double* logit_variance;
};

// Adds a tile's variances to `sums`, and returns Σ weight·t. `projected` holds each t, and `output` is
// projected too.
LANECHECK_VECTOR_CLONES double add_key_terms(TileKeys keys, const double* projected, double output,
                                             KeySums& sums) {
  double weighted_sum = 0;
  double rounding = 0;
  double centered_rounding = 0;
  double tied = 0;
  double centered_tied = 0;
  double centered_logit = 0;
#pragma omp simd reduction(+ : weighted_sum, rounding, centered_rounding, tied, centered_tied, centered_logit)
  for (int64_t j = 0; j < keys.count; ++j) {
    const double square = projected[j] * projected[j];
    const double centered_square = (projected[j] - output) * (projected[j] - output);
    weighted_sum += keys.weights[j] * projected[j];
    rounding += keys.rounding_variance[j] * square;
    centered_rounding += keys.rounding_variance[j] * centered_square;
    tied += keys.tied_variance[j] * square;
    centered_tied += keys.tied_variance[j] * centered_square;
    centered_logit += keys.logit_variance[j] * centered_square;
  }
  sums.rounding += rounding;
  sums.centered_rounding += centered_rounding;
  sums.tied += tied;
  sums.centered_tied += centered_tied;
  sums.centered_logit += centered_logit;
  return weighted_sum;
}

class Projector {
 public:
  Projector(const BlockAnalysis& analysis, const Matrix& actual)
      : analysis_(analysis),
        block_(analysis.block),
        attention_(block_.attention),
        value_dim_(attention_.value_dim),
        precision_(block_.get_estimate_precision()),
        roundoff_(Precision(attention_, attention_.activation).relative),
        probability_roundoff_(Precision(attention_, attention_.probability_type).relative),
        output_(zero_nonfinite_values(analysis.exact.result.leftCols(value_dim_))),
        error_(zero_nonfinite_values(actual - analysis.exact.result.leftCols(value_dim_))),
        channel_variance_(compute_channel_variance(analysis)),
        inverse_variance_(zero_nonfinite_values(
            1 / (channel_variance_ + analysis.channel_errors.key_variance.leftCols(value_dim_) +
                 analysis.channel_errors.aligned.leftCols(value_dim_).square()))) {}

  std::vector<RowProjections> project_rows() const {
    const int64_t selected_key = select_key();
    std::vector<Direction> directions;
    Matrix changes(kDirectionCount * block_.count_rows(), value_dim_);
    for (size_t index = 0; index < kDirectionCount; ++index) {
      const Matrix change =
          zero_nonfinite_values(compute_change(static_cast<Direction>(index), selected_key));
      if ((change == 0).all()) continue;
      changes.middleRows(std::ssize(directions) * block_.count_rows(), block_.count_rows()) = change;
      directions.push_back(static_cast<Direction>(index));
    }
    const int64_t count = std::ssize(directions) * block_.count_rows();
    const Matrix weights = changes.topRows(count) * inverse_variance_.replicate(std::ssize(directions), 1);
    const std::vector<KeySums> sums = sum_projected_keys(weights);

    std::vector<RowProjections> rows(block_.count_rows());
    for (int64_t row = 0; row < block_.count_rows(); ++row) {
      if (!std::isfinite(analysis_.exact.result.row(row).sum())) continue;
      rows[row].max_logit = static_cast<float>(analysis_.exact.logits.row(row).maxCoeff());
      rows[row].selected_key = selected_key;
      const RowStatistics statistics = compute_row_statistics(row);
      for (int64_t index = row; index < count; index += block_.count_rows()) {
        rows[row].projections[std::to_underlying(directions[index / block_.count_rows()])] =
            make_projection(row, statistics, changes.row(index), weights.row(index), sums[index]);
      }
    }
    return rows;
  }

 private:
  struct RowStatistics {
    double duplicate_channel_count;
    double effective_key_count;  // of independent rounding errors
    double logit_variance;       // averaged over the keys by weight
  };

  Matrix read_values(Range positions) const {
    return analysis_.values.read_finite_rows(block_.sequence, block_.kv_head, positions);
  }

  // By the gain in log-likelihood from removing the key or counting it twice.
  int64_t select_key() const {
    const Matrix& weights = analysis_.exact.weights;
    const Matrix weighted_error = error_ * inverse_variance_;
    const Eigen::ArrayXd output_term = (weighted_error * output_).rowwise().sum();
    const Eigen::ArrayXd key_information =
        (analysis_.channel_errors.mean_square_value.leftCols(value_dim_) * inverse_variance_).rowwise().sum();
    const Factor error_factor(weighted_error, precision_);
    int64_t best_position = block_.keys.begin;
    double best_gain = -INFINITY;
    block_.for_each_tile([&](Range tile, int64_t column) {
      const Matrix tile_weights = zero_nonfinite_values(weights.middleCols(column, tile.size()));
      const Matrix scores = multiply_by_transpose(error_factor, {read_values(tile), precision_});
      Matrix linear_terms = Matrix::Zero(1, tile.size());
      Matrix square_terms = linear_terms;
      for (int64_t row = 0; row < scores.rows(); ++row) {
        linear_terms.row(0) += tile_weights.row(row) * (scores.row(row) - output_term[row]);
        square_terms.row(0) += tile_weights.row(row).square() * key_information[row];
      }
      const Matrix gains = linear_terms.abs() - square_terms / 2;
      for (int64_t j = 0; j < tile.size(); ++j) {
        if (gains(0, j) > best_gain)
          std::tie(best_gain, best_position) = std::pair(gains(0, j), tile.begin + j);
      }
    });
    return best_position;
  }

  // The change of the output when the key at get_position(visible keys) is removed or added.
  template <class GetPosition>
  Matrix compute_key_change(bool is_added, GetPosition get_position) const {
    constexpr double kMaxRemovedWeight = 0.999;
    const Sequence& sequence = block_.sequence;
    const int64_t group = attention_.get_group_size();
    Matrix change = Matrix::Zero(block_.count_rows(), value_dim_);
    for (int64_t first_row = 0; first_row < block_.count_rows(); first_row += group) {
      const Range visible = attention_.get_visible_range(sequence, block_.get_token(first_row));
      const int64_t position = get_position(visible);
      if (visible.size() <= 0 || position < 0 ||
          position >= std::ssize(sequence.pages) * attention_.block_size ||
          attention_.get_slot(sequence, position) < 0)
        continue;
      const Matrix value = analysis_.values.read_rows(sequence, block_.kv_head, {position, position + 1});
      const Matrix key =
          is_added ? analysis_.keys.read_rows(sequence, block_.kv_head, {position, position + 1}) : Matrix();
      for (int64_t row = first_row; row < first_row + group; ++row) {
        double fraction = 0;
        if (is_added) {
          const double logit = compute_logit(attention_, (analysis_.queries.row(row) * key).sum()) +
                               block_.get_bias(row, position);
          fraction = 1 / (1 + std::exp(analysis_.exact.result(row, value_dim_) - logit));
        } else {
          const double weight = analysis_.exact.weights(row, position - block_.keys.begin);
          fraction = weight < kMaxRemovedWeight ? -weight / (1 - weight) : 0;
        }
        change.row(row) = fraction * (value - output_.row(row));
      }
    }
    return change;
  }

  Matrix compute_change(Direction direction, int64_t selected_key) const {
    switch (direction) {
      case Direction::output_factor:
        return output_;
      case Direction::scale:
        return analysis_.operand_effects.scale_derivative.leftCols(value_dim_);
      case Direction::truncation:
        if (attention_.narrowing.may_truncate) return Matrix::Zero(block_.count_rows(), value_dim_);
        return -output_.sign() *
               output_.unaryExpr([&](double x) { return get_ulp(attention_.activation, x); });
      case Direction::first_key_lost:
        return compute_key_change(false, [](Range visible) { return visible.begin; });
      case Direction::last_key_lost:
        return compute_key_change(false, [](Range visible) { return visible.end - 1; });
      case Direction::key_added_before:
        return compute_key_change(true, [](Range visible) { return visible.begin - 1; });
      case Direction::key_added_after:
        return compute_key_change(true, [](Range visible) { return visible.end; });
      case Direction::selected_key_lost:
        return compute_key_change(false, [=](Range) { return selected_key; });
      case Direction::residual:
        return error_;
    }
    std::unreachable();
  }

  std::vector<KeySums> sum_projected_keys(const Matrix& channel_weights) const {
    // Up to this many keys share a logit by chance, and then only in one row.
    constexpr double kMaxChanceTies = 4;
    const KeyErrors& errors = analysis_.key_errors;
    const int64_t count = channel_weights.rows();
    std::vector<KeySums> sums(count);
    if (count == 0) return sums;
    const Eigen::ArrayXd outputs =
        (channel_weights * output_.replicate(count / block_.count_rows(), 1)).rowwise().sum();
    const Factor weight_factor(channel_weights, precision_);
    SegmentSquares segments(Matrix::Zero(count, 1));
    block_.for_each_tile([&](Range tile, int64_t column) {
      const auto get_tile = [&](const Matrix& matrix) { return matrix.middleCols(column, tile.size()); };
      const Matrix weights = get_tile(analysis_.exact.weights);
      const Eigen::ArrayXd tile_weights = weights.rowwise().sum();
      Matrix rounding = get_weight_variance(attention_) * get_tile(errors.rounding_variance);
      if (errors.underflow.variance.size() > 0) rounding += get_tile(errors.underflow.variance);
      const Matrix tied = (get_tile(errors.rounding_variance) - kMaxChanceTies * weights.square()).max(0);
      const Matrix logit_variance = get_tile(errors.logit_variance);
      const Matrix projected = multiply_by_transpose(weight_factor, {read_values(tile), precision_});

      Matrix centered_sums(count, 1);
      for (int64_t index = 0; index < count; ++index) {
        const int64_t row = index % block_.count_rows();
        KeySums& sum = sums[index];
        const TileKeys keys{tile.size(), &weights(row, 0), &rounding(row, 0), &tied(row, 0),
                            &logit_variance(row, 0)};
        const double tile_sum = add_key_terms(keys, &projected(index, 0), outputs[index], sum);
        centered_sums(index, 0) = tile_sum - tile_weights[row] * outputs[index];
        const auto key_count = static_cast<double>(tile.size());
        sum.backward_magnitude += key_count * std::abs(outputs[index] - sum.accumulator);
        sum.accumulator += tile_sum;
        sum.forward_magnitude += key_count * std::abs(sum.accumulator);
      }
      segments.add_tile(std::move(centered_sums));
    });
    const Matrix segment_squares = segments.compute_maximum();
    for (int64_t index = 0; index < count; ++index) sums[index].centered_segment = segment_squares(index, 0);
    return sums;
  }

  RowStatistics compute_row_statistics(int64_t row) const {
    const auto variances = analysis_.key_errors.rounding_variance.row(row);
    double logit_variance = analysis_.key_errors.logit_variance.row(row).sum() / variances.sum();
    for (const Matrix& probe : analysis_.operand_effects.query_probes)
      logit_variance += std::pow(probe(row, value_dim_), 2) / kProbeCount;
    return {count_duplicate_channels(output_.row(row)),
            std::pow(variances.sum(), 2) / variances.square().sum(), logit_variance};
  }

  // As a fraction of the worst case. A term that spans many steps of the accumulator loses half a step on
  // average. That fails for tied weights, and beside dominant ones, where a term may be below one step.
  double estimate_mean_truncation_loss(int64_t row) const {
    constexpr double kMaxWeightConcentration = 8;  // L·Σp², which is e for unit-normal logits
    const auto weights = analysis_.exact.weights.row(row);
    const double concentration = static_cast<double>(weights.size()) * weights.square().sum();
    if (!(concentration <= kMaxWeightConcentration)) return 1;
    return (1 + analysis_.key_errors.tied_fraction[row]) / 2;
  }

  // Sets the range of the errors that can have one sign in every row.
  void set_bias(int64_t row, const RowStatistics& statistics, const MatrixView& weights, const KeySums& sums,
                Projection& projection) const {
    // Probabilities, two partial results and the output; each loses 0.72·2⁻⁸ of its value on average.
    constexpr double kMaxTruncationLoss = 4 * 0x1p-9 / std::numbers::ln2;
    const ChannelErrors& errors = analysis_.channel_errors;
    const OperandEffects& effects = analysis_.operand_effects;
    const auto project_change = [&](const Matrix& change) {
      return (weights * change.row(row).head(value_dim_)).sum();
    };
    const double output = project_change(output_);
    const double tied_fraction = analysis_.key_errors.tied_fraction[row];

    double bias = (weights.abs() * errors.aligned.row(row).head(value_dim_)).sum() +
                  errors.aligned(row, value_dim_) * std::abs(output);
    bias += (probability_roundoff_ + roundoff_) * (std::sqrt(std::max(sums.tied, sums.centered_tied)) +
                                                   std::max(2 * tied_fraction - 1, 0.0) * std::abs(output));

    // Truncating accumulators shrink numerator and denominator, which cancels. Repeated terms need not.
    const double numerator =
        errors.accumulation_rate[row] * std::max(sums.forward_magnitude, sums.backward_magnitude);
    const double denominator =
        errors.accumulation(row, value_dim_) * estimate_mean_truncation_loss(row) * std::abs(output);
    bias += std::max(numerator, denominator) + tied_fraction * std::min(numerator, denominator);

    // Noise in the logits flattens the softmax on average, as a smaller scale does.
    double scale_error = get_logit_scale_error(attention_) + statistics.logit_variance / 2;
    if (attention_.narrowing.may_truncate && (!effects.query_probes.empty() || attention_.is_quantized()))
      scale_error += 2 * roundoff_;
    bias += scale_error * std::abs(project_change(effects.scale_derivative));

    projection.min_bias = -bias;
    projection.max_bias = bias;
    const auto add_optional_change = [&](double change) {
      (change < 0 ? projection.min_bias : projection.max_bias) += change;
    };
    for (const Matrix& change : effects.dequantization) add_optional_change(project_change(change));
    if (attention_.narrowing.may_truncate) add_optional_change(-kMaxTruncationLoss * output);

    const double nearest_roundoff = get_ulp(attention_.activation, 1) / 2;
    projection.max_row_factor = nearest_roundoff * std::abs(output);
    if (!effects.query_probes.empty())
      projection.max_row_factor += 2 * nearest_roundoff * std::abs(project_change(effects.scale_derivative));
  }

  void set_variances(int64_t row, const RowStatistics& statistics, const MatrixView& weights,
                     const KeySums& sums, Projection& projection) const {
    // The residual shows the size of the keys' errors only if many keys contribute.
    constexpr double kMinKeyCount = 16;
    const ChannelErrors& errors = analysis_.channel_errors;
    const KeyErrors& key_errors = analysis_.key_errors;
    const auto sum_independent = [&](const auto& variance) { return (weights.square() * variance).sum(); };

    const double output = (weights * output_.row(row)).sum();
    const double logits = sums.centered_logit + key_errors.sink_logit_variance[row] * output * output;
    if (key_errors.rows_share_logit_errors) projection.shared_deviation = std::sqrt(logits);
    const double keys = std::max(sums.rounding, sums.centered_rounding) + logits;
    const double segments =
        sums.centered_segment * (kRoundingVariance * roundoff_ * roundoff_ +
                                 key_errors.tied_fraction[row] * get_weight_variance(attention_));
    // `accumulation` is a worst case, of which set_bias() covers the part that is linear in the accumulator.
    const double channels = sum_independent(channel_variance_.row(row) +
                                            errors.accumulation.row(row).head(value_dim_).square() / 3);
    projection.model_variance = keys + segments + statistics.duplicate_channel_count * channels;

    const double correlated_variance =
        std::max(keys - sum_independent(errors.key_variance.row(row).head(value_dim_)), 0.0) +
        keys * std::min(kMinKeyCount / statistics.effective_key_count, 1.0);
    projection.residual_variance =
        statistics.duplicate_channel_count * sum_independent(error_.row(row).square()) + correlated_variance +
        segments;

    const std::vector<Matrix>& probes = analysis_.operand_effects.query_probes;
    for (size_t probe = 0; probe < probes.size(); ++probe)
      projection.query_noise[probe] =
          static_cast<float>((weights * probes[probe].row(row).head(value_dim_)).sum());
  }

  Projection make_projection(int64_t row, const RowStatistics& statistics, const MatrixView& change,
                             const MatrixView& weights, const KeySums& sums) const {
    Projection projection{.signal = (weights * change).sum(), .error = (weights * error_.row(row)).sum()};
    // A key of negligible weight cannot move the output, and its query noise would underflow in float.
    constexpr double kMinSignal = 1e-24;
    if (projection.signal < kMinSignal) return {};
    set_bias(row, statistics, weights, sums, projection);
    set_variances(row, statistics, weights, sums, projection);

    // The row's weight must not depend on the observed error.
    double variance = projection.model_variance + kRoundingVariance * std::pow(projection.max_row_factor, 2) +
                      std::pow((projection.max_bias - projection.min_bias) / 2, 2);
    for (const double noise : projection.query_noise) variance += noise * noise / kProbeCount;
    const double precision = projection.signal / variance;
    if (!std::isfinite(precision + variance + projection.error + projection.residual_variance)) return {};
    for (double* term : {&projection.signal, &projection.error, &projection.min_bias, &projection.max_bias,
                         &projection.shared_deviation, &projection.max_row_factor})
      *term *= precision;
    projection.model_variance *= precision * precision;
    projection.residual_variance *= precision * precision;
    for (float& noise : projection.query_noise) noise = static_cast<float>(noise * precision);
    return projection;
  }

  const BlockAnalysis& analysis_;
  const Block& block_;
  const Attention& attention_;
  int64_t value_dim_;
  ProductPrecision precision_;
  double roundoff_;
  double probability_roundoff_;
  Matrix output_;
  Matrix error_;
  Matrix channel_variance_;
  Matrix inverse_variance_;
};

}  // namespace

Matrix compute_channel_variance(const BlockAnalysis& analysis) {
  const Attention& attention = analysis.block.attention;
  const double store_count = !attention.sinks.empty() || attention.is_quantized() ? 2 : 1;
  const Matrix ulps =
      zero_nonfinite_values(analysis.exact.result.leftCols(attention.value_dim)).unaryExpr([&](double x) {
        return get_ulp(attention.activation, x);
      });
  return analysis.channel_errors.partial_variance.leftCols(attention.value_dim) +
         store_count / 12 * ulps.square();
}

std::vector<RowProjections> project_errors(const BlockAnalysis& analysis, const Matrix& actual) {
  if (analysis.block.keys.size() <= 0) return std::vector<RowProjections>(analysis.block.count_rows());
  return Projector(analysis, actual).project_rows();
}

}  // namespace lanecheck::attention_oracle
