#include "reference/ops/paged_attention/oracle/formula.h"

#include <cmath>

#include "reference/ops/paged_attention/oracle/vector_math.h"

namespace lanecheck::attention_oracle {
namespace {

// Hides the positions that a row's causal limit, window or masks exclude, and adds the biases.
void apply_masks(const Block& block, int64_t row, Eigen::Ref<Matrix> logits) {
  const Attention& attention = block.attention;
  const int64_t query_column = block.sequence.get_position(block.get_token(row)) - block.keys.begin;
  const int64_t begin =
      attention.window > 0 ? std::clamp<int64_t>(query_column + 1 - attention.window, 0, logits.cols()) : 0;
  const int64_t end =
      attention.is_causal ? std::clamp<int64_t>(query_column + 1, begin, logits.cols()) : logits.cols();
  logits.leftCols(begin) = -INFINITY;
  logits.rightCols(logits.cols() - end) = -INFINITY;
  for (int64_t column = begin; attention.has_logit_bias() && column < end; ++column) {
    const double bias = block.get_bias(row, block.keys.begin + column);
    logits(0, column) = bias == -INFINITY ? bias : logits(0, column) + bias;
  }
}

Matrix compute_logits(const Block& block, const Matrix& dots) {
  const Attention& attention = block.attention;
  Matrix logits = attention.softcap > 0
                      ? Matrix(dots.unaryExpr([&](double dot) { return compute_logit(attention, dot); }))
                      : Matrix(double{attention.scale} * dots);
  for (int64_t row = 0; row < logits.rows(); ++row) apply_masks(block, row, logits.middleRows(row, 1));
  for (int64_t position = block.keys.begin; position < block.keys.end; ++position) {
    if (attention.get_slot(block.sequence, position) < 0) logits.col(position - block.keys.begin) = -INFINITY;
  }
  return logits;
}

// A masked position adds nothing, even if its value is NaN or infinite.
void add_visible_values(const MatrixView& logits, const MatrixView& weights, const Matrix& values,
                        Eigen::Ref<Matrix> sum) {
  for (int64_t row = 0; row < weights.rows(); ++row) {
    for (int64_t j = 0; j < weights.cols(); ++j) {
      if (logits(row, j) != -INFINITY) sum.row(row) += weights(row, j) * values.row(j);
    }
  }
}

}  // namespace

double Block::get_sink(int64_t row) const {
  return attention.sinks.empty() ? -INFINITY : attention.sinks[get_head(row)];
}

double compute_logit(const Attention& attention, double dot) {
  const double logit = attention.scale * dot;
  return attention.softcap > 0 ? attention.softcap * std::tanh(logit / attention.softcap) : logit;
}

Matrix compute_dot_products(const Block& block, const Matrix& queries, const StoredCache& keys,
                            ProductPrecision precision) {
  const Factor query_factor(queries, precision);
  Matrix dots(queries.rows(), block.keys.size());
  block.for_each_tile([&](Range tile, int64_t column) {
    multiply_by_transpose(query_factor, {keys.read_rows(block.sequence, block.kv_head, tile), precision},
                          dots.middleCols(column, tile.size()));
  });
  return dots;
}

Softmax compute_softmax(const Block& block, Matrix dots) {
  const int64_t value_dim = block.attention.value_dim;
  Softmax softmax{{},
                  compute_logits(block, dots),
                  Matrix(dots.rows(), dots.cols()),
                  Matrix::Zero(dots.rows(), value_dim + 1)};
  softmax.dots = std::move(dots);
  for (int64_t row = 0; row < softmax.logits.rows(); ++row) {
    const std::span<const double> logits(softmax.logits.row(row).data(), softmax.logits.cols());
    auto weights = softmax.weights.row(row);
    // Starting from a finite number gives zeros for a row with nothing visible.
    const double max_logit =
        find_maximum(logits, std::max(block.get_sink(row), std::numeric_limits<double>::lowest()));
    exponentiate_differences(logits, max_logit, weights.data());
    const double denominator = weights.sum() + std::exp(block.get_sink(row) - max_logit);
    if (denominator != 0) weights *= 1 / denominator;
    softmax.result(row, value_dim) = max_logit + std::log(denominator);
  }
  return softmax;
}

Softmax compute_attention(const Block& block, const Matrix& queries, const StoredCache& keys,
                          const StoredCache& values, ProductPrecision precision) {
  Softmax softmax = compute_softmax(block, compute_dot_products(block, queries, keys, precision));
  auto output = softmax.result.leftCols(block.attention.value_dim);
  block.for_each_tile([&](Range tile, int64_t column) {
    const Matrix tile_values = values.read_rows(block.sequence, block.kv_head, tile);
    const auto weights = softmax.weights.middleCols(column, tile.size());
    if (has_nonfinite_values(tile_values)) {
      add_visible_values(softmax.logits.middleCols(column, tile.size()), weights, tile_values, output);
    } else {
      add_product({weights, precision}, {tile_values, precision}, output);
    }
  });
  return softmax;
}

}  // namespace lanecheck::attention_oracle
