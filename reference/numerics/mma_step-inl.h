// One step of the matrix unit's rule for a vector of outputs. Include it after hwy/foreach_target.h.
// While a step's largest exponent is moderate, every product that survives truncation is exact in f32, so a
// term is two multiplications and a truncating conversion. Other steps need compute_dot_product.

#if defined(LANECHECK_NUMERICS_MMA_STEP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LANECHECK_NUMERICS_MMA_STEP_INL_H
#undef LANECHECK_NUMERICS_MMA_STEP_INL_H
#else
#define LANECHECK_NUMERICS_MMA_STEP_INL_H
#endif

#include <cstdint>

#include "reference/numerics/matrix_unit.h"
#include "reference/numerics/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lanecheck::HWY_NAMESPACE {

// Below the first, a subnormal could count; above the second, the sum could overflow f32.
inline constexpr int kMinModerateExponent = -100;
inline constexpr int kMaxModerateExponent = 120;

// Up to this, the products' sum stays in int32 after adding c and rounding to f32.
inline constexpr int32_t kMaxModerateSum =
    INT32_MAX - (1 << (get_16_bit_rule(MatrixUnit::sm90).fraction_bits + 1)) - 128;

// Sentinel exponents. A product with a zero falls below half the first; one with an infinity or NaN is above
// half the second, even against a zero.
inline constexpr int16_t kZeroExponent = -2000;
inline constexpr int16_t kNonFiniteExponent = 8000;

// The exponents of factors, or sentinels. The lanes of `codes` are signed, and at least as wide as `format`.
template <class D>
HWY_INLINE hn::Vec<D> compute_factor_exponents(D d, const FloatFormat& format, hn::Vec<D> codes) {
  const auto magnitude = hn::And(codes, hn::Set(d, format.get_magnitude_mask()));
  const auto field = hn::Max(hn::ShiftRightSame(magnitude, format.fraction_bits), hn::Set(d, 1));
  const auto exponent = hn::IfThenElse(hn::Eq(magnitude, hn::Zero(d)), hn::Set(d, kZeroExponent),
                                       hn::Sub(field, hn::Set(d, format.bias)));
  return hn::IfThenElse(hn::Gt(magnitude, hn::Set(d, format.get_max_code())), hn::Set(d, kNonFiniteExponent),
                        exponent);
}

template <class DF>
class VectorStep {
  using DI = hn::RebindToSigned<DF>;
  using Floats = hn::Vec<DF>;
  using Integers = hn::Vec<DI>;
  static constexpr DF kFloats{};
  static constexpr DI kIntegers{};

 public:
  // `product_exponent` is the largest sum of two factors' exponents.
  template <class Accumulator>
  HWY_INLINE void begin_sum(const StepRule& rule, Floats c, Integers product_exponent) {
    const auto magnitude = hn::BitCast(kIntegers, hn::Abs(c));
    const auto is_c_zero = hn::Eq(magnitude, hn::Zero(kIntegers));
    const auto c_exponent =
        hn::Sub(hn::ShiftRight<kF32Format.fraction_bits>(magnitude), splat(kF32Format.bias));
    if constexpr (std::is_same_v<Accumulator, F16>) {
      const auto floor =
          hn::IfThenElse(is_c_zero, splat(rule.min_exponent), splat(F16::kFormat.get_min_exponent()));
      exponent_ = hn::Max(hn::Max(product_exponent, c_exponent), floor);
    } else {
      // Where every term is zero, any moderate exponent serves.
      exponent_ = hn::IfThenZeroElse(hn::And(is_c_zero, hn::Lt(product_exponent, splat(kZeroExponent / 2))),
                                     hn::Max(product_exponent, c_exponent));
    }
    scale_ = compute_power_of_two(hn::Sub(splat(rule.fraction_bits + kF32Format.bias), exponent_));
    sum_ = hn::Zero(kIntegers);
  }

  HWY_INLINE void add_product(Floats a, Floats b) { sum_ = hn::Add(sum_, align_term(hn::Mul(a, b))); }

  // The lanes in which compute_result is wrong.
  HWY_INLINE hn::Mask<DI> find_extreme_lanes() const {
    return hn::Or(hn::Or(hn::Lt(exponent_, splat(kMinModerateExponent)),
                         hn::Gt(exponent_, splat(kMaxModerateExponent))),
                  hn::Gt(hn::Abs(sum_), splat(kMaxModerateSum)));
  }

  template <class Accumulator>
  HWY_INLINE Floats compute_result(const StepRule& rule, Floats c) const {
    const auto sum = hn::Add(sum_, align_term(c));
    const auto truncated = convert_toward_zero(sum);
    // The reciprocal of scale_.
    const auto last_bit = hn::BitCast(kFloats, hn::Sub(splat(2 * kF32Format.bias << kF32Format.fraction_bits),
                                                       hn::BitCast(kIntegers, scale_)));
    if constexpr (std::is_same_v<Accumulator, F16>) {
      // Rounding to odd first makes the second rounding correct. Adding zero turns -0 into +0.
      const auto sticky = hn::IfThenZeroElse(hn::Eq(truncate_in_range(truncated), sum), splat(1));
      const auto odd = hn::Mul(hn::Or(truncated, hn::BitCast(kFloats, sticky)), last_bit);
      return hn::Add(round_lanes<F16>(kFloats, odd), hn::Zero(kFloats));
    } else {
      const auto kept_bits = splat(-(1 << (kF32Format.fraction_bits - rule.result_fraction_bits)));
      return hn::Mul(hn::And(truncated, hn::BitCast(kFloats, kept_bits)), last_bit);
    }
  }

 private:
  static HWY_INLINE Integers splat(int32_t value) { return hn::Set(kIntegers, value); }

  static HWY_INLINE Floats compute_power_of_two(Integers biased_exponent) {
    return hn::BitCast(kFloats, hn::ShiftLeft<kF32Format.fraction_bits>(biased_exponent));
  }

  // Toward zero; a lane outside int32 gives any value. Highway's conversion saturates, at three more
  // instructions in an inner loop of four.
  static HWY_INLINE Integers truncate_in_range(Floats values) {
#if HWY_TARGET == HWY_AVX3
    if constexpr (hn::MaxLanes(DI()) == 16) return {_mm512_cvttps_epi32(values.raw)};
#endif
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
    if constexpr (hn::MaxLanes(DI()) == 8) return {_mm256_cvttps_epi32(values.raw)};
#endif
    // Highway's scalar code would cast a NaN, which is undefined.
    return hn::ConvertTo(kIntegers, hn::IfThenElseZero(hn::Eq(values, values), values));
  }

  static HWY_INLINE Floats convert_toward_zero(Integers value) {
#if HWY_TARGET == HWY_AVX3
    if constexpr (hn::MaxLanes(DF()) == 16)
      return {_mm512_maskz_cvt_roundepi32_ps(0xffff, value.raw, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC)};
#endif
    // Clears the first bit that f32 lacks, so that rounding to nearest truncates.
    const auto magnitude = hn::Abs(value);
    const auto rounded = hn::ConvertTo(
        kFloats, hn::AndNot(hn::ShiftRight<kF32Format.fraction_bits + 1>(magnitude), magnitude));
    return hn::CopySignToAbs(rounded, hn::BitCast(kFloats, value));
  }

  HWY_INLINE Integers align_term(Floats term) const { return truncate_in_range(hn::Mul(term, scale_)); }

  Integers exponent_;
  Floats scale_;
  Integers sum_;
};

}  // namespace lanecheck::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
