#pragma once

#include "golden/cases/model/config_object.h"

namespace lanecheck::model_config {

// Adds rotary_dim, pairing, max_positions and the settings of the angles.
void apply_rope_config(const ConfigObject& config, int64_t head_dim, ModelSettings& model);

}  // namespace lanecheck::model_config
