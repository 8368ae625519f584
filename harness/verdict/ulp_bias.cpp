#include "harness/verdict/ulp_bias.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <complex>
#include <numbers>
#include <vector>

#include "reference/numerics/convert.h"

namespace lanecheck {
namespace {

struct RegressionSample {
  double weight;
  double magnitude;
  double ulp;
  double systematic_error;  // that no row's factor explains

  // The regression's variables, which are orthogonalised in this order.
  double constant;
  double slope;
  double step;
  double error;
};

using Variable = double RegressionSample::*;

double compute_inner_product(const std::vector<RegressionSample>& row, Variable x, Variable y) {
  double sum = 0;
  for (const RegressionSample& sample : row) sum += sample.weight * sample.*x * sample.*y;
  return sum;
}

void orthogonalize(std::vector<RegressionSample>& row, Variable x, std::initializer_list<Variable> others) {
  const double squares = compute_inner_product(row, x, x);
  for (const Variable y : others) {
    const double coefficient = squares > 0 ? compute_inner_product(row, x, y) / squares : 0;
    for (RegressionSample& sample : row) sample.*y -= coefficient * sample.*x;
  }
}

// Empty if a line fits the steps, as within one binade.
std::vector<RegressionSample> fit_row(DType dtype, const Tensor& actual, const std::vector<Bound>& bounds,
                                      Range range) {
  std::vector<RegressionSample> row;
  row.reserve(range.size());
  for (int64_t i = range.begin; i < range.end; ++i) {
    const Bound& bound = bounds[i];
    const double width = static_cast<double>(bound.high) - bound.low;
    const double error = (actual.get_value(i) - bound.value) * std::copysign(1.0, bound.value);
    if (!(width > 0) || bound.value == 0 || !std::isfinite(width + error + bound.systematic_error)) continue;
    const double magnitude = std::abs(bound.value);
    const double ulp = get_ulp(dtype, magnitude);
    row.push_back({1 / (width * width), magnitude, ulp,
                   std::abs(bound.systematic_error - bound.group_systematic_error), 1, magnitude, ulp,
                   error});
  }
  orthogonalize(row, &RegressionSample::constant,
                {&RegressionSample::slope, &RegressionSample::step, &RegressionSample::error});
  orthogonalize(row, &RegressionSample::slope, {&RegressionSample::step, &RegressionSample::error});
  constexpr double kMinResidualRatio = 1e-6;
  if (compute_inner_product(row, &RegressionSample::step, &RegressionSample::step) <=
      kMinResidualRatio * compute_inner_product(row, &RegressionSample::ulp, &RegressionSample::ulp))
    row.clear();
  return row;
}

// Samples in groups, whose errors may depend on each other within a group.
class ClusteredRegression {
 public:
  explicit ClusteredRegression(int64_t max_group_count) : numbers_(max_group_count) {}

  void add_sample(int64_t group, const RegressionSample& sample) {
    if (numbers_[group] == 0) {
      groups_.emplace_back();
      numbers_[group] = static_cast<uint32_t>(groups_.size());
    }
    Sums& sums = groups_[numbers_[group] - 1];
    sums.steps += sample.weight * sample.step * sample.step;
    sums.errors += sample.weight * sample.step * sample.error;
  }

  double get_fisher_information() const {
    return sum([](const Sums& group) { return group.steps; });
  }
  double get_bias() const {
    return sum([](const Sums& group) { return group.errors; }) / get_fisher_information();
  }
  // The number of equally weighted groups that would give the same information.
  double count_effective_groups() const {
    return std::pow(get_fisher_information(), 2) /
           sum([](const Sums& group) { return group.steps * group.steps; });
  }
  double get_standard_error() const {
    const double fit = get_bias();
    const double squares =
        sum([&](const Sums& group) { return std::pow(group.errors - fit * group.steps, 2); });
    return std::sqrt(squares) / get_fisher_information();
  }

 private:
  struct Sums {
    double steps = 0;
    double errors = 0;
  };

  template <class Term>
  double sum(Term term) const {
    double total = 0;
    for (const Sums& sums : groups_) total += term(sums);
    return total;
  }

  std::vector<Sums> groups_;       // those that have samples
  std::vector<uint32_t> numbers_;  // by group: its index in groups_ plus 1, or 0
};

}  // namespace

std::optional<BiasEstimate> estimate_ulp_bias(const Output& output, const Tensor& actual,
                                              const std::vector<Bound>& bounds) {
  constexpr double kLimit = 0.125;
  constexpr double kMinGroupCount = 8;
  if (output.error_group_size == 0) return std::nullopt;

  ClusteredRegression by_row(actual.size() / output.error_group_size);
  // To bf16's precision, since similar values may have correlated errors.
  ClusteredRegression by_magnitude(BF16::kFormat.get_magnitude_mask());
  double systematic_error = 0;
  std::complex<double> first_harmonic;
  std::complex<double> second_harmonic;
  int64_t element_count = 0;
  for (int64_t first = 0; first < actual.size(); first += output.error_group_size) {
    for (const RegressionSample& sample :
         fit_row(output.dtype, actual, bounds, {first, first + output.error_group_size})) {
      by_row.add_sample(first / output.error_group_size, sample);
      by_magnitude.add_sample(std::bit_cast<uint32_t>(static_cast<float>(sample.magnitude)) >> 16, sample);
      const double influence = sample.weight * std::abs(sample.step);
      systematic_error += influence * sample.systematic_error;
      // Rounding is unbiased only if the values are uniformly distributed within an ulp.
      const double steps = sample.magnitude / sample.ulp;
      const auto fraction = static_cast<float>(steps - static_cast<double>(static_cast<int64_t>(steps)));
      const std::complex<double> phase = std::polar(1.0F, 2 * std::numbers::pi_v<float> * fraction);
      first_harmonic += influence * sample.ulp * phase;
      second_harmonic += influence * sample.ulp * phase * phase;
      ++element_count;
    }
  }
  if (element_count == 0 ||
      std::min(by_row.count_effective_groups(), by_magnitude.count_effective_groups()) < kMinGroupCount)
    return std::nullopt;

  // The variance is only estimated; this factor keeps the tail that kBiasDeviations gives a known one.
  const double degrees_of_freedom = by_magnitude.count_effective_groups() - 1;
  const double deviations =
      std::sqrt(degrees_of_freedom * std::expm1(kBiasDeviations * kBiasDeviations / degrees_of_freedom));
  const double noise = deviations * std::max(by_row.get_standard_error(), by_magnitude.get_standard_error());
  const double nonuniformity = (std::abs(first_harmonic) + std::abs(second_harmonic) / 2) / std::numbers::pi;
  return BiasEstimate{by_row.get_bias(),
                      kLimit + noise + (systematic_error + nonuniformity) / by_row.get_fisher_information(),
                      element_count};
}

}  // namespace lanecheck
