#include "reference/ops/paged_attention/oracle/projection_tests.h"

#include <fmt/format.h>

#include <cmath>
#include <functional>
#include <map>
#include <utility>

#include "reference/ops/paged_attention/oracle/precision.h"
#include "reference/parallel.h"

namespace lanecheck::attention_oracle {
namespace {

// The sum of the projections of a group of rows.
class GroupSum {
 public:
  // `duplicate_count` rows may make the same errors as this one.
  void add_row(const Projection& row, double duplicate_count) {
    total_.signal += row.signal;
    total_.error += row.error;
    total_.min_bias += row.min_bias;
    total_.max_bias += row.max_bias;
    total_.shared_deviation += row.shared_deviation;
    total_.max_row_factor += row.max_row_factor;
    total_.model_variance += duplicate_count * row.model_variance;
    total_.residual_variance += duplicate_count * row.residual_variance;
    row_factor_variance_ += duplicate_count * kRoundingVariance * std::pow(row.max_row_factor, 2);
    const Eigen::Map<const Probes> noise(row.query_noise.data());
    const double query_variance = noise.cast<double>().square().mean();
    query_noise_ += noise;
    query_variance_ += query_variance;
    query_variance_squares_ += query_variance * query_variance;
  }

  double get_amplitude() const { return total_.error / total_.signal; }

  // Above 1 if the amplitude exceeds both `min_amplitude` and what the allowed arithmetic can give.
  double compute_limit_used(double deviations, double min_amplitude) const {
    if (!(total_.signal > 0)) return 0;
    const double variance = std::min(total_.model_variance, total_.residual_variance) +
                            std::pow(total_.shared_deviation, 2) + estimate_query_variance(deviations);
    const double noise = std::min(deviations * std::sqrt(variance + row_factor_variance_),
                                  deviations * std::sqrt(variance) + total_.max_row_factor);
    const double excess = get_excess();
    return excess > 0 ? std::min(excess / noise, std::abs(get_amplitude()) / min_amplitude) : 0;
  }

  // By Cauchy-Schwarz this is at most the squared Mahalanobis norm of the error, for any direction and any
  // correlation between the channels.
  double compute_squared_deviations() const {
    if (!(total_.signal > 0 && get_excess() > 0)) return 0;
    return std::pow(get_excess(), 2) /
           (total_.model_variance + row_factor_variance_ + estimate_query_variance(kSigmaLimit));
  }

 private:
  using Probes = Eigen::Array<float, kProbeCount, 1>;

  double get_excess() const {
    return std::max(total_.error - total_.max_bias, total_.min_bias - total_.error);
  }

  // Inflated so that the estimate has the tail probability that `deviations` gives a known variance.
  double estimate_query_variance(double deviations) const {
    // Rows whose variance is underestimated get more weight.
    constexpr double kWeightingBias = 1.3;
    // Rows share probe noise where their queries hold equal values, which round alike.
    constexpr double kMaxIndependentRatio = 2.5;
    if (!(query_variance_squares_ > 0)) return 0;
    const auto inflate_variance = [&](double variance, double sample_count) {
      return variance * sample_count * std::expm1(deviations * deviations / sample_count) /
             (deviations * deviations);
    };
    const double joint_variance = query_noise_.cast<double>().square().mean();
    if (joint_variance > kMaxIndependentRatio * query_variance_)
      return inflate_variance(joint_variance, kProbeCount);
    return inflate_variance(kWeightingBias * query_variance_,
                            kProbeCount * query_variance_ * query_variance_ / query_variance_squares_);
  }

