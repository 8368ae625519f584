#pragma once

#include "reference/ops/common/interval.h"

namespace lanecheck {

// y = x / √(mean(x²) + eps) · (offset + w)
void apply_rms_norm(std::vector<Interval>& head, const Tensor& weight, double offset, double eps,
                    Narrowing activation);

}  // namespace lanecheck
