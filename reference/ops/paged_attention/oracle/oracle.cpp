#include <atomic>
#include <cmath>
#include <set>
#include <tuple>

#include "reference/ops/paged_attention/oracle/error_budget.h"
#include "reference/ops/paged_attention/oracle/precision.h"
#include "reference/ops/paged_attention/oracle/projection_tests.h"
#include "reference/ops/paged_attention/oracle/prologue.h"
#include "reference/ops/paged_attention/oracle/scale_likelihood.h"
#include "reference/ops/paged_attention/spec.h"
#include "reference/parallel.h"

namespace lanecheck {
namespace attention_oracle {
namespace {

std::vector<Block> make_blocks(const Attention& attention) {
  // Enough rows to amortise reading a key, but few enough to keep the block's weight matrix small.
  constexpr int64_t kMaxRowCount = 64;
  constexpr int64_t kMaxWeightCount = 1 << 20;
  std::vector<Block> blocks;
  for (const Sequence& sequence : attention.sequences) {
    const int64_t rows =
        std::min(kMaxRowCount, kMaxWeightCount / (attention.get_visible_range(sequence).size() + 1));
    const int64_t tokens_per_block = std::max<int64_t>(rows / attention.get_group_size(), 1);
    const int64_t end = sequence.first_token + sequence.new_token_count;
    for (int64_t first = sequence.first_token; first < end; first += tokens_per_block) {
      const Range tokens{first, std::min(first + tokens_per_block, end)};
      const Range keys{attention.get_visible_range(sequence, tokens.begin).begin,
                       attention.get_visible_range(sequence, tokens.end - 1).end};
      for (int64_t head = 0; head < attention.kv_head_count; ++head)
        blocks.push_back({attention, sequence, head, tokens, keys});
    }
  }
  return blocks;
}

struct Queries {
  Matrix values;
  Matrix errors;
};

Queries prepare_queries(const Block& block) {
  const Attention& attention = block.attention;
  const Precision activation(attention, attention.activation);
  Queries queries{Matrix(block.count_rows(), attention.head_dim),
                  Matrix(block.count_rows(), attention.head_dim)};
  for (int64_t row = 0; row < block.count_rows(); ++row) {
    const std::vector<Interval> head =
        prepare_query(attention, block.sequence, block.get_token(row), block.get_head(row));
    for (int64_t channel = 0; channel < attention.head_dim; ++channel) {
      const Interval& query_channel = head[channel];
      queries.values(row, channel) = query_channel.value;
      queries.errors(row, channel) =
          std::max(query_channel.high - query_channel.value, query_channel.value - query_channel.low);
      if (attention.qk_rounding != QkRounding::none)
        queries.errors(row, channel) += activation.relative * std::abs(query_channel.value) / std::sqrt(3.0);
      // A kernel may fold the keys' per-channel scales into the query, and round it.
      const double scale = attention.keys.scales.get_scale(block.sequence, block.kv_head, channel);
      if (attention.keys.scales.granularity == Scales::Granularity::channel && scale > 0)
        queries.errors(row, channel) +=
            std::max(activation.relative * std::abs(query_channel.value),
                     std::min(activation.absolute / scale, std::abs(query_channel.value)));
    }
  }
  queries.errors = zero_nonfinite_values(queries.errors);
  return queries;
}

// The result of every token and head.
struct Estimate {
  Matrix value;
  ErrorBudget budget;
  TestResults tests{};  // empty unless every observed element is within its bound
};

const Tensor* find_observed(const Tensors& observed, const std::string& name) {
  return observed.contains(name) ? &observed.at(name) : nullptr;
}

int64_t get_output_row(const Block& block, int64_t row) {
  return block.get_token(row) * block.attention.q_head_count + block.get_head(row);
}

Matrix read_output_rows(const Block& block, const Tensor& output) {
  const int64_t value_dim = block.attention.value_dim;
  return Matrix::NullaryExpr(block.count_rows(), value_dim, [&](int64_t row, int64_t channel) {
    return output.get_value(get_output_row(block, row) * value_dim + channel);
  });
}

Bound make_output_bound(const Attention& attention, double value, double radius, double log_denominator) {
  if (!std::isfinite(value) || log_denominator == -INFINITY) radius = 0;
  // An infinite value gives NaN if its weight underflows.
  return Interval{value, value - radius, value + radius, !std::isfinite(value)}.make_store_bound(
      attention.narrowing);
}

bool exceeds_bound(const Attention& attention, const Matrix& actual, const Softmax& exact,
                   const Matrix& radii) {
  for (int64_t row = 0; row < actual.rows(); ++row) {
    for (int64_t channel = 0; channel < attention.value_dim; ++channel) {
      const double value = exact.result(row, channel);
      const double radius = radii(row, channel);
      const double element = actual(row, channel);
      if (!std::isfinite(value) || std::abs(element - value) <= radius) continue;
      const Bound bound = make_output_bound(attention, value, radius, exact.result(row, attention.value_dim));
      if (!(element >= bound.low && element <= bound.high)) return true;
    }
  }
  return false;
}

// The caches after a call, and the bounds of the codes that it appends.
struct Caches {
  Caches(const Attention& attention, const Tensors& observed)
      : key_codes(bound_appended_codes(attention, CacheRole::key)),
        value_codes(attention.is_latent ? key_codes : bound_appended_codes(attention, CacheRole::value)),
        keys(attention, CacheRole::key, key_codes, find_observed(observed, "key_cache")),
        values(attention, CacheRole::value, value_codes,
               find_observed(observed, attention.is_latent ? "key_cache" : "value_cache")) {}

