#pragma once

#include <complex>

#include "reference/ops/parameter_table.h"

// The frequencies of a model's rotary embedding, with the same bits on every host.
namespace lanecheck {

// rope_theta, and the settings that rescale its frequencies.
struct AngleConfig {
  double rope_theta;
  std::string rope_type;
  double rope_factor;
  int64_t rope_length;
  double rope_min_turns;
  double rope_max_turns;
  double rope_gain;

  bool operator==(const AngleConfig&) const = default;
};

ParameterTable<AngleConfig> make_angle_parameters(std::string rope_theta_help);
const AngleConfig& get_default_angle_config();

// For a config whose rope_theta is not 0.
void validate_angle_config(const AngleConfig& config);

// In radians per position; at most 1.
double compute_frequency(const AngleConfig& config, int64_t pair, int64_t pair_count);

// The largest error of an angle, per position, if a kernel computes it in f32 with approximate powers.
double compute_frequency_error(const AngleConfig& config, int64_t pair, int64_t pair_count);

// e^(i·angle), for |angle| <= 1.
std::complex<double> compute_unit_rotation(double angle);

}  // namespace lanecheck
