#include "reference/ops/common/norm_oracle.h"

#include <Eigen/Core>
#include <cmath>

namespace lanecheck {

void apply_rms_norm(std::vector<Interval>& head, const Tensor& weight, double offset, double eps,
                    Narrowing activation) {
  const auto size = static_cast<double>(head.size());
  const Eigen::ArrayXd values = Eigen::ArrayXd::NullaryExpr(
      std::ssize(head), [&](Eigen::Index channel) { return head[channel].value; });
  // In any order, a sum of n positive terms is within n half-ulps.
  const Interval sum = Interval::make_exact(values.square().sum()).round_to_f32(size / 2);
  const Interval mean = (sum / Interval::make_exact(size) + Interval::make_exact(eps)).round_to_f32(1);
  const Interval root{std::sqrt(mean.value), std::sqrt(mean.low), std::sqrt(mean.high), mean.may_be_nan};
  const Interval factor = (Interval::make_exact(1) / root).round_to_f32(2);
  for (size_t channel = 0; channel < head.size(); ++channel) {
    const Interval normalized = (head[channel] * factor).round_to_f32().allow_rounding_to(activation);
    head[channel] = (normalized * Interval::make_exact(offset + weight.get_value(channel)))
                        .round_to_f32(1)
                        .allow_rounding_to(activation);
  }
}

}  // namespace lanecheck
