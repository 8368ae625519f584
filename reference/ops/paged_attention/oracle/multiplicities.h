#pragma once

#include <Eigen/Core>

namespace lanecheck::attention_oracle {

// For each key, the number of keys with the same rounding error: those within `near_distance` of its
// coordinate, less twice the number expected from those within `wide_distance`, and at least 1. The errors of
// keys that are spread evenly over many rounding steps cancel, so only a density well above that of the
// neighbourhood counts. `coordinates` must be finite, and not empty.
Eigen::ArrayXd compute_multiplicities(const Eigen::ArrayXd& coordinates, double near_distance,
                                      double wide_distance);

}  // namespace lanecheck::attention_oracle
