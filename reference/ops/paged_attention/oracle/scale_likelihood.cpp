#include "reference/ops/paged_attention/oracle/scale_likelihood.h"

#include <fmt/format.h>

#include <Eigen/Cholesky>
#include <cmath>
#include <numeric>

#include "reference/numerics/rows.h"
#include "reference/ops/paged_attention/oracle/precision.h"
#include "reference/ops/paged_attention/oracle/prologue.h"

namespace lanecheck::attention_oracle {
namespace {

constexpr int64_t kScaleFactorCount = 41;
constexpr int kNoiseLevelCount = 5;

// Index 0 is the right scale. The others are off by 2.5 to 22 times the activation type's roundoff.
double get_scale_factor(const Attention& attention, int64_t index) {
  if (index == 0) return 1;
  const int64_t step = (index - 1) / 2;
  const double error = 2.5 * Precision(attention, attention.activation).relative * std::pow(1.12, step);
  return index % 2 == 0 ? 1 + error : 1 - error;
}

// A normal distribution with independent noise in each channel, plus noise along a few directions.
class LowRankNormal {
 public:
  // Both the rows of `directions` and the residuals are in units of each channel's standard deviation.
  explicit LowRankNormal(const Matrix& directions) : directions_(directions) {
    Matrix gram = multiply_by_transpose(directions, directions);
    gram.matrix().diagonal().array() += 1;
    cholesky_.compute(gram.matrix());
  }

  // Of each row of `residuals`, without the constant term.
  Eigen::ArrayXd compute_log_density(const Matrix& residuals) const {
    Eigen::MatrixXd coordinates = multiply_by_transpose(directions_, residuals).matrix();
    cholesky_.matrixL().solveInPlace(coordinates);
    return (coordinates.array().square().colwise().sum().transpose() - residuals.square().rowwise().sum()) /
               2 -
           cholesky_.matrixLLT().diagonal().array().log().sum();
  }

 private:
  Matrix directions_;
  Eigen::LLT<Eigen::MatrixXd> cholesky_;
};

// A row of attention in which only the keys of the largest weights depend on the query.
struct PeakedRow {
  const Attention& attention;
  Matrix keys;
  Matrix values;
  Matrix weights;  // one row
  double log_denominator;
  double fixed_weight;  // of the other keys and the sink
  Matrix fixed_output;