  void move_bounds(const Attention& attention, Bounds& bounds) {
    if (!attention.appends_rows()) return;
    bounds["key_cache"] = std::move(key_codes);
    if (!attention.is_latent) bounds["value_cache"] = std::move(value_codes);
  }

  std::vector<Bound> key_codes;
  std::vector<Bound> value_codes;
  StoredCache keys;
  StoredCache values;
};

// The formula's result for a block, and every term of its bound.
struct BlockBudget {
  BlockBudget(const Block& block, const Queries& queries, const Caches& caches)
      : exact(compute_attention(block, queries.values, caches.keys, caches.values)),
        key_errors(compute_key_errors(block, queries.values, caches.keys, exact)),
        effects(measure_operand_effects(block, queries.values, queries.errors, caches.keys, caches.values,
                                        exact)) {
    std::tie(budget, channel_errors) = compute_arithmetic_budget(block, caches.values, exact, key_errors);
    add_operand_budget(block.attention, effects, budget);
  }

  Softmax exact;
  KeyErrors key_errors;
  OperandEffects effects;
  ErrorBudget budget;
  ChannelErrors channel_errors;
};

void store_block_bounds(const Block& block, const Matrix& result, const Matrix& radii,
                        std::vector<Bound>& bounds) {
  const int64_t value_dim = block.attention.value_dim;
  for (int64_t row = 0; row < block.count_rows(); ++row) {
    Bound* row_bounds = &bounds[get_output_row(block, row) * value_dim];
    for (int64_t channel = 0; channel < value_dim; ++channel)
      row_bounds[channel] = make_output_bound(block.attention, result(row, channel), radii(row, channel),
                                              result(row, value_dim));
  }
}

// Three products in f32 show that most blocks are within their bounds. The others get the whole budget.
void bound_block_for_containment(const Block& block, const Caches& caches, const Tensor& output,
                                 std::vector<Bound>& bounds) {
  const Queries queries = prepare_queries(block);
  const Softmax estimate =
      compute_attention(block, queries.values, caches.keys, caches.values, block.get_estimate_precision());
  const Matrix actual = read_output_rows(block, output);
  if (!has_nonfinite_values(estimate.result.leftCols(actual.cols()) - actual)) {
    const Matrix radii = compute_inner_radius(block, caches.values, estimate);
    if (!exceeds_bound(block.attention, actual, estimate, radii))
      return store_block_bounds(block, estimate.result, radii, bounds);
  }
  const BlockBudget full(block, queries, caches);
  store_block_bounds(block, full.exact.result, full.budget.radius, bounds);
}

// `output` is the observed one, or null.
Estimate compute_estimate(const Attention& attention, const Caches& caches, const Tensor* output) {
  constexpr int64_t kMaxLikelihoodRows = 64;
  const int64_t row_count = attention.token_count * attention.q_head_count;
  const Matrix zeros = Matrix::Zero(row_count, attention.value_dim + 1);
  Estimate estimate{zeros, {zeros, zeros, zeros}};
  const std::vector<Block> blocks = make_blocks(attention);

  std::atomic<bool> is_tested = output != nullptr;
  std::vector<RowProjections> projections(is_tested ? row_count : 0);
  std::vector<ScaleLikelihood> likelihoods(blocks.size());
  // Odd, so that the sample covers every head.
  const int64_t likelihood_stride = ((row_count + kMaxLikelihoodRows - 1) / kMaxLikelihoodRows) | 1;
  run_in_parallel(std::ssize(blocks), [&](int64_t index) {
    const Block& block = blocks[index];
    const Queries queries = prepare_queries(block);
    const auto [exact, errors, effects, budget, channel_errors] = BlockBudget(block, queries, caches);
    for (int64_t row = 0; row < block.count_rows(); ++row) {
      const int64_t output_row = get_output_row(block, row);
      estimate.value.row(output_row) = exact.result.row(row);
      estimate.budget.radius.row(output_row) = budget.radius.row(row);
      estimate.budget.aligned.row(output_row) = budget.aligned.row(row);
      estimate.budget.row_shared.row(output_row) = budget.row_shared.row(row);
    }

    if (!is_tested) return;
    const Matrix actual = read_output_rows(block, *output);
    if (exceeds_bound(attention, actual, exact, budget.radius)) {
      is_tested = false;
      return;
    }
    const BlockAnalysis analysis{block, queries.values, caches.keys,    caches.values,
                                 exact, errors,         channel_errors, effects};
    const std::vector<RowProjections> rows = project_errors(analysis, actual);
    for (int64_t row = 0; row < block.count_rows(); ++row) {
      const int64_t output_row = get_output_row(block, row);
      projections[output_row] = rows[row];
      projections[output_row].block_index = index;
      if (output_row % likelihood_stride == 0)
        likelihoods[index].accumulate_terms(compute_scale_likelihood(analysis, actual, row));
    }
  });
  if (!is_tested) return estimate;

  estimate.tests = test_projections(attention, projections);
  ScaleLikelihood likelihood;
  for (const ScaleLikelihood& block_likelihood : likelihoods) likelihood.accumulate_terms(block_likelihood);
  const TestSummary scale = test_scale_likelihood(attention, likelihood);
  if (scale.limit_used > estimate.tests.summary.limit_used) estimate.tests.summary = scale;
  if (!scale.failure.empty()) estimate.tests.is_row_rejected.assign(row_count, true);
  return estimate;
}

// Rows with the same denominator have the same weights, and so the same errors in them.
double count_distinct_rows(const Estimate& estimate) {
  const Matrix denominators = zero_nonfinite_values(estimate.value.rightCols(1));
  return static_cast<double>(
      std::set<double>(denominators.data(), denominators.data() + denominators.size()).size());
}

std::vector<Bound> make_output_bounds(const Attention& attention, const Estimate& estimate) {
  const ErrorBudget& budget = estimate.budget;
  const Matrix group_systematic_errors = budget.row_shared / std::sqrt(count_distinct_rows(estimate));
  const double truncation =
      attention.narrowing.may_truncate ? Precision(attention, attention.activation).relative : 0;
  std::vector<Bound> bounds;
  bounds.reserve(estimate.value.rows() * attention.value_dim);
  for (int64_t row = 0; row < estimate.value.rows(); ++row) {
    for (int64_t channel = 0; channel < attention.value_dim; ++channel) {
      const double value = estimate.value(row, channel);
      Bound bound = make_output_bound(attention, value, budget.radius(row, channel),
                                      estimate.value(row, attention.value_dim));
      bound.is_rejected = !estimate.tests.is_row_rejected.empty() && estimate.tests.is_row_rejected[row];
      bound.group_systematic_error = static_cast<float>(group_systematic_errors(row, channel));
      bound.systematic_error =
          bound.group_systematic_error +
          static_cast<float>(budget.aligned(row, channel) + truncation * std::abs(value));
      bounds.push_back(bound);
    }
  }
  return bounds;
}

std::vector<Bound> make_lse_bounds(const Attention& attention, const Estimate& estimate) {
  constexpr float kMinusInfinitySentinel = -5e4F;  // as in older releases of FlashInfer
  const double base_factor = 1 / std::log(attention.lse_base.value());
  std::vector<Bound> bounds;
  for (int64_t row = 0; row < estimate.value.rows(); ++row) {
    const double value = base_factor * estimate.value(row, attention.value_dim);
    const double radius =
        std::isfinite(value) ? base_factor * estimate.budget.radius(row, attention.value_dim) : 0;
    bounds.push_back(
        Interval{value, value - radius, value + radius, std::isnan(value)}.make_store_bound(DType::f32));
    // The radius is many f32 ulps, so a bias within it is not evidence of a fault.
    bounds.back().systematic_error = static_cast<float>(radius);
    if (value == -INFINITY) bounds.back().high = kMinusInfinitySentinel;
  }
  return bounds;
}

}  // namespace
}  // namespace attention_oracle

Assessment run_attention_oracle(const PagedAttention& paged, const Tensors& observed) {
  using namespace attention_oracle;
  const Attention& attention = paged.attention;
  Caches caches(attention, observed);
  const Estimate estimate = compute_estimate(attention, caches, find_observed(observed, "output"));

  Bounds bounds;
  bounds["output"] = make_output_bounds(attention, estimate);
  if (attention.lse_base) bounds["lse"] = make_lse_bounds(attention, estimate);
  caches.move_bounds(attention, bounds);
  return {std::move(bounds), {{"output", estimate.tests.summary}}};
}

Bounds compute_attention_containment_bounds(const PagedAttention& paged, const Tensors& observed) {
  using namespace attention_oracle;
  const Attention& attention = paged.attention;
  if (attention.lse_base) return run_attention_oracle(paged, observed).bounds;
  Caches caches(attention, observed);
  Bounds bounds;
  if (const Tensor* output = find_observed(observed, "output")) {
    std::vector<Bound>& output_bounds = bounds["output"];
    output_bounds.resize(output->size());
    const std::vector<Block> blocks = make_blocks(attention);
    run_in_parallel(std::ssize(blocks), [&](int64_t index) {
      bound_block_for_containment(blocks[index], caches, *output, output_bounds);
    });
  }
  caches.move_bounds(attention, bounds);
  return bounds;
}

}  // namespace lanecheck
