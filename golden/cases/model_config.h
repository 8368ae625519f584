#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "reference/ops/params.h"

namespace lanecheck {

// The settings that a Hugging Face config.json fixes, such as q_heads, head_dim and window. Each operator
// takes those that it has. `path` is the file or its directory. A key that affects an operator and that no
// setting expresses gets a line on stderr and in `omissions`.
Params read_model_config(const std::filesystem::path& path, std::vector<std::string>* omissions = nullptr);

}  // namespace lanecheck
