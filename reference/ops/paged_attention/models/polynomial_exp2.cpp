#include "reference/ops/paged_attention/models/polynomial_exp2.h"

#include <array>
#include <numbers>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "reference/ops/paged_attention/models/polynomial_exp2.cpp"
#include <hwy/foreach_target.h>

#include "reference/numerics/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lanecheck::HWY_NAMESPACE {
namespace {

constexpr std::array<float, 8> kDescendingCoefficients = [] {
  std::array<float, 8> coefficients{};
  double term = 1;
  for (int power = 0; power < 8; term *= std::numbers::ln2 / ++power)
    coefficients[7 - power] = static_cast<float>(term);
  return coefficients;
}();

void apply_exp2_to_vectors(float* values, int64_t count) {
  // A sum with this has an ulp of 1, so its low bits are the nearest integer.
  constexpr float kShifter = 0x1.8p23F;
  for_each_vector<float>(count, [=](auto d, int64_t i) HWY_ATTR {
    const hn::RebindToUnsigned<decltype(d)> du;
    const auto x = hn::LoadU(d, values + i);
    const auto shifted = hn::Add(x, hn::Set(d, kShifter));
    const auto fraction = hn::Sub(x, hn::Sub(shifted, hn::Set(d, kShifter)));
    auto polynomial = hn::Zero(d);
#pragma GCC unroll 8
    for (const float coefficient : kDescendingCoefficients)
      polynomial = fused_mul_add(polynomial, fraction, hn::Set(d, coefficient));
    const auto power = hn::ShiftLeft<kF32Format.fraction_bits>(
        hn::Add(hn::BitCast(du, shifted), hn::Set(du, kF32Format.bias)));
    const auto underflows = hn::Lt(x, hn::Set(d, kF32Format.get_min_exponent()));
    hn::StoreU(hn::IfThenZeroElse(underflows, hn::Mul(polynomial, hn::BitCast(d, power))), d, values + i);
  });
}

}  // namespace
}  // namespace lanecheck::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lanecheck {

HWY_EXPORT(apply_exp2_to_vectors);

void apply_polynomial_exp2(std::span<float> values) {
  HWY_DYNAMIC_DISPATCH(apply_exp2_to_vectors)(values.data(), std::ssize(values));
}

}  // namespace lanecheck
#endif
