#pragma once

#include "golden/inputs/values.h"
#include "reference/ops/common/frequencies.h"

// The rotary tables of a case: random angles, or the angles of a model.
namespace lanecheck {

ParameterTable<AngleConfig> make_angle_settings();

// Resets the settings that have no effect to their defaults, which keeps them out of the case id.
void resolve_angle_settings(AngleConfig& config, bool has_tables);

Angles make_angles(const AngleConfig& config, uint64_t seed, int64_t row_count, int64_t pair_count);

// (row_count, rotary_dim): the cosines of a row, then its sines.
Tensor make_joint_table(const Angles& angles, DType dtype, int64_t row_count);

}  // namespace lanecheck
