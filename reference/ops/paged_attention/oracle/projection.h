#pragma once

#include <array>

#include "reference/ops/paged_attention/oracle/error_budget.h"

// Projects a row's error onto the directions in which faults move it. See docs/attention_bound.md.
namespace lanecheck::attention_oracle {

// Amplitude 1 is a relative change of 1, one ulp toward zero, or one whole key.
enum class Direction {
  output_factor,
  scale,
  truncation,
  first_key_lost,
  last_key_lost,
  key_added_before,
  key_added_after,
  selected_key_lost,  // the key of a block whose loss would explain the most error
  residual,           // the row's own error, for the test of its energy
};
inline constexpr size_t kDirectionCount = 9;

// Weighted sums over one row's channels. The fault's estimated amplitude is error / signal. Rows are scaled
// by their precision, so that a group's estimate is the quotient of its sums.
struct Projection {
  double signal = 0;  // 0 if the row carries no information on this direction
  double error = 0;

  // The range of `error` that the allowed arithmetic may give to every row alike.
  double min_bias = 0;
  double max_bias = 0;

  // Two upper estimates of the variance of roundings: from the the allowed arithmetic, and from the residual.
  double model_variance = 0;
  double residual_variance = 0;

  double shared_deviation = 0;  // of noise that rows may share
  double max_row_factor = 0;    // the largest effect of a rounded factor that all of the row's keys share

  std::array<float, kProbeCount> query_noise{};  // samples of the effect of the query's roundings
};

struct RowProjections {
  std::array<Projection, kDirectionCount> projections{};
  float max_logit = 0;
  int64_t block_index = 0;
  int64_t selected_key = 0;
};

// All that the oracle has computed for one block.
struct BlockAnalysis {
  const Block& block;
  const Matrix& queries;
  const StoredCache& keys;
  const StoredCache& values;
  const Softmax& exact;
  const KeyErrors& key_errors;
  const ChannelErrors& channel_errors;
  const OperandEffects& operand_effects;
};

// The variance of the roundings that are independent between channels, the final store included.
Matrix compute_channel_variance(const BlockAnalysis& analysis);

// `actual` is the observed output, with D channels for each row of the block.
std::vector<RowProjections> project_errors(const BlockAnalysis& analysis, const Matrix& actual);

}  // namespace lanecheck::attention_oracle