  Projection total_;
  double row_factor_variance_ = 0;
  Probes query_noise_ = Probes::Zero();
  double query_variance_ = 0;
  double query_variance_squares_ = 0;
};

// A partition of the rows.
struct Grouping {
  int64_t group_count;
  std::function<int64_t(int64_t row)> get_group;
  std::function<std::string(int64_t row)> format_group;
  double tests_per_group = 1;
};

// A smaller amplitude is never rejected, however many rows there are.
double get_min_amplitude(const Attention& attention, Direction direction) {
  if (direction == Direction::output_factor || direction == Direction::scale)
    return Precision(attention, attention.probability_type).relative / 8;
  return direction == Direction::truncation ? 0.125 : 0.25;
}

std::string format_fault(Direction direction, double amplitude, int64_t selected_key) {
  const auto format_weight = [](std::string_view key, double weight) {
    return fmt::format("{} has {:.2f} times its softmax weight", key, weight);
  };
  switch (direction) {
    case Direction::output_factor:
      return fmt::format("the output is multiplied by {:.4f}", 1 + amplitude);
    case Direction::scale:
      return fmt::format("scale is multiplied by {:.4f}", 1 + amplitude);
    case Direction::truncation:
      return fmt::format("values have a mean error {} zero of {:.2f} ulp",
                         amplitude > 0 ? "toward" : "away from", std::abs(amplitude));
    case Direction::first_key_lost:
      return format_weight("the first visible key", 1 - amplitude);
    case Direction::last_key_lost:
      return format_weight("the last visible key", 1 - amplitude);
    case Direction::key_added_before:
      return format_weight("the masked key before the window", amplitude);
    case Direction::key_added_after:
      return format_weight("the masked key after the last visible one", amplitude);
    case Direction::selected_key_lost:
      return format_weight(fmt::format("key {}", selected_key), 1 - amplitude);
    case Direction::residual:
      break;
  }
  std::unreachable();
}

class ProjectionTester {
 public:
  ProjectionTester(const Attention& attention, const std::vector<RowProjections>& rows)
      : attention_(attention), rows_(rows), results_{{}, std::vector<bool>(rows.size())} {
    // Rows with the same largest logit round the weight that matters most alike.
    std::map<float, double> counts;
    for (const RowProjections& row : rows) ++counts[row.max_logit];
    for (const RowProjections& row : rows) duplicate_counts_.push_back(counts.at(row.max_logit));
  }

  void test_groups(Direction direction, const Grouping& grouping) {
    throw_if_cancelled();
    std::vector<GroupSum> sums(grouping.group_count);
    std::vector<double> row_counts(grouping.group_count);
    for (int64_t row = 0; row < std::ssize(rows_); ++row) ++row_counts[grouping.get_group(row)];
    for (int64_t row = 0; row < std::ssize(rows_); ++row) {
      const int64_t group = grouping.get_group(row);
      sums[group].add_row(rows_[row].projections[std::to_underlying(direction)],
                          std::min(duplicate_counts_[row], row_counts[group]));
    }

    // Bonferroni's correction: the groups share the false-alarm probability of one test.
    const double test_count = static_cast<double>(grouping.group_count) * grouping.tests_per_group;
    const double deviations = std::sqrt(kSigmaLimit * kSigmaLimit + 2 * std::log(test_count));
    const double min_amplitude = get_min_amplitude(attention_, direction);
    std::vector<double> limits_used(sums.size());
    std::ranges::transform(sums, limits_used.begin(), [&](const GroupSum& sum) {
      return sum.compute_limit_used(deviations, min_amplitude);
    });

    record_results(grouping, limits_used, [&](int64_t row, int64_t group) {
      return fmt::format("written elements are biased; in {}, the closest fit is that {}",
                         grouping.format_group(row),
                         format_fault(direction, sums[group].get_amplitude(), rows_[row].selected_key));
    });
  }

  // A chi-squared test of the error's energy, for noise that has no direction.
  void test_energy(const std::vector<Grouping>& groupings) {
    std::vector<double> row_energies;
    row_energies.reserve(rows_.size());
    for (const RowProjections& row : rows_) {
      GroupSum row_sum;
      row_sum.add_row(row.projections[std::to_underlying(Direction::residual)], 1);
      row_energies.push_back(row_sum.compute_squared_deviations() /
                             static_cast<double>(attention_.value_dim));
    }
    for (const Grouping& grouping : groupings) test_group_energies(grouping, row_energies);
  }

  const TestResults& get_results() const { return results_; }

