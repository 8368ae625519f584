#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>

#include "reference/error.h"
#include "reference/numerics/convert.h"
#include "reference/numerics/minifloat.h"
#include "reference/numerics/mma_form.h"

namespace lanecheck {
namespace {

using Codes = std::span<const uint32_t>;

// Enough for an f32 and for every exact product.
constexpr int kTermFractionBits = 25;
constexpr int kMaxProductCount = 32;

// significand * 2^(exponent - kTermFractionBits). A product is not renormalised, so it may lie in [2, 4).
struct Term {
  int64_t significand;
  int exponent;
};

// `code` must be finite.
Term unpack_term(const FloatFormat& format, uint32_t code) {
  const uint32_t magnitude = code & format.get_magnitude_mask();
  const int field = std::max(static_cast<int>(magnitude >> format.fraction_bits), 1);
  const int64_t significand = int64_t{magnitude - ((field - 1) << format.fraction_bits)}
                              << (kTermFractionBits - format.fraction_bits);
  return {code == magnitude ? significand : -significand, field - format.bias};
}

Term multiply_exactly(Term a, Term b) {
  return {(a.significand * b.significand) >> kTermFractionBits, a.exponent + b.exponent};
}

// A negative count shifts left.
int64_t shift_toward_zero(int64_t value, int count) {
  const int64_t magnitude = count < 0 ? std::abs(value) << -count : std::abs(value) >> std::min(count, 63);
  return value < 0 ? -magnitude : magnitude;
}

// sum * 2^last_bit, truncated toward zero to an f32 with `fraction_bits` significant fraction bits.
float truncate_to_f32(int64_t sum, int last_bit, int fraction_bits) {
  const int64_t magnitude = std::abs(sum);
  const int leading_bit = last_bit + static_cast<int>(std::bit_width(static_cast<uint64_t>(magnitude))) - 1;
  const int exponent = std::max(leading_bit, kF32Format.get_min_exponent());
  const int64_t significand = shift_toward_zero(magnitude, exponent - fraction_bits - last_bit)
                              << (kF32Format.fraction_bits - fraction_bits);
  if (significand == 0) return 0;
  const int64_t code = (int64_t{exponent + kF32Format.bias - 1} << kF32Format.fraction_bits) + significand;
  const auto result =
      std::bit_cast<float>(static_cast<uint32_t>(std::min<int64_t>(code, kF32Format.get_exponent_mask())));
  return sum < 0 ? -result : result;
}

float canonicalize_nan(float value) {
  return std::isnan(value) ? std::bit_cast<float>(kF32Format.get_nan_code()) : value;
}

FloatFormat get_factor_format(DType type) {
  if (type == DType::f16) return F16::kFormat;
  if (type == DType::bf16) return BF16::kFormat;
  if (type == DType::e4m3fn) return E4M3FN::kFormat;
  if (type == DType::e5m2) return E5M2::kFormat;
  require(type == DType::f32, "the matrix unit takes f16, bf16, tf32, e4m3fn or e5m2, not {}",
          get_name(type));
  return kF32Format;
}

float compute_step(const MatrixForm& form, Codes a, Codes b, float c) {
  const StepRule rule = form.get_step_rule();
  const FloatFormat a_format = get_factor_format(form.a_type);
  const FloatFormat b_format = get_factor_format(form.b_type);
  const uint32_t mask = form.a_type == DType::f32 ? kTf32Mask : UINT32_MAX;

  // Finite terms cannot overflow a double, so this sum is infinite or NaN just when IEEE says so.
  double special = c;
  for (size_t k = 0; k < a.size(); ++k)
    special += double{widen_bits(form.a_type, a[k] & mask)} * widen_bits(form.b_type, b[k] & mask);
  if (!std::isfinite(special)) return canonicalize_nan(static_cast<float>(special));

  std::array<Term, kMaxProductCount + 1> storage;
  const std::span terms(storage.data(), a.size() + 1);
  for (size_t k = 0; k < a.size(); ++k)
    terms[k] = multiply_exactly(unpack_term(a_format, a[k] & mask), unpack_term(b_format, b[k] & mask));
  terms.back() = unpack_term(get_factor_format(form.accumulator_type), narrow_bits(form.accumulator_type, c));

  int exponent = rule.min_exponent;
  for (const Term& term : terms) {
    if (term.significand != 0) exponent = std::max(exponent, term.exponent);
  }
  const int last_bit = exponent - rule.fraction_bits;
  int64_t sum = 0;
  for (const Term& term : terms) {
    if (term.significand != 0)
      sum += shift_toward_zero(term.significand, last_bit - (term.exponent - kTermFractionBits));
  }
  if (form.accumulator_type == DType::f32) return truncate_to_f32(sum, last_bit, rule.result_fraction_bits);
  // Adding zero turns -0 into +0.
  return static_cast<float>(round_to(DType::f16, std::ldexp(static_cast<double>(sum), last_bit))) + 0.0F;
}

float compute_chained_steps(const MatrixForm& form, Codes a, Codes b, float c) {
  const size_t product_count = form.get_step_rule().product_count;
  for (size_t first = 0; first < a.size(); first += product_count) {
    const size_t count = std::min(product_count, a.size() - first);
    c = compute_step(form, a.subspan(first, count), b.subspan(first, count), c);
  }
  return c;
}

float compute_fp8_through_f16(const MatrixForm& form, Codes a, Codes b, float c) {
  constexpr size_t kDepth = size_t{2} * kMmaDepth;
  for (size_t first = 0; first < a.size(); first += kDepth) {
    std::array<uint32_t, kDepth> wide_a{};
    std::array<uint32_t, kDepth> wide_b{};
    for (size_t k = 0; k < std::min(kDepth, a.size() - first); ++k) {
      // Bit 1 of k selects the step.
      const size_t index = k / 2 % 2 * kMmaDepth + k / 4 * 2 + k % 2;
      wide_a[index] = narrow_bits(DType::f16, widen_bits(form.a_type, a[first + k]));
      wide_b[index] = narrow_bits(DType::f16, widen_bits(form.b_type, b[first + k]));
    }
    const float sum = c + compute_chained_steps(form.get_native_form(), wide_a, wide_b, 0);
    c = canonicalize_nan(widen_bits(form.accumulator_type, narrow_bits(form.accumulator_type, sum)));
  }
  return c;
}

}  // namespace

float compute_dot_product(const MatrixForm& form, Codes a, Codes b, float c) {
  require(a.size() == b.size(), "a has {} factors and b has {}", a.size(), b.size());
  require(form.instruction == MatrixInstruction::mma || form.unit == MatrixUnit::sm90, "wgmma requires sm90");
  require(get_factor_format(form.a_type).get_width() != 8 || form.unit != MatrixUnit::sm80,
          "the matrix unit of sm80 does not take {}", get_name(form.a_type));
  return form.widens_to_f16() ? compute_fp8_through_f16(form, a, b, c) : compute_chained_steps(form, a, b, c);
}

float compute_dot_product(MatrixUnit unit, DType type, Codes a, Codes b, float c,
                          MatrixInstruction instruction) {
  return compute_dot_product({unit, instruction, type, type}, a, b, c);
}

}  // namespace lanecheck
