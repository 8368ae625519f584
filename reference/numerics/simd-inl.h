// Vector arithmetic with the same bits on every Highway target. Include it after hwy/foreach_target.h.
// `df` is a tag of float lanes, and T is a Minifloat, float or int8_t, converted as in convert.h.

#if defined(LANECHECK_NUMERICS_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LANECHECK_NUMERICS_SIMD_INL_H
#undef LANECHECK_NUMERICS_SIMD_INL_H
#else
#define LANECHECK_NUMERICS_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "reference/numerics/minifloat.h"

HWY_BEFORE_NAMESPACE();
namespace lanecheck::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Elsewhere, Highway's MulAdd rounds twice and its conversion to f16 truncates.
inline constexpr bool kHasFmaAndF16c = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3;

// a * b + c, rounded once.
template <class V>
HWY_INLINE V fused_mul_add(V a, V b, V c) {
  if constexpr (kHasFmaAndF16c) {
    return hn::MulAdd(a, b, c);
  } else {
    constexpr hn::DFromV<V> kTag;
    hn::TFromV<V> lanes[3][hn::MaxLanes(kTag)];
    hn::StoreU(a, kTag, lanes[0]);
    hn::StoreU(b, kTag, lanes[1]);
    hn::StoreU(c, kTag, lanes[2]);
    for (size_t i = 0; i < hn::Lanes(kTag); ++i) {
      lanes[2][i] = std::fma(lanes[0][i], lanes[1][i], lanes[2][i]);
    }
    return hn::LoadU(kTag, lanes[2]);
  }
}

// Calls step(tag, index) for each full vector, then for each remaining element.
template <class Lane, class Step>
HWY_INLINE void for_each_vector(int64_t count, Step step) {
  constexpr hn::ScalableTag<Lane> kFullVector;
  constexpr int64_t kLaneCount = hn::MaxLanes(kFullVector);
  const int64_t vector_end = count & -kLaneCount;
  for (int64_t i = 0; i < vector_end; i += kLaneCount) step(kFullVector, i);
  for (int64_t i = vector_end; i < count; ++i) step(hn::CappedTag<Lane, 1>(), i);
}

// Lanes of T's raw bits, as many as DF has.
template <class T, class DF>
using CodeTag = hn::Rebind<hwy::UnsignedFromSize<sizeof(T)>, DF>;