 private:
  void test_group_energies(const Grouping& grouping, const std::vector<double>& row_energies) {
    // The model averages over a binade, and values may lie unevenly in it.
    constexpr double kVarianceMargin = 1.25;
    struct Energy {
      double sum = 0;
      double row_count = 0;
      double duplicate_count = 1;
    };
    throw_if_cancelled();
    std::vector<Energy> energies(grouping.group_count);
    for (int64_t row = 0; row < std::ssize(rows_); ++row) {
      const Projection& projection = rows_[row].projections[std::to_underlying(Direction::residual)];

      Energy& energy = energies[grouping.get_group(row)];
      energy.sum += row_energies[row];
      ++energy.row_count;
      const bool shares_errors = projection.shared_deviation > 0 || projection.query_noise.front() != 0;
      energy.duplicate_count =
          std::max(energy.duplicate_count, shares_errors ? INFINITY : duplicate_counts_[row]);
    }

    // Laurent and Massart: the mean of n squared normals exceeds 1 + 2√(x/n) + 2x/n with probability e^-x.
    const double exponent =
        kSigmaLimit * kSigmaLimit / 2 + std::log(static_cast<double>(grouping.group_count));
    std::vector<double> limits_used(energies.size());
    std::ranges::transform(energies, limits_used.begin(), [&](const Energy& energy) {
      const double independent_rows = std::max(energy.row_count / energy.duplicate_count, 1.0);
      const double ratio = exponent / (independent_rows * static_cast<double>(attention_.value_dim));
      return (energy.sum / energy.row_count / kVarianceMargin - 1) / (2 * std::sqrt(ratio) + 2 * ratio);
    });
    record_results(grouping, limits_used, [&](int64_t row, int64_t group) {
      return fmt::format(
          "written elements are noisy; in {}, the RMS error is {:.2f} times that of all admitted roundings",
          grouping.format_group(row), std::sqrt(energies[group].sum / energies[group].row_count));
    });
  }

  void record_results(const Grouping& grouping, const std::vector<double>& limits_used,
                      const std::function<std::string(int64_t row, int64_t group)>& format_failure) {
    TestSummary& summary = results_.summary;
    for (int64_t row = 0; row < std::ssize(rows_); ++row) {
      const int64_t group = grouping.get_group(row);
      if (limits_used[group] > 1) results_.is_row_rejected[row] = true;
      if (!(limits_used[group] > summary.limit_used)) continue;
      summary.limit_used = limits_used[group];
      if (summary.limit_used > 1) summary.failure = format_failure(row, group);
    }
  }

  const Attention& attention_;
  const std::vector<RowProjections>& rows_;
  std::vector<double> duplicate_counts_;
  TestResults results_;
};

}  // namespace

TestResults test_projections(const Attention& attention, const std::vector<RowProjections>& rows) {
  const int64_t head_count = attention.q_head_count;
  const int64_t sequence_count = std::ssize(attention.sequences);
  std::vector<int64_t> sequence_indices;  // by token
  int64_t max_length = 1;
  for (const Sequence& sequence : attention.sequences) {
    sequence_indices.insert(sequence_indices.end(), sequence.new_token_count, sequence.index);
    max_length = std::max(max_length, sequence.length);
  }
  const auto get_head = [&](int64_t row) { return row % head_count; };
  const auto get_token = [&](int64_t row) { return row / head_count; };
  const auto get_sequence = [&](int64_t row) { return sequence_indices[get_token(row)]; };

  const std::vector<Grouping> groupings{
      {1, [](int64_t) { return 0; }, [](int64_t) { return "all rows"; }},
      {sequence_count, get_sequence,
       [&](int64_t row) { return fmt::format("sequence {}", get_sequence(row)); }},
      {head_count, get_head, [&](int64_t row) { return fmt::format("head {}", get_head(row)); }},
      {sequence_count * head_count,
       [&](int64_t row) { return get_sequence(row) * head_count + get_head(row); },
       [&](int64_t row) { return fmt::format("head {} of sequence {}", get_head(row), get_sequence(row)); }},
      {attention.token_count, get_token,
       [&](int64_t row) { return fmt::format("token {}", get_token(row)); }},
      {std::ssize(rows), [](int64_t row) { return row; },
       [&](int64_t row) { return fmt::format("head {} of token {}", get_head(row), get_token(row)); }}};
  // Selecting a key amounts to testing each one.
  const Grouping block_stride{std::ranges::max(rows, {}, &RowProjections::block_index).block_index + 1,
                              [&](int64_t row) { return rows[row].block_index; },
                              [&](int64_t row) {
                                return fmt::format("KV head {} of sequence {}",
                                                   get_head(row) / attention.get_group_size(),
                                                   get_sequence(row));
                              },
                              static_cast<double>(max_length)};

  ProjectionTester tester(attention, rows);
  for (size_t index = 0; index < kDirectionCount; ++index) {
    const auto direction = static_cast<Direction>(index);
    if (direction == Direction::selected_key_lost) {
      tester.test_groups(direction, block_stride);
    } else if (direction != Direction::residual) {
      for (const Grouping& grouping : groupings) tester.test_groups(direction, grouping);
    }
  }
  // A fault with a direction raises the energy too, and its direction is the better description.
  if (tester.get_results().summary.failure.empty()) tester.test_energy(groupings);
  return tester.get_results();
}

}  // namespace lanecheck::attention_oracle
