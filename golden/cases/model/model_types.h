#pragma once

#include "golden/cases/model/config_object.h"

// What config.json omits because the model's class in Transformers fixes it.
namespace lanecheck::model_config {

// Adds the class's defaults for the keys that `config` lacks.
ConfigObject add_class_defaults(const ConfigObject& config);

// Adds the settings that the class's code fixes, such as the pairing.
void apply_model_type(const ConfigObject& config, ModelSettings& model);

}  // namespace lanecheck::model_config