namespace detail {

// Every NaN becomes 0x7fffffff.
template <class DF>
HWY_INLINE hn::Vec<DF> canonicalise_nans(DF df, hn::Vec<DF> values) {
  const auto nan = hn::BitCast(df, hn::Set(hn::RebindToUnsigned<DF>(), kF32Format.get_nan_code()));
  return hn::IfThenElse(hn::Eq(values, values), values, nan);
}

// NaNs pass through.
template <class DF>
HWY_INLINE hn::Vec<DF> clamp_magnitude(DF df, hn::Vec<DF> values, float largest) {
  const auto limit = hn::Set(df, largest);
  return hn::IfThenElse(hn::Gt(hn::Abs(values), limit), hn::CopySignToAbs(limit, values), values);
}

// Highway's TruncateTo, with a faster sequence for bytes under AVX2.
template <class DC, class VU>
HWY_INLINE hn::Vec<DC> truncate_lanes(DC dc, VU words) {
#if HWY_TARGET == HWY_AVX2
  if constexpr (std::is_same_v<DC, hn::Full64<uint8_t>>) {
    const __m256i gathered = _mm256_shuffle_epi8(words.raw, _mm256_set1_epi32(0x0c080400));
    return {_mm_blend_epi32(_mm256_castsi256_si128(gathered), _mm256_extracti128_si256(gathered, 1), 0b10)};
  }
#endif
  return hn::TruncateTo(dc, words);
}

template <class T>
inline constexpr float kMaxFinite = widen(T{T::kFormat.get_max_code()});

// Codes in the low bits of int32 lanes, for the formats whose exponent is narrower than f32's.
template <class T, class DF>
HWY_INLINE auto narrow_short_exponent(DF df, hn::Vec<DF> values, Overflow overflow) {
  constexpr FloatFormat kFormat = T::kFormat;
  constexpr int kDroppedBits = kF32Format.fraction_bits - kFormat.fraction_bits;
  constexpr int32_t kMinNormal = (kF32Format.bias + kFormat.get_min_exponent()) << kF32Format.fraction_bits;
  const hn::RebindToSigned<DF> di;
  const auto bits = hn::BitCast(di, values);
  const auto magnitude = hn::And(bits, hn::Set(di, kF32Format.get_magnitude_mask()));
  const int32_t limit =
      std::bit_cast<int32_t>(kMaxFinite<T>) + (overflow == Overflow::ieee ? 1 << kDroppedBits : 0);
  const auto clamped = hn::Min(magnitude, hn::Set(di, limit));
  const auto binade =
      hn::Max(hn::And(clamped, hn::Set(di, kF32Format.get_exponent_mask())), hn::Set(di, kMinNormal));

  // The sum's ulp is that of T, so the addition rounds and leaves the significand in the low
  // bits. The multiplier's own low bits, an even number, change the exponent's bias to T's. The product is
  // exact, so fusing it changes nothing.
  constexpr int32_t kRebias = -(kMinNormal >> kDroppedBits) & ((1 << kFormat.get_width()) - 1);
  constexpr auto kMultiplier =
      std::bit_cast<float>(((kF32Format.bias + kDroppedBits) << kF32Format.fraction_bits) + kRebias);
  const auto sum = hn::BitCast(
      di, hn::MulAdd(hn::BitCast(df, binade), hn::Set(df, kMultiplier), hn::BitCast(df, clamped)));
  const auto code = hn::Add(sum, hn::ShiftRight<kDroppedBits>(binade));

  auto sign = hn::And(hn::ShiftRight<kF32Format.get_width() - kFormat.get_width()>(bits),
                      hn::Set(di, kFormat.get_sign_mask()));
  if constexpr (!kFormat.has_negative_zero()) {
    sign = hn::IfThenZeroElse(hn::Eq(hn::And(code, hn::Set(di, kFormat.get_magnitude_mask())), hn::Zero(di)),
                              sign);
  }

  // Without an infinity, whatever rounds above the largest value is NaN. The tie does if that value is odd.
  constexpr int32_t kLastInRange =
      std::bit_cast<int32_t>(kMaxFinite<T>) + (1 << (kDroppedBits - 1)) - (kFormat.get_max_code() & 1);
  const bool overflows_to_nan = !kFormat.has_infinity() && overflow == Overflow::ieee;
  const auto is_nan =
      hn::Gt(magnitude, hn::Set(di, overflows_to_nan ? kLastInRange : kF32Format.get_exponent_mask()));
  return hn::IfThenElse(is_nan, hn::Set(di, kFormat.get_nan_code()), hn::Or(code, sign));
}

template <class T, class DF>
HWY_INLINE hn::Vec<DF> widen_short_exponent(DF df, hn::Vec<hn::RebindToSigned<DF>> codes) {
  constexpr FloatFormat kFormat = T::kFormat;
  constexpr float kMinSubnormal = widen(T{1});
  const hn::RebindToSigned<DF> di;
  const auto magnitude = hn::And(codes, hn::Set(di, kFormat.get_magnitude_mask()));
  const auto normal = hn::Add(hn::ShiftLeft<kF32Format.fraction_bits - kFormat.fraction_bits>(magnitude),
                              hn::Set(di, (kF32Format.bias - kFormat.bias) << kF32Format.fraction_bits));
  const auto subnormal = hn::BitCast(di, hn::Mul(hn::ConvertTo(df, magnitude), hn::Set(df, kMinSubnormal)));
  auto bits = hn::IfThenElse(hn::Gt(magnitude, hn::Set(di, kFormat.get_fraction_mask())), normal, subnormal);
  if constexpr (kFormat.has_infinity()) {
    bits = hn::IfThenElse(hn::Eq(magnitude, hn::Set(di, kFormat.get_exponent_mask())),
                          hn::Set(di, kF32Format.get_exponent_mask()), bits);
  }
  bits = hn::Or(bits, hn::ShiftLeft<kF32Format.get_width() - kFormat.get_width()>(hn::Xor(codes, magnitude)));
  const auto is_nan = kFormat.has_infinity() ? hn::Gt(magnitude, hn::Set(di, kFormat.get_exponent_mask()))
                                             : hn::Eq(kFormat.has_negative_zero() ? magnitude : codes,
                                                      hn::Set(di, kFormat.get_nan_code()));
  return hn::BitCast(df, hn::IfThenElse(is_nan, hn::Set(di, kF32Format.get_nan_code()), bits));
}

// The nearest bf16 in the high half of each lane, above unspecified bits.
template <class DF>
HWY_INLINE auto round_to_bf16(DF df, hn::Vec<DF> values) {
  const hn::RebindToUnsigned<DF> du;
  const auto bits = hn::BitCast(du, values);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1));
  const auto rounded = hn::BitCast(df, hn::Add(hn::Add(bits, hn::Set(du, UINT16_MAX / 2)), odd));
  const auto nan = hn::BitCast(df, hn::Set(du, kF32Format.get_nan_code()));
  return hn::BitCast(du, hn::IfThenElse(hn::Eq(values, values), rounded, nan));
}

}  // namespace detail

