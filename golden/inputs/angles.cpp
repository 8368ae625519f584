#include "golden/inputs/angles.h"

#include <complex>

namespace lanecheck {
ParameterTable<AngleConfig> make_angle_settings() {
  return make_angle_parameters("the base of the frequencies; 0 for random angles");
}

void resolve_angle_settings(AngleConfig& config, bool has_tables) {
  if (!has_tables || config.rope_theta == 0) {
    config = get_default_angle_config();
    return;
  }
  validate_angle_config(config);
}

Angles make_angles(const AngleConfig& config, uint64_t seed, int64_t row_count, int64_t pair_count) {
  if (config.rope_theta == 0) return make_random_angles(Random(seed, "angles"), row_count, pair_count);
  Angles angles{std::vector<float>(row_count * pair_count), std::vector<float>(row_count * pair_count)};
  std::vector<std::complex<double>> steps(pair_count);
  for (int64_t pair = 0; pair < pair_count; ++pair)
    steps[pair] = compute_unit_rotation(compute_frequency(config, pair, pair_count));
  // The recurrence loses about 2^-53 per row, which is far below the precision of an f32 table.
  std::vector<std::complex<double>> points(pair_count, config.rope_gain);
  for (int64_t row = 0; row < row_count; ++row) {
    for (int64_t pair = 0; pair < pair_count; ++pair) {
      angles.cos[row * pair_count + pair] = static_cast<float>(points[pair].real());
      angles.sin[row * pair_count + pair] = static_cast<float>(points[pair].imag());
      points[pair] *= steps[pair];
    }
  }
  return angles;
}

Tensor make_joint_table(const Angles& angles, DType dtype, int64_t row_count) {
  const int64_t pair_count = std::ssize(angles.cos) / row_count;
  std::vector<float> joint;
  for (int64_t row = 0; row < row_count; ++row) {
    for (const std::vector<float>* half : {&angles.cos, &angles.sin})
      joint.insert(joint.end(), half->begin() + row * pair_count, half->begin() + (row + 1) * pair_count);
  }
  return Tensor::make_from_floats(dtype, {row_count, 2 * pair_count}, joint);
}

}  // namespace lanecheck
