#pragma once

#include "reference/ops/paged_attention/oracle/key_errors.h"

// The maximum error of a block's result under the allowed arithmetic. docs/attention_bound.md derives each
// term.
namespace lanecheck::attention_oracle {

// A sum of independent errors exceeds this many standard deviations about once in 10^9.
inline constexpr double kSigmaLimit = 6.5;

// Each member is shaped as Softmax::result.
struct ErrorBudget {
  Matrix radius;
  Matrix aligned;     // the part of the radius that may have one sign in every row
  Matrix row_shared;  // the part that a row's channels may share, but that differs between rows

  void add_aligned(const Matrix& error) {
    radius += error;
    aligned += error;
  }
  void add_row_shared(const Matrix& error) {
    radius += error;
    row_shared += error;
  }
};

// The error budget's terms as the projection tests need them. Each matrix has the numerator's error in D
// columns, and the denominator's in the last.
struct ChannelErrors {
  Matrix key_variance;               // from the errors of weights and logits
  Matrix partial_variance;           // from the roundings of partial results
  Matrix mean_square_value;          // of V, weighted by the weights' squares
  Matrix aligned;                    // the worst case of errors that may have any pattern of signs
  Matrix accumulation;               // the worst case of summing in f32
  Eigen::ArrayXd accumulation_rate;  // the fraction of the accumulator that one key may lose
};

// The dot products, exponentials, sums and roundings between the stored operands and the final store.
std::pair<ErrorBudget, ChannelErrors> compute_arithmetic_budget(const Block& block, const StoredCache& values,
                                                                const Softmax& exact,
                                                                const KeyErrors& errors);

// A lower limit of each channel's radius, from the numerator's roundings alone. It leaves out the terms for
// sums in f32, so those cover the error of a `softmax` that was computed with ProductPrecision::f32.
Matrix compute_inner_radius(const Block& block, const StoredCache& values, const Softmax& softmax);

inline constexpr int kProbeCount = 16;

// Signed changes of Softmax::result when operands differ from the formula's.
struct OperandEffects {
  Matrix scale_derivative;             // per relative change of the scale
  std::vector<Matrix> query_probes;    // for random errors of the queries; empty if those are exact
  std::vector<Matrix> dequantization;  // for rounding quantised keys, and values, to the activation type
};

// Queries may be wrong by up to `query_errors`.
OperandEffects measure_operand_effects(const Block& block, const Matrix& queries, const Matrix& query_errors,
                                       const StoredCache& keys, const StoredCache& values,
                                       const Softmax& exact);

void add_operand_budget(const Attention& attention, const OperandEffects& effects, ErrorBudget& budget);

}  // namespace lanecheck::attention_oracle