template <class T, class DF>
HWY_INLINE hn::Vec<CodeTag<T, DF>> narrow_lanes(DF df, hn::Vec<DF> values,
                                                Overflow overflow = Overflow::ieee) {
  const CodeTag<T, DF> dc;
  const hn::RebindToUnsigned<DF> du;
  const bool saturates = overflow == Overflow::saturate;
  if constexpr (std::is_same_v<T, float>) {
    if (saturates) values = detail::clamp_magnitude(df, values, std::numeric_limits<float>::max());
    return hn::BitCast(dc, values);
  } else if constexpr (std::is_same_v<T, int8_t>) {
    const auto number = hn::IfThenElseZero(hn::Eq(values, values), values);
    const auto clamped = hn::Min(hn::Max(number, hn::Set(df, INT8_MIN)), hn::Set(df, INT8_MAX));
    // The sum's ulp is 1, so its low bits are the nearest integer.
    return detail::truncate_lanes(dc, hn::BitCast(du, hn::Add(clamped, hn::Set(df, 0x1.8p23F))));
  } else if constexpr (std::is_same_v<T, BF16>) {
    if (saturates) values = detail::clamp_magnitude(df, values, detail::kMaxFinite<T>);
    const auto codes = hn::ShiftRight<16>(detail::round_to_bf16(df, values));
    return hn::DemoteTo(dc, hn::BitCast(hn::RebindToSigned<DF>(), codes));
  } else if constexpr (std::is_same_v<T, F16> && kHasFmaAndF16c) {
    if (saturates) values = detail::clamp_magnitude(df, values, detail::kMaxFinite<T>);
    return hn::BitCast(dc,
                       hn::DemoteTo(hn::Rebind<hwy::float16_t, DF>(), detail::canonicalise_nans(df, values)));
  } else {
    return detail::truncate_lanes(dc,
                                  hn::BitCast(du, detail::narrow_short_exponent<T>(df, values, overflow)));
  }
}

template <class T, class DF>
HWY_INLINE hn::Vec<DF> widen_lanes(DF df, hn::Vec<CodeTag<T, DF>> codes) {
  const hn::RebindToSigned<DF> di;
  if constexpr (std::is_same_v<T, float>) {
    return hn::BitCast(df, codes);
  } else if constexpr (std::is_same_v<T, int8_t>) {
    return hn::ConvertTo(df, hn::PromoteTo(di, hn::BitCast(hn::Rebind<int8_t, DF>(), codes)));
  } else if constexpr (std::is_same_v<T, BF16>) {
    return hn::BitCast(df, hn::ShiftLeft<16>(hn::PromoteTo(di, codes)));
  } else if constexpr (std::is_same_v<T, F16> && kHasFmaAndF16c) {
    return detail::canonicalise_nans(df,
                                     hn::PromoteTo(df, hn::BitCast(hn::Rebind<hwy::float16_t, DF>(), codes)));
  } else {
    return detail::widen_short_exponent<T>(df, hn::PromoteTo(di, codes));
  }
}

// Narrows and widens again.
template <class T, class DF>
HWY_INLINE hn::Vec<DF> round_lanes(DF df, hn::Vec<DF> values, Overflow overflow = Overflow::ieee) {
  if constexpr (std::is_same_v<T, BF16>) {
    if (overflow == Overflow::saturate) values = detail::clamp_magnitude(df, values, detail::kMaxFinite<T>);
    const auto low_half = hn::Set(hn::RebindToUnsigned<DF>(), UINT16_MAX);
    return hn::BitCast(df, hn::AndNot(low_half, detail::round_to_bf16(df, values)));
  } else {
    return widen_lanes<T>(df, narrow_lanes<T>(df, values, overflow));
  }
}

// Reads one vector of T, at any alignment.
template <class T, class DF>
HWY_INLINE hn::Vec<DF> load_widened(DF df, const void* in) {
  using DC = CodeTag<T, DF>;
  return widen_lanes<T>(df, hn::LoadU(DC(), static_cast<const hn::TFromD<DC>*>(in)));
}

// Writes one vector of T, at any alignment.
template <class T, class DF>
HWY_INLINE void store_narrowed(DF df, hn::Vec<DF> values, void* out, Overflow overflow = Overflow::ieee) {
  using DC = CodeTag<T, DF>;
  hn::StoreU(narrow_lanes<T>(df, values, overflow), DC(), static_cast<hn::TFromD<DC>*>(out));
}

}  // namespace lanecheck::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
