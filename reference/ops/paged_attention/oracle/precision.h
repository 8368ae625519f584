#pragma once

#include <numbers>

#include "reference/numerics/convert.h"
#include "reference/ops/paged_attention/attention.h"

namespace lanecheck::attention_oracle {

inline constexpr double kF32Ulp = 0x1p-23;

// The mean square of a rounding's relative error, over a binade, in units of its largest.
inline constexpr double kRoundingVariance = 1 / (8 * std::numbers::ln2);

// The largest error of one rounding.
struct Precision {
  double relative;
  double absolute;  // among subnormals
  double min_normal;

  Precision(const Attention& attention, DType type) {
    if (attention.narrowing.is_unrounded) type = DType::f32;
    const double ulps = attention.narrowing.may_truncate && type == DType::bf16 ? 1 : 0.5;
    relative = ulps * get_ulp(type, 1);
    absolute = ulps * get_ulp(type, 0);
    min_normal = absolute / relative;
  }
};

// The relative variance of a weight after its two roundings.
inline double get_weight_variance(const Attention& attention) {
  const double first_roundoff = Precision(attention, attention.probability_type).relative;
  const double second_roundoff = Precision(attention, attention.activation).relative;
  return kRoundingVariance * (first_roundoff * first_roundoff + second_roundoff * second_roundoff);
}

// The relative error that all of a row's logits may share: a truncating sum's, the scale's, and
// tanh.approx's.
inline double get_logit_scale_error(const Attention& attention) {
  const double rounded_scale =
      attention.qk_rounding == QkRounding::none ? 0 : Precision(attention, attention.activation).relative;
  return static_cast<double>(attention.head_dim + 4) * kF32Ulp + rounded_scale +
         (attention.softcap > 0 ? 0x1p-11 : 0);
}

}  // namespace lanecheck::attention_oracle
