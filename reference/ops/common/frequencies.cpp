#include "reference/ops/common/frequencies.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numbers>

#include "reference/error.h"

namespace lanecheck {
namespace {

// Series replace libm, whose last bits differ between versions and would change the inputs.
constexpr int kSeriesTermCount = 24;

// For |x| <= 1.
template <class Number>
Number sum_exp_series(Number x) {
  Number sum = 1;
  for (int n = kSeriesTermCount; n > 0; --n) sum = 1.0 + sum * x / static_cast<double>(n);
  return sum;
}

double compute_exp(double x) {
  const double exponent = std::floor(x / std::numbers::ln2);
  return std::ldexp(sum_exp_series(x - exponent * std::numbers::ln2), static_cast<int>(exponent));
}

double compute_log(double x) {
  int exponent = 0;
  const double mantissa = std::frexp(x, &exponent);
  const double z = (mantissa - 1) / (mantissa + 1);
  double sum = 0;
  for (int n = kSeriesTermCount; n >= 0; --n) sum = 1.0 / (2 * n + 1) + sum * z * z;
  return 2 * z * sum + exponent * std::numbers::ln2;
}

// The fraction of a pair's frequency that is divided by rope_factor.
double compute_scaled_fraction(const AngleConfig& config, double frequency, int64_t pair,
                               int64_t pair_count) {
  const std::string& type = config.rope_type;
  if (type == "default") return 0;
  if (type == "linear") return 1;
  const double turns_per_frequency = static_cast<double>(config.rope_length) / (2 * std::numbers::pi);
  const double min_turns = config.rope_min_turns;
  const double max_turns = config.rope_max_turns;
  if (type == "llama3")
    return std::clamp((max_turns - frequency * turns_per_frequency) / (max_turns - min_turns), 0.0, 1.0);

  // YaRN is linear in the pair index, where Llama 3 is linear in the number of turns.
  const auto find_pair_index = [&](double turns) {
    return static_cast<double>(pair_count) * compute_log(turns_per_frequency / turns) /
           compute_log(config.rope_theta);
  };
  double first = find_pair_index(max_turns);
  double last = find_pair_index(min_turns);
  if (type == "yarn") {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, static_cast<double>(2 * pair_count - 1));
  return std::clamp((static_cast<double>(pair) - first) / (last == first ? 0.001 : last - first), 0.0, 1.0);
}

double compute_unscaled_frequency(const AngleConfig& config, int64_t pair, int64_t pair_count) {
  return compute_exp(-compute_log(config.rope_theta) * static_cast<double>(pair) /
                     static_cast<double>(pair_count));
}

double scale_frequency(const AngleConfig& config, double frequency, int64_t pair, int64_t pair_count) {
  const double fraction = compute_scaled_fraction(config, frequency, pair, pair_count);
  return frequency * (1 - fraction + fraction / config.rope_factor);
}

}  // namespace

ParameterTable<AngleConfig> make_angle_parameters(std::string rope_theta_help) {
  return {
      {&AngleConfig::rope_theta,
       ParameterSpec::make_real("rope_theta", 0, 0, 1e30, std::move(rope_theta_help))},
      {&AngleConfig::rope_type,
       ParameterSpec::make_choice("rope_type", {"default", "linear", "llama3", "yarn", "yarn_untruncated"},
                                  "selects the frequencies that rope_factor divides")},
      {&AngleConfig::rope_factor,
       ParameterSpec::make_real("rope_factor", 1, 1, 1e30, "divides the low frequencies")},
      {&AngleConfig::rope_length,
       ParameterSpec::make_integer("rope_length", 8192, 1, INT32_MAX, "the context length before scaling")},
      {&AngleConfig::rope_min_turns,
       ParameterSpec::make_real("rope_min_turns", 1, 1e-30, 1e30,
                                "pairs with fewer turns in rope_length are scaled")},
      {&AngleConfig::rope_max_turns,
       ParameterSpec::make_real("rope_max_turns", 32, 1e-30, 1e30, "pairs with more turns are not scaled")},
      {&AngleConfig::rope_gain,
       ParameterSpec::make_real("rope_gain", 1, 1e-30, 1e4, "multiplies cos and sin")}};
}

const AngleConfig& get_default_angle_config() {
  static const ParameterTable<AngleConfig> table = make_angle_parameters("");
  static const AngleConfig defaults = load_fields(table, apply_defaults(get_specs(table), {}));
  return defaults;
}

void validate_angle_config(const AngleConfig& config) {
  require(config.rope_theta > 1, "rope_theta is {}; it must be 0 or greater than 1", config.rope_theta);
  require(config.rope_min_turns < config.rope_max_turns,
          "rope_min_turns is {}; it must be less than rope_max_turns, {}", config.rope_min_turns,
          config.rope_max_turns);
}

double compute_frequency(const AngleConfig& config, int64_t pair, int64_t pair_count) {
  return scale_frequency(config, compute_unscaled_frequency(config, pair, pair_count), pair, pair_count);
}

double compute_frequency_error(const AngleConfig& config, int64_t pair, int64_t pair_count) {
  // A power is ex2(y·lg2(x)). lg2, y's division and their product have errors that grow with the logarithm.
  constexpr double kLogarithmUlps = 5;
  constexpr double kPowerUlps = 3;
  // The scaling, the product with the position, and the reduction by 2π in sin.approx.
  constexpr double kAngleUlps = 4;
  const double unscaled = compute_unscaled_frequency(config, pair, pair_count);
  const double power_error = (kPowerUlps - kLogarithmUlps * compute_log(unscaled)) * FLT_EPSILON;
  const double frequency = scale_frequency(config, unscaled, pair, pair_count);
  // Within a ramp, the error of its fraction multiplies the unscaled frequency.
  const double fraction = compute_scaled_fraction(config, unscaled, pair, pair_count);
  return scale_frequency(config, unscaled * (1 + power_error), pair, pair_count) - frequency +
         kAngleUlps * FLT_EPSILON * (fraction < 1 ? unscaled : frequency);
}

std::complex<double> compute_unit_rotation(double angle) {
  return sum_exp_series(std::complex<double>(0, angle));
}

}  // namespace lanecheck