  // Rounded to the activation type, with a row for each scale factor.
  Matrix predict_outputs(const Matrix& query, int64_t factor_count) const {
    const Matrix dots = multiply_by_transpose(query, keys);
    Matrix new_weights(factor_count, keys.rows());
    Eigen::ArrayXd fixed_fractions(factor_count);
    for (int64_t index = 0; index < factor_count; ++index) {
      const double factor = get_scale_factor(attention, index);
      new_weights.row(index) = dots.unaryExpr(
          [&](double dot) { return std::exp(compute_logit(attention, factor * dot) - log_denominator); });
      // The other keys keep their share, and the sink its logit.
      fixed_fractions[index] = attention.sinks.empty() ? new_weights.row(index).sum() / weights.sum() : 1;
    }
    Matrix outputs = multiply_matrices(new_weights, values) +
                     fixed_output.replicate(factor_count, 1).colwise() * fixed_fractions;
    outputs.colwise() /= new_weights.rowwise().sum() + fixed_weight * fixed_fractions;
    FloatMatrix rounded = outputs.cast<float>();
    round_row(attention.activation, rounded.data(), rounded.size());
    return rounded.cast<double>();
  }
};

std::optional<PeakedRow> make_peaked_row(const BlockAnalysis& analysis, int64_t row) {
  constexpr int64_t kMaxKeyCount = 24;
  constexpr double kMaxOtherWeight = 1e-3;
  const Block& block = analysis.block;
  const int64_t value_dim = block.attention.value_dim;
  const auto weights = analysis.exact.weights.row(row);
  const int64_t count = std::min<int64_t>(kMaxKeyCount, (weights > 0).count());
  if (count == 0 || !std::isfinite(analysis.exact.result.row(row).sum())) return std::nullopt;
  std::vector<int64_t> columns(weights.size());
  std::iota(columns.begin(), columns.end(), 0);
  std::ranges::partial_sort(columns, columns.begin() + count, std::greater(),
                            [&](int64_t j) { return weights[j]; });

  Matrix keys(count, block.attention.head_dim);
  Matrix values(count, value_dim);
  Matrix top_weights(1, count);
  for (int64_t i = 0; i < count; ++i) {
    const Range position{block.keys.begin + columns[i], block.keys.begin + columns[i] + 1};
    keys.row(i) = analysis.keys.read_rows(block.sequence, block.kv_head, position);
    values.row(i) = analysis.values.read_rows(block.sequence, block.kv_head, position);
    top_weights(0, i) = weights[columns[i]];
  }
  if (weights.sum() - top_weights.sum() > kMaxOtherWeight) return std::nullopt;
  return PeakedRow{block.attention,
                   keys,
                   values,
                   top_weights,
                   analysis.exact.result(row, value_dim),
                   std::max(1 - top_weights.sum(), 0.0),
                   analysis.exact.result.row(row).head(value_dim) - multiply_matrices(top_weights, values)};
}

}  // namespace

void ScaleLikelihood::accumulate_terms(const ScaleLikelihood& other) {
  if (by_variant.size() == 0) {
    *this = other;
  } else if (other.by_variant.size() > 0) {
    by_variant += other.by_variant;
    by_noise_level += other.by_noise_level;
  }
}

ScaleLikelihood compute_scale_likelihood(const BlockAnalysis& analysis, const Matrix& actual, int64_t row) {
  // An error in f32 moves a channel across a rounding boundary in a few rows of a hundred.
  constexpr double kOutlierProbability = 0.05;
  constexpr int kOutlierNoiseLevel = 2;
  const Block& block = analysis.block;
  const Attention& attention = block.attention;
  if ((!attention.q_norm_weight && attention.rotary.pair_count == 0) || attention.has_declared_arithmetic() ||
      attention.has_logit_bias())
    return {};
  const std::optional<PeakedRow> peaked = make_peaked_row(analysis, row);
  if (!peaked) return {};

  const int64_t value_dim = attention.value_dim;
  const int64_t key_count = peaked->keys.rows();
  const Matrix output = analysis.exact.result.row(row).head(value_dim);
  const Matrix inverse_deviation =
      (compute_channel_variance(analysis).row(row) + peaked->fixed_output.square() / 16 +
       analysis.channel_errors.aligned.row(row).head(value_dim).square())
          .rsqrt();
  const auto compute_residuals = [&](const Matrix& query, int64_t factor_count) -> Matrix {
    return (peaked->predict_outputs(query, factor_count).rowwise() - actual.row(row)).rowwise() *
           inverse_deviation.row(0);
  };

  // Level 0 has only the probabilities' roundings, and each further one triples the noise in the logits.
  std::vector<LowRankNormal> distributions;
  const double rounding_deviation = std::sqrt(get_weight_variance(attention));
  for (int level = 0; level < kNoiseLevelCount; ++level) {
    Matrix directions(key_count + 1, value_dim);
    directions.topRows(key_count) = (peaked->values.rowwise() - output.row(0)).colwise() *
                                    (std::pow(3, level) * peaked->weights.row(0).transpose());
    directions.row(key_count) = output;
    distributions.emplace_back(
        Matrix(rounding_deviation * (directions.rowwise() * inverse_deviation.row(0))));
  }

  const Matrix variants =
      make_query_variants(attention, block.sequence, block.get_token(row), block.get_head(row));
  ScaleLikelihood likelihood{Matrix(variants.rows(), kScaleFactorCount), Matrix(1, kNoiseLevelCount)};
  for (int64_t variant = 0; variant < variants.rows(); ++variant) {
    const Matrix residuals = compute_residuals(variants.row(variant), kScaleFactorCount);
    likelihood.by_variant.row(variant) =
        (distributions[0].compute_log_density(residuals) + std::log(1 - kOutlierProbability))
            .max(distributions[kOutlierNoiseLevel].compute_log_density(residuals) +
                 std::log(kOutlierProbability))
            .transpose();
  }
  const Matrix residual = compute_residuals(analysis.queries.row(row), 1);
  for (int level = 0; level < kNoiseLevelCount; ++level)
    likelihood.by_noise_level(0, level) = distributions[level].compute_log_density(residual)[0];
  return std::isfinite(likelihood.by_variant.sum() + likelihood.by_noise_level.sum()) ? likelihood
                                                                                      : ScaleLikelihood{};
}

TestSummary test_scale_likelihood(const Attention& attention, const ScaleLikelihood& likelihood) {
  // By Markov's inequality, a likelihood ratio exceeds r with a probability below 1 / r.
  constexpr double kMinLikelihoodRatio = 1e5;
  if (likelihood.by_variant.size() == 0) return {};
  const Matrix wrong_scales = likelihood.by_variant.rightCols(kScaleFactorCount - 1);
  Eigen::Index variant = 0;
  Eigen::Index column = 0;
  const double best = wrong_scales.maxCoeff(&variant, &column);
  const double log_ratio =
      best + std::log((wrong_scales - best).exp().mean()) -
      std::max(likelihood.by_variant.col(0).maxCoeff(), likelihood.by_noise_level.maxCoeff());
  TestSummary summary{std::max(log_ratio / std::log(kMinLikelihoodRatio), 0.0)};
  if (summary.limit_used > 1) {
    summary.failure = fmt::format(
        "written elements are biased; in all rows, the closest fit is that scale is multiplied by {:.3f}",
        get_scale_factor(attention, column + 1));
  }
  return summary;
}

}  // namespace lanecheck::attention_oracle
