#pragma once

#include <span>

namespace lanecheck {

// Replaces each value by its approximate_ex2(). Vectorised.
void apply_approximate_ex2(std::span<float> values);

}  // namespace lanecheck
