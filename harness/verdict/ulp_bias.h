#pragma once

#include <optional>

#include "reference/ops/operator.h"

namespace lanecheck {

// A sum of independent symmetric terms exceeds this many of its own root sum of squares once in 10^9.
inline constexpr double kBiasDeviations = 6.5;

// A tensor's mean error in units of the last place, positive away from zero.
struct BiasEstimate {
  double ulps;
  double limit;
  int64_t element_count;
};

// The bias that is proportional to the ulp, which doubles at each power of two. Truncation has such a bias,
// while the errors that an error group shares are smooth in the value, and are removed by regression.
// Empty if the output has too few groups. See docs/bounds.md.
std::optional<BiasEstimate> estimate_ulp_bias(const Output& output, const Tensor& actual,
                                              const std::vector<Bound>& bounds);

}  // namespace lanecheck
